"""Names the function that an instruction calls, if PyTorch writes it in C++ as several ops: no frame shows those."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from types import CodeType

import torch

from tensorsan._frontends.torch.private import is_composite

# Each is another name for one op, which the report calls "the division" or "the matrix product" however it is written.
_ONE_OP = "divide", "true_divide", "multiply", "subtract", "square", "matmul", "linear"
_SUBMODULES = "linalg", "special", "fft"


@functools.lru_cache(256)
def composite_called_at(code: CodeType, offset: int) -> str | None:
    """Such as "torch.corrcoef" or "F.cosine_similarity". A method goes by its bare name."""
    match _expression_at(code, offset):
        case ast.Call(func=ast.Attribute(value=value, attr=name)):
            owner = ast.unparse(value)
        case ast.Call(func=ast.Name(id=name)):
            owner = ""
        case _:
            return None
    submodule = owner.rpartition(".")[2]
    op = getattr(torch.ops.aten, f"{submodule}_{name}" if submodule in _SUBMODULES else name, None)
    if not hasattr(op, "default") or name.rstrip("_") in _ONE_OP or not is_composite(op.default):  # type: ignore[union-attr]
        return None
    if submodule in _SUBMODULES:
        return f"torch.{submodule}.{name}"
    return f"{owner}.{name}" if owner in ("torch", "F") else name


def _expression_at(code: CodeType, offset: int) -> ast.expr | None:
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None), (None,) * 4)
    if first is None or last is None or start is None:
        return None
    # The columns count bytes.
    lines = [linecache.getline(code.co_filename, number).encode() for number in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    try:
        return ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
    except (SyntaxError, ValueError):
        return None
