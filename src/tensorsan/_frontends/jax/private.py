"""JAX's private API: its arrays, jaxprs and compiler. tests/jax_source/test_private.py fails when any of it moves."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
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

from tensorsan._patching import wrap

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

_T = TypeVar("_T")


def unobserved() -> contextlib.AbstractContextManager[None]:
    return core.set_current_trace(core.eval_trace)  # type: ignore[no-any-return]


def is_tracing() -> bool:
    return not isinstance(core.trace_ctx.trace, core.EvalTrace)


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
