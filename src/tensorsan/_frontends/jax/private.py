"""Every use of JAX's private API. tests/jax_source/test_private.py fails when one of them moves."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax._src import api as _api
from jax._src import array as _array
from jax._src import cache_key as _cache_key
from jax._src import compiler as _compiler
from jax._src import core as _core
from jax._src import pjit as _pjit
from jax._src import source_info_util as _source_info
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.lax import lax as _lax
from jax._src.lax.control_flow import solves as _solves
from jax.experimental import xla_metadata as _metadata

from tensorsan._patching import replace, wrap

# These modules are typed for JAX's own use, and differently in each release.
api: Any = _api
array: Any = _array
cache_key: Any = _cache_key
core: Any = _core
source_info: Any = _source_info
ad: Any = _ad
partial_eval: Any = _partial_eval
lax: Any = _lax
metadata: Any = _metadata
pjit: Any = _pjit

Stack = tuple[tuple[CodeType, int], ...]
"""Innermost first, each frame with the offset of its running instruction."""

LIBRARY = tuple(
    os.path.join(os.path.dirname(jax.__file__), "_src", *part.split("/"))
    for part in ("numpy", "nn", "scipy", "ops", "image", "random", "third_party", "lax/other.py")
)
"""How the paths start of the functions that are written in primitives, unlike the machinery that transforms them."""

READS = "_value", "__dlpack__"
"""The attributes through which Python gets at an array's values."""

COMPILE = _compiler, "backend_compile_and_load"
"""The function that hands a module to XLA."""

_NEED_TOP_LEVEL = "sharding_impls.py", "stateful_rng.py", "jax2tf.py", "indexing.py", "pmap.py"

_T = TypeVar("_T")
_lock = threading.RLock()


class JitWatcher(NamedTuple):
    rewrite: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    """Gives the parameters of the `jit` that runs in place of one with these. It may have further results."""
    ran: Callable[[Mapping[str, Any], Sequence[Any], Sequence[Any]], None]
    """It is told the original parameters, the operands and all results."""


class Interceptor(core.EvalTrace):  # type: ignore[misc]
    """Takes the place of plain evaluation, under all transformations, and so sees each primitive with real arrays."""

    jit_watcher: JitWatcher | None = None
    """If given, jitted functions may skip `run`."""

    def __init__(self, run: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any], unseen: Callable[[str], None]):
        super().__init__()
        self._run, self.unseen = run, unseen

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        with unobserved():
            return self._run(primitive, args, params)

    def process_call(self, primitive: Any, function: Any, args: Sequence[Any], params: object) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*args)

    def process_custom_jvp_call(self, primitive: Any, function: Any, jvp: Any, args: Sequence[Any], **_: Any) -> Any:
        return self.process_call(primitive, function, args, {})

    def process_custom_vjp_call(self, primitive: Any, function: Any, *rules_and_args: Any, **_: Any) -> Any:
        return self.process_call(primitive, function, rules_and_args[-1], {})

    def process_shard_map(self, *args: Any, **params: Any) -> Any:
        self.unseen("shard_map")
        with unobserved():
            return core.eval_trace.process_shard_map(*args, **params)


def unobserved() -> contextlib.AbstractContextManager[None]:
    return core.set_current_trace(core.eval_trace)  # type: ignore[no-any-return]


def is_tracing() -> bool:
    return not isinstance(core.trace_ctx.trace, core.EvalTrace)


def is_intercepted() -> bool:
    return isinstance(core.trace_ctx.trace, Interceptor)


