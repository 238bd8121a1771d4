"""The function, optimizer or library that the user called, of which an op is one part: `F.normalize` or `AdamW`."""

from __future__ import annotations

from tensorsan._analyses.blame.taints import Birth, ChainLink
from tensorsan._render.phrases import installed_path, is_frameworks, short_path
from tensorsan._report import Frame
from tensorsan._trace.places import Place

_PUBLIC_FILES = {
    "torch/nn/functional.py": "F.",
    "torch/functional.py": "torch.",
    "torch/nn/utils/clip_grad.py": "",
    "torch/distributions/": "",
}
# Other ops have a name of their own, and a cast or a copy is not what a function is called for.
_ARITHMETIC = "div", "reciprocal", "mul", "add", "sub", "pow", "sum", "mean", "mm", "bmm", "addmm", "mv"


def called_function(birth: Birth, optimizer: str | None = None) -> str | None:
    """The function or the optimizer of PyTorch's own of which a birth's op is one part."""
    return birth.composite or function_at(birth.link, optimizer or "the optimizer")


def function_at(link: ChainLink, optimizer: str) -> str | None:
    """`optimizer` is the answer for an op of one of PyTorch's optimizers."""
    for frame in _frameworks_frames(link.place):
        path = short_path(frame.file).replace("\\", "/")
        if path.startswith("torch/optim/") and link.when.phase == "optimizer":
            return optimizer
        prefix = next((prefix for file, prefix in _PUBLIC_FILES.items() if path.startswith(file)), None)
        if prefix is not None and not frame.function.startswith(("_", "<")):
            return prefix + frame.function
    return link.place.callee if link.called.rpartition(".")[2].removesuffix("_") in _ARITHMETIC else None


def in_distribution(place: Place) -> bool:
    return any(short_path(frame.file).startswith("torch/distributions/") for frame in _frameworks_frames(place))


def library_of(place: Place) -> str | None:
    """The installed package whose line asked for the op, if the user's own code led there."""
    frame = next((frame for frame in reversed(place.frames) if not is_frameworks(frame)), None)
    if frame is None or frame.user or not any(each.user for each in place.frames):
        return None
    path = installed_path(frame.file)
    return path and path.replace("\\", "/").partition("/")[0].removesuffix(".py")


def _frameworks_frames(place: Place) -> tuple[Frame, ...]:
    """Those at the end of the stack, outermost first."""
    last = max((index for index, frame in enumerate(place.frames) if not is_frameworks(frame)), default=-1)
    return place.frames[last + 1 :]
