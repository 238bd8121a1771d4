"""Keeps torch.compile out of the code that reads memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def _has_dynamo() -> bool:
    return sys.modules.get("torch._dynamo") is not None


# As `assume_constant_result` marks it. Dynamo would copy all of `sys.modules`, and fail if an import changed that.
_has_dynamo._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_compiling() -> bool:
    """Also in a frame that Dynamo has passed over, as for a sparse argument: it still compiles the frames below."""
    if not _has_dynamo():
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback())


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Break the graph and run as usual. Dynamo would turn the NumPy calls into PyTorch's, which differ."""

    @functools.cache
    def disabled() -> Callable[P, R]:
        return sys.modules["torch"].compiler.disable(function)  # type: ignore[no-any-return]

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_compiling():
            import torch

            return torch.compiler.disable(function)(*args, **kwargs)  # type: ignore[no-any-return, no-untyped-call]
        # Dynamo passes over a frame that holds no tensor, and still compiles those that it calls.
        return (disabled() if _has_dynamo() else function)(*args, **kwargs)

    return with_own_code(wrapper)


def with_own_code(wrapper: Callable[P, R]) -> Callable[P, R]:
    """Dynamo compiles a code object at most 8 times, so a decorator's wrappers must not share one."""
    wrapper.__code__ = wrapper.__code__.replace()
    return wrapper