@contextlib.contextmanager
def intercepting(interceptor: Interceptor, on_read: Callable[[Any], None] | None = None) -> Iterator[None]:
    """Send this thread's primitives to the interceptor, and each array whose values it reads to `on_read`."""

    def reporting_reads(value_of: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def read(self: Any) -> Any:
            if on_read and core.trace_ctx.trace is interceptor:
                with unobserved():
                    on_read(self)
            return value_of(self)

        return read

    def reporting_calls(call: Callable[..., Any]) -> Callable[..., Any]:
        def called(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if core.trace_ctx.trace is not interceptor:
                return call(self, *args, **kwargs)
            interceptor.unseen("a function compiled ahead of time")
            with unobserved():
                return call(self, *args, **kwargs)

        return called

    with _lock, contextlib.ExitStack() as stack:
        stack.callback(wrap(array.ArrayImpl, "_value", reporting_reads))
        stack.callback(wrap(jax.stages.Compiled, "__call__", reporting_calls))
        _prepare_tracing(stack)
        # Metadata is part of every cache's key, so functions are traced anew, with the changes above, and apart.
        stack.enter_context(metadata.set_xla_metadata(tensorsan=True))
        stack.enter_context(core.set_current_trace(interceptor))
        yield


@contextlib.contextmanager
def following(interceptor: Interceptor, run_compiled: Callable[..., Any], cast: Callable[..., Any]) -> Iterator[None]:
    """Send the primitives of this thread, and of those that have yet to use JAX, to the interceptor.

    Nothing is traced anew. `run_compiled` gets the calls of functions that were compiled ahead of time, and `cast` is
    as for `wrapping_casts`.
    """

    def reporting_calls(call: Callable[..., Any]) -> Callable[..., Any]:
        def called(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if core.trace_ctx.trace is not interceptor:
                return call(self, *args, **kwargs)
            with unobserved():
                return run_compiled(call, self, args, kwargs)

        return called

    with contextlib.ExitStack() as stack:
        stack.callback(wrap(jax.stages.Compiled, "__call__", reporting_calls))
        stack.callback(wrap(lax, "_convert_element_type", lambda convert: functools.partial(cast, convert)))
        stack.callback(wrap(pjit._jax, "pjit", _with_shortcut))
        _prepare_tracing(stack)
        stack.enter_context(core.set_current_trace(interceptor))
        for setting, value in ((core.trace_state_strong_ref, interceptor), (core.trace_state, interceptor._weakref)):
            stack.callback(setting.set_global, setting.get_global())
            setting.set_global(value)
        yield


def _with_shortcut(make: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the constructor of the C++ object that `jax.jit` returns."""

    def make_jitted(name: str, function: Any, on_miss: Any, *rest: Any, **more: Any) -> Any:
        if not getattr(on_miss, "__qualname__", "").startswith("_cpp_pjit."):
            return make(name, function, on_miss, *rest, **more)
        shortcut = _Shortcut(on_miss, lambda on_twins_miss: make(name, function, on_twins_miss, *rest, **more))
        jitted = make(name, function, shortcut, *rest, **more)
        shortcut.jitted = weakref.ref(jitted)
        return jitted

    return make_jitted


@jax.tree_util.register_static
class _Variant:
    """Comes back with the results of a compiled function, and so tells which of its traces has run."""

    def __init__(self, params: Mapping[str, Any], out_tree: Any) -> None:
        self.params, self.out_tree, self.count = params, out_tree, out_tree.num_leaves


class _Shortcut:
    """What C++ calls for a jitted function when it has no executable for the arguments and the current trace.

    Under an interceptor it never has, and JAX's Python takes 20 microseconds for each array. So the call goes to a
    twin, which is rewritten and stays in C++. The two share one cache, in which `_TWINS_TRACE` keeps them apart.
    """

    jitted: Callable[[], Any]

    def __init__(self, on_miss: Callable[..., Any], make_twin: Callable[[Any], Any]) -> None:
        self._on_miss, self._make_twin = on_miss, make_twin
        self._twin = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace = core.trace_ctx.trace
        if not (isinstance(trace, Interceptor) and (watcher := trace.jit_watcher) and (jitted := self.jitted())):
            return self._on_miss(*args, **kwargs)
        info = jitted._jit_info
        # A strong reference would keep the function's closure alive until the next collection.
        twin = self._twin = self._twin or self._make_twin(_weakly(self._miss, watcher.rewrite))
        with core.set_current_trace(_TWINS_TRACE):
            variant, results = twin(*args, **kwargs)
        if variant is None:
            return self._on_miss(*args, **kwargs)
        static = info.static_argnums, info.static_argnames
        registry = pjit.tree_util.tracing_registry
        _, operands = pjit.jax_jit.parse_arguments(args, tuple(kwargs.values()), tuple(kwargs), *static, registry)
        with unobserved():
            watcher.ran(variant.params, operands, results)
        return variant.out_tree.unflatten(results[: variant.count]), None, False

    def __reduce__(self) -> tuple[Any, ...]:
        """A jitted function that is copied or pickled is a plain one."""
        return operator.getitem, ((self._on_miss,), 0)

    def _miss(self, rewrite: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
        """It gives no variant, and runs nothing, for a function that the interceptor has to see before it runs."""
        jitted = self.jitted()
        with unobserved():
            traced, operands = pjit._infer_params(jitted._fun, jitted._jit_info, args, kwargs)
            function = traced.params["jaxpr"]
            if traced.consts or function.effects or getattr(function, "jaxpr", function).is_high:
                return (None, None), None, False
            params = rewrite(traced.params)
            tree = jax.tree.structure((_Variant(traced.params, traced.out_tree), [0] * len(params["out_shardings"])))
            rewritten = traced._replace(params=params, out_tree=tree)
            answer, results, _, operands, function, executable, *rest = pjit._run_python_pjit(
                rewritten, operands, jitted._fun, args, kwargs
            )
        fast = pjit._get_fastpath_data(executable, tree, operands, results, function.effects, function.consts, *rest)
        return answer, fast, pjit._need_to_rebuild_with_fdo(rest[0])


def _weakly(method: Callable[..., Any], first: Any) -> Callable[..., Any]:
    reference: Any = weakref.WeakMethod(method)
    return lambda *args, **kwargs: reference()(first, *args, **kwargs)


_TWINS_TRACE = core.EvalTrace()


def canonical(operand: Any) -> Any:
    """A Python number or a NumPy array as a primitive gets it, in the format that JAX gives it."""
    return pjit.dtypes.canonicalize_value(operand)


def wrap_shards(notice: Callable[[Any], None]) -> Callable[[], object]:
    """Call `notice` with each array whose shards are asked for. Returns a function that ends this."""

    def noticing(shards_of: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def noticed(self: Any) -> Any:
            notice(self)
            return shards_of(self)

        return noticed

    return wrap(array.ArrayImpl, "addressable_shards", noticing)


def wrap_parts(notice: Callable[[Any, Sequence[Any]], None]) -> Callable[[], object]:
    """Call `notice` with an array and those of its shards that are given out. Returns a function that ends this."""

    def noticing(get: Callable[..., Any]) -> Callable[..., Any]:
        def noticed(self: Any, *args: Any, **kwargs: Any) -> Any:
            found = get(self, *args, **kwargs)
            notice(self, [shard.data for shard in found] if isinstance(found, list) else [found])
            return found

        return noticed

    stack = contextlib.ExitStack()
    for name in ("addressable_shards", "addressable_data"):
        stack.callback(wrap(array.ArrayImpl, name, noticing))
    return stack.close


def evaluate(primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """What JAX does with a primitive when nothing intercepts it."""
    return core.eval_trace.process_primitive(primitive, args, params)


def _also_when_intercepted(is_top_level: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """JAX refuses `set_mesh` and the like under any trace. Its other askers would go around the interceptor."""

    def answer(context: Any) -> bool:
        if not isinstance(context.trace, Interceptor):
            return is_top_level(context)
        asker: Any = sys._getframe(1)
        while asker.f_code.co_name in ("trace_state_clean", "answer"):
            asker = asker.f_back
        return asker.f_code.co_filename.endswith(_NEED_TOP_LEVEL) and context.axis_env is core.top_axis_env

    return answer


def _prepare_tracing(stack: contextlib.ExitStack) -> None:
    def opaque_state(self: Any, trace: Any) -> None:
        self._trace_ref = core.eval_trace._weakref if isinstance(trace(), Interceptor) else trace

    stack.callback(wrap(type(core.trace_ctx), "is_top_level", _also_when_intercepted))
    # Flax refuses to update a variable under another trace than the one that made it.
    stack.callback(replace(core.OpaqueTraceState, "__init__", opaque_state))
    # Folding would hide that 1e-8 or 1e5 was written, and leave a float16 0 or Inf.
    stack.enter_context(_replacing(partial_eval.const_fold_rules, lax.convert_element_type_p, None))
    for rules in (ad.primitive_transposes, ad.fancy_transposes):
        if rule := rules.get(ad.custom_lin_p):
            stack.enter_context(_replacing(rules, ad.custom_lin_p, _with_own_lines(rule)))


@contextlib.contextmanager
def wrapping_casts(wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the function through which JAX makes an array of a given format, and then its arguments."""
    with _lock, contextlib.ExitStack() as stack:
        stack.callback(wrap(lax, "_convert_element_type", lambda convert: functools.partial(wrapper, convert)))
        yield


@contextlib.contextmanager
def _replacing(rules: dict[Any, Any], primitive: Any, rule: Callable[..., Any] | None) -> Iterator[None]:
    """Replace one primitive's rule, or with None remove it.

    JAX and its libraries register rules on import or on first use, which may be inside the block. Those must stay.
    """
    before = rules.pop(primitive, None)
    if rule is not None:
        rules[primitive] = rule
    try:
        yield
    finally:
        if before is not None and rules.get(primitive) is rule:
            rules[primitive] = before


def _with_own_lines(transpose: Callable[..., Any]) -> Callable[..., Any]:
    """JAX gives the ops of a hand-written backward the line of the forward call."""

    def wrapper(*args: Any, **params: Any) -> Any:
        state = source_info._source_info_context
        before = state.context
        state.context = source_info.SourceInfo(None, before.name_stack)
        try:
            return transpose(*args, **params)
        finally:
            state.context = before

    return wrapper


def uncast(operand: Any, frame: FrameType) -> Any:
    """What the program gave for the operand of a cast that this frame calls. `jnp.array` casts with NumPy first."""
    is_constructor = frame.f_code.co_name == "array" and frame.f_code.co_filename.endswith("array_constructors.py")
    return frame.f_locals["object"] if is_constructor and isinstance(operand, np.ndarray) else operand


def solver_of(params: Mapping[str, Any], operands: Sequence[_T]) -> tuple[Any, list[_T]]:
    """The function that a `custom_linear_solve` runs, and its operands."""
    own, given = _solves._split_linear_solve_args(operands, params["const_lengths"])  # type: ignore[no-untyped-call]
    return params["jaxprs"].solve, [*own.solve, *given]


def file_of(function: Any) -> str:
    """Where the function of a jaxpr was written."""
    return getattr(function, "jaxpr", function).debug_info.func_filename or ""


def argument_names(function: Any) -> tuple[str, ...]:
    """The path of each array that the function of a jaxpr takes, such as `batch['image']`."""
    return tuple(getattr(function, "jaxpr", function).debug_info.arg_names or ())


def here() -> Any:
    """The source of the op that is being bound, in the form that an equation has."""
    return source_info.current()


def nowhere() -> Any:
    return source_info.new_source_info()


def written_at(equation: Any) -> contextlib.AbstractContextManager[None]:
    """What is bound in this block has the equation's source."""
    source = equation.source_info
    names = source_info.current_name_stack() + source.name_stack
    return source_info.user_context(source.traceback, name_stack=names)  # type: ignore[no-any-return]


def source_of(equation: Any) -> Any:
    return equation.source_info


def settings_of(equation: Any) -> contextlib.AbstractContextManager[None]:
    """The settings under which the equation was traced, such as the mesh."""
    return equation.ctx.manager  # type: ignore[no-any-return]


def key_of(source: Any) -> Hashable:
    """Equal for the sources of one place."""
    return stack_of(source), source.name_stack


def stack_of(source: Any) -> Stack:
    """An equation's stack reaches only as far out as the function that was being traced."""
    return tuple(zip(*source.traceback.raw_frames(), strict=True)) if source.traceback else ()


def scopes_of(source: Any) -> tuple[str, ...]:
    return tuple(entry.name for entry in source.name_stack.stack if isinstance(entry, source_info.Scope))


def transformations_of(source: Any) -> set[str]:
    return {entry.name for entry in source.name_stack.stack if isinstance(entry, source_info.Transform)}


def scan_layout(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def without_donation(jitted: Any) -> Any:
    """The same jitted function, which donates nothing. None if this release of JAX builds one in another way."""
    try:
        info = jitted._jit_info
        if not (info.donate_argnums or info.donate_argnames):
            return jitted
        return pjit._cpp_pjit(jitted._fun, info._replace(donate_argnums=(), donate_argnames=()))
    except (AttributeError, TypeError):
        return None


def with_another_result(params: Mapping[str, Any], function: Any) -> dict[str, Any]:
    """The parameters of `jit` for a jaxpr that gives one more array, which XLA places as it likes."""
    shardings, layouts = (*params["out_shardings"], pjit.UNSPECIFIED), (*params["out_layouts"], None)
    return {**params, "jaxpr": function, "out_shardings": shardings, "out_layouts": layouts}


def refill(donated: Any, copy: Any) -> None:
    """Give an array whose buffer was donated the buffer of its copy."""
    # An array of random keys wraps a plain one.
    getattr(donated, "_base_array", donated)._replace_with(getattr(copy, "_base_array", copy))


class CompileRequest(NamedTuple):
    """The arguments of a call of `COMPILE`."""

    backend: Any
    module: Any
    executable_devices: Any
    options: Any

    @classmethod
    def of(cls, compile: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> CompileRequest | None:
        """None if the kernel calls back into this process, and so is of no use to another."""
        given = inspect.signature(compile).bind(*args, **kwargs).arguments
        return None if given["host_callbacks"] else cls(*(given[name] for name in cls._fields))

    def key(self) -> str:
        """It covers the module, the options, XLA's flags, the devices and the release."""
        return str(cache_key.get(self.module, np.array(list(self.executable_devices)), self.options, self.backend))

    def load(self, serialized: bytes) -> Any:
        return self.backend.deserialize_executable(serialized, self.executable_devices, self.options)
