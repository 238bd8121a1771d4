"""An op's name as a user writes or says it: `softmax` or "the division", and not `aten._softmax` or `aten.div`."""

from __future__ import annotations

import re

from tensorsan._report import Link, Origin

_ATEN = re.compile(r"\baten\.(\w+)")
# ATen names a kernel after its function, and adds the backend in front and the variant behind.
_BACKEND = re.compile(r"^(?:_|native_|cudnn_|mkldnn_|miopen_|thnn_|slow_|fused_|foreach_|unsafe_|safe_)+")
_VARIANT = re.compile(
    r"(?:_|_forward|_data|_dense|_ex|_impl|_interface|_with_indices|_legit\w*|_(?:with|no)_update|_cachemask\w*)+$"
)
_SUBMODULE = re.compile(r"^(linalg|special|fft)_")
# What is written as an operator or as syntax has no name in the program.
_UNNAMED = {
    "the matrix product": "mm addmm bmm baddbmm mv addmv scaled_mm",
    "the convolution": "convolution",
    "the division": "div addcdiv reciprocal",
    "the multiplication": "mul addcmul",
    "the addition": "add",
    "the subtraction": "sub rsub",
    "the negation": "neg",
    "the power": "pow",
    "the comparison": "lt le gt ge eq ne",
    "the cast": "to_copy",
    "the copy": "copy",
    "the indexing": "index",
    "the indexed assignment": "index_put",
    "the sum": "sum",
    "the mean": "mean",
    "torch.empty": "empty empty_strided empty_permuted",
    "torch.tensor": "lift_fresh lift_fresh_copy scalar_tensor",
    "item": "local_scalar",
}
_NAMES = {op: name for name, ops in _UNNAMED.items() for op in ops.split()}


def op_name(op: str) -> str:
    """For a sentence. Other frameworks' ops and custom ops already have the names that their users write."""
    return _ATEN.sub(lambda found: _name(found[1]), op)


def op_subject(op: str) -> str:
    """For the start of a sentence. A function's name keeps its case."""
    return as_subject(op_name(op))


def as_subject(text: str) -> str:
    return "T" + text[1:] if text.startswith("the ") else text


def op_label(op: str | None) -> str | None:
    """For a row or a table: the name without its article."""
    return op and _ATEN.sub(lambda found: _name(found[1]).removeprefix("the "), op)


def label_of(at: Origin | Link) -> str | None:
    return at.function or op_label(at.op)


def _name(kernel: str) -> str:
    name = _VARIANT.sub("", _BACKEND.sub("", kernel))
    if name.endswith("_backward"):
        return f"the backward of {_name(name.removesuffix('_backward'))}"
    if "attention" in name and "multi_head" not in name:
        return "F.scaled_dot_product_attention"
    return _NAMES.get(name) or _SUBMODULE.sub(r"torch.\1.", name)
