"""Puts an interceptor in the place of JAX's plain evaluation. It is a part of `private.py`."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from tensorsan._frontends.jax.private import ad, array, core, lax, metadata, partial_eval, pjit, source_info, unobserved
from tensorsan._frontends.jax.private_jit import JitWatcher, with_shortcut
from tensorsan._patching import replace, wrap

_NEED_TOP_LEVEL = "sharding_impls.py", "stateful_rng.py", "jax2tf.py", "indexing.py", "pmap.py"

_lock = threading.RLock()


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
        stack.callback(wrap(pjit._jax, "pjit", with_shortcut))
        _prepare_tracing(stack)
        stack.enter_context(core.set_current_trace(interceptor))
        for setting, value in ((core.trace_state_strong_ref, interceptor), (core.trace_state, interceptor._weakref)):
            stack.callback(setting.set_global, setting.get_global())
            setting.set_global(value)
        yield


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
