"""An op's name as the user knows it: `F.normalize`, `AdamW` or "the matrix product", and not ATen's."""

from __future__ import annotations

from tensorsan._analyses.blame.taints import Birth
from tensorsan._render.phrases import installed_path, is_frameworks, short_path
from tensorsan._report import Frame
from tensorsan._trace.places import Place

_PLAIN = {
    "the matrix product": "mm addmm bmm baddbmm mv addmv matmul scaled_mm",
    "the convolution": "convolution mkldnn_convolution cudnn_convolution",
    "the division": "div addcdiv reciprocal",
    "the product": "mul addcmul",
    "the addition": "add",
    "the subtraction": "sub rsub",
    "the sum": "sum",
    "the mean": "mean",
    "the power": "pow",
    "the cast": "to_copy copy",
    "batch_norm": "batch_norm batch_norm_legit batch_norm_with_update cudnn_batch_norm",
    "torch.empty": "empty empty_strided empty_permuted",
    "nll_loss": "nll_loss nll_loss2d",
    "softmax": "safe_softmax masked_softmax",
    "weight_norm": "weight_norm_interface",
}
_NAMES = {op: name for name, ops in _PLAIN.items() for op in ops.split()}
_PUBLIC_FILES = {
    "torch/nn/functional.py": "F.",
    "torch/functional.py": "torch.",
    "torch/nn/utils/clip_grad.py": "",
    "torch/distributions/": "the distribution's ",
}


def op_name(birth: Birth, optimizer: str | None = None) -> str:
    """Other frameworks' ops already have the names that their users write."""
    return called_function(birth, optimizer) or plain_name(birth.link.called)


def plain_name(op: str) -> str:
    if not op.startswith("aten."):
        return op
    name = op.removeprefix("aten.").strip("_").removeprefix("native_").removeprefix("fused_")
    name = name.removesuffix("_forward").removesuffix("_ex")
    if name.startswith("scaled_dot_product"):
        return "F.scaled_dot_product_attention"
    return _NAMES.get(name, name.replace("linalg_", "torch.linalg."))


def called_function(birth: Birth, optimizer: str | None = None) -> str | None:
    """The function or the optimizer of PyTorch's own of which the op is one part."""
    if birth.composite:
        return birth.composite
    for frame in _frameworks_frames(birth.link.place):
        path = short_path(frame.file).replace("\\", "/")
        if path.startswith("torch/optim/") and birth.link.when.phase == "optimizer":
            return optimizer or "the optimizer"
        prefix = next((prefix for file, prefix in _PUBLIC_FILES.items() if path.startswith(file)), None)
        if prefix is not None and not frame.function.startswith(("_", "<")):
            return prefix + frame.function
    return None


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
