"""The private parts of PyTorch that the views use. tests/checks/test_torch.py fails if they move."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

__all__ = ["current_stream", "in_compiled_control_flow", "inner_tensors", "is_fake", "traced_local_may_be"]

# The public way builds a Stream object, which takes as long as the launch. Builds for the CPU lack this one.
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
    lambda device: torch.cuda.current_stream(device).cuda_stream
)


def in_compiled_control_flow() -> bool:
    """Whether Dynamo is tracing a branch of `torch.cond`, or the body of one of its loops."""
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    targets = [tracer.source_target for tracer in translator.output.tracers] if translator else []
    return any(getattr(target, "__name__", "").startswith(("cond", "while_loop", "map", "scan")) for target in targets)


def traced_local_may_be(name: str, kind: type) -> bool:
    """Whether the real object in a local, not a cell, of the function that Dynamo is tracing may be of this kind."""
    from torch._dynamo.symbolic_convert import tls

    # After a graph break the function may run untraced, and then nothing is ruled out.
    if (root := getattr(tls, "current_tx", None)) is None:
        return True
    # Realizing it installs its guards. What the traced code has made has no source.
    source = root.output.current_tx.symbolic_locals[name].realize().source
    return source is not None and isinstance(_value_of(source, {"G": root.f_globals, "L": root.f_locals}), kind)


def _value_of(source: Any, scope: dict[str, Any]) -> object:
    if hasattr(source, "get_value"):
        return source.get_value(scope, {}, {})
    from torch._dynamo.guards import _get_closure_vars

    # In PyTorch 2.8 a source is a Python expression, which Dynamo's own guards evaluate in this way.
    return eval(source.name(), scope, _get_closure_vars())  # type: ignore[no-untyped-call,unused-ignore]


def inner_tensors(wrapper: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the tensors that hold a wrapper subclass's data, by attribute; none for any other tensor."""
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else ()
    return {name: inner for name in names if isinstance(inner := getattr(wrapper, name), torch.Tensor)}
