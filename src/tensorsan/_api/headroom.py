"""`ts.headroom` and `ts.keep_in_float32`: how a float32 model fares in a narrower format, and its conversion."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from tensorsan import formats
from tensorsan._api.compare import compare
from tensorsan._api.locate import locate
from tensorsan._imports import require
from tensorsan._report import Report
from tensorsan._report.provenance import stamping
from tensorsan._views.containers import is_module

_Model = TypeVar("_Model")
_NAMES = ("float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


@stamping
def headroom(
    target: Any,
    batches: Iterable[Any],
    *,
    dtype: Any = "float16",
    conversion: Literal["cast", "autocast"] = "cast",
    write: str | os.PathLike[str] | None = None,
) -> Report:
    """Convert a float32 model, run it on the batches, and say what must stay in float32.

    `target` is the path of an ONNX model, or a `torch.nn.Module`, which is left as it is. A batch is a tuple of
    arguments or a dict of named ones. The findings are those of converting everything; `report.headroom` has the
    magnitudes, the parts to keep and the error with those kept. `write` saves that model, for ONNX.
    """
    format, listed = narrow_format(dtype), _listed(batches)
    _check_conversion(conversion, format, target)
    if isinstance(target, str | os.PathLike):
        require("onnx", "onnx", "an ONNX model")
        from tensorsan._headroom.onnx_subject import onnx_headroom

        return onnx_headroom(target, [(f"batch {n}", batch) for n, batch in enumerate(listed, 1)], format, write)
    if not is_module(target):
        raise TypeError(f"headroom takes the path of an ONNX model or a torch.nn.Module, not {type(target).__name__}")
    if write is not None:
        raise ValueError("write saves an ONNX model; for PyTorch, give report.headroom.keep to ts.keep_in_float32")
    from tensorsan._headroom.assess import assess
    from tensorsan._headroom.torch_subject import TorchSubject

    return assess(TorchSubject(target, listed, format, conversion, locate, compare))


def keep_in_float32(
    model: _Model, keep: Iterable[str], *, dtype: Any = "float16", conversion: Literal["cast", "autocast"] = "cast"
) -> _Model:
    """Convert a float32 PyTorch model in place, but for the modules named in `keep`, and return it.

    With `report.headroom.keep`, and the `dtype` and `conversion` that `headroom` was given, it is the model whose error
    that report gives. It takes float32 inputs, and needs no `torch.autocast` around a call.
    """
    if not is_module(model):
        onnx = "; for an ONNX model, pass write= to ts.headroom" if isinstance(model, str | os.PathLike) else ""
        raise TypeError(f"keep_in_float32 takes a torch.nn.Module, not {type(model).__name__}{onnx}")
    if isinstance(keep, str) or not isinstance(keep, Iterable):
        raise TypeError(f"keep is a list of modules' names, such as report.headroom.keep, not {type(keep).__name__}")
    format, names = narrow_format(dtype), list(keep)
    _check_conversion(conversion, format, model)
    from tensorsan._headroom.torch_conversion import Conversion, require_float32

    module: Any = model
    require_float32(module, "keep_in_float32")
    converter = Conversion(module, format, conversion)
    if unknown := [name for name in names if name not in converter.modules]:
        raise ValueError(f"{converter.root} has no module {unknown[0]!r}; keep takes the names of named_modules()")
    converter.apply(frozenset(names))
    return model


def narrow_format(dtype: Any) -> formats.Format:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in (*_NAMES, "float8"):
        raise ValueError(f"the dtype is one of {', '.join(_NAMES)}, or float8 for float8_e4m3fn, not {name!r}")
    return formats.get("float8_e4m3fn" if name == "float8" else name)


def _check_conversion(conversion: str, format: formats.Format, target: object) -> None:
    if conversion not in ("cast", "autocast"):
        raise ValueError(f'conversion is "cast" or "autocast", not {conversion!r}')
    if conversion == "autocast" and (format.bits == 8 or not is_module(target)):
        raise ValueError('autocast is for PyTorch models in float16 or bfloat16; use conversion="cast"')


def _listed(batches: Any) -> list[Any]:
    if isinstance(batches, str) or hasattr(batches, "shape") or not isinstance(batches, Iterable):
        raise TypeError(f"batches is a list of batches, not {type(batches).__name__}; for one write [(x,)]")
    listed = [
        dict(batch) if isinstance(batch, Mapping) else tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        for batch in ([batches] if isinstance(batches, Mapping) else batches)
    ]
    if not listed:
        raise ValueError("headroom needs at least one batch")
    return listed
