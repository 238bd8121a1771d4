"""The weights that bitsandbytes has quantized: codes, which cannot be bad, and scales, which can.

The scales are neither parameters nor buffers, and the codes may be typed as floats so that FSDP shards them.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

from tensorsan._views.piece import Array, HasKernel, Whole, placed

_SETTINGS = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
"""In a state dict these follow a 4-bit weight's key. They hold JSON, as bytes."""


def is_quant_state(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("bitsandbytes.functional"), "QuantState", ()))


def steps_into_state(state: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """The scales may be quantized in their turn, by `state2`."""
    steps = [(".absmax", state.absmax), (".code", state.code), (".offset", state.offset)]
    steps = [(prefix + step, value) for step, value in steps if value is not None]
    return steps if state.state2 is None else steps + steps_into_state(state.state2, f"{prefix}.state2")


def adapt(weight: Any, has_kernel: HasKernel) -> Array:
    """For a Params4bit or an Int8Params, which holds plain numbers until it is quantized."""
    from tensorsan._views.torch_tensors import adapt

    if not (scales := _scales_of(weight)):
        return adapt(weight.detach(), has_kernel)
    inner = [("", _as_integers(weight)), *scales]
    parts = (part for label, each in inner for part in placed(adapt(each, has_kernel), label=label))
    return Whole(tuple(parts), tuple(weight.shape), type(weight).__name__)


def with_scales(root: Any, named: dict[str, Any]) -> dict[str, Any]:
    """Add the scales to a module's named tensors, and leave out codes that are typed as floats. Dynamo traces this."""
    scales: dict[str, list[tuple[str, Any]]] = {}
    for prefix, module in root.named_modules():
        prefix = f"{prefix}." if prefix else ""
        if is_quant_state(state := getattr(module, "quant_state", None)):
            # A layer keeps it for a weight that FSDP has replaced, and a parametrization for its original.
            name = f"{prefix}weight" if f"{prefix}weight" in named else f"{prefix.removesuffix('0.')}original"
            scales[name] = steps_into_state(state, ".quant_state")
        # The first forward pass moves an 8-bit weight's scales here. With float weights they are only a cache.
        matmul: Any = getattr(module, "state", None)
        if type(matmul).__name__ == "MatmulLtState" and matmul.SCB is not None and not matmul.has_fp16_weights:
            scales[f"{prefix}weight"] = [(".SCB", matmul.SCB)]
    result = {}
    for name, tensor in named.items():
        of_module = scales.pop(name, [])
        steps = _scales_of(tensor) or of_module
        if not steps:
            result[name] = tensor
        elif not tensor.is_floating_point():
            result[name] = tensor.detach()
        result.update({name + step: value for step, value in steps})
    # What is left belongs to weights that have no name here, such as tied ones.
    result.update({name + step: value for name, steps in scales.items() for step, value in steps})
    return result


def steps_into_state_dict(state_dict: Mapping[Any, Any]) -> list[tuple[str, Any]] | None:
    """Return None unless the mapping holds 4-bit weights. Their scales have keys of their own, but for one."""
    settings = [key for key in state_dict if isinstance(key, str) and key.endswith(_SETTINGS)]
    if not settings:
        return None
    steps = {f"[{key!r}]": value for key, value in state_dict.items()}
    for key in settings:
        weight = key.rpartition(".quant_state.")[0]
        if weight in state_dict:
            steps[f"[{weight!r}]"] = _as_integers(state_dict[weight])
        if (offset := _nested_offset(key, state_dict[key])) is not None:
            steps[f"[{key!r}].nested_offset"] = offset
    return list(steps.items())


def _nested_offset(key: str, settings: Any) -> float | None:
    if getattr(settings, "is_meta", False):
        return None
    try:
        offset = json.loads(bytes(settings.tolist())).get("nested_offset")
        return None if offset is None else float(offset)
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise ValueError(f"cannot check {key!r}: it is not the JSON that bitsandbytes keeps there") from None


def _scales_of(weight: Any) -> list[tuple[str, Any]]:
    if is_quant_state(state := getattr(weight, "quant_state", None)):
        return steps_into_state(state, ".quant_state")
    scales = getattr(weight, "SCB", None)
    return [] if scales is None or weight.is_floating_point() else [(".SCB", scales)]


def _as_integers(codes: Any) -> Any:
    """Integers of the same width suit any strides."""
    if not hasattr(codes, "is_floating_point"):
        return codes.view(f"i{codes.dtype.itemsize}") if hasattr(codes, "view") else codes
    codes = (codes.to_local() if hasattr(codes, "to_local") else codes).detach()
    return codes.view(getattr(sys.modules["torch"], f"int{8 * codes.itemsize}")) if codes.is_floating_point() else codes
