"""What PyTorch adds to a dump: the batch, the random state, and the origin's op with a script that runs it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorsan._census import census
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.dtypes import FORMATS, NUMPY_CODES, from_numpy
from tensorsan._guard import dumps
from tensorsan._guard.arguments import without_secrets
from tensorsan._guard.torch.step import Step
from tensorsan._render import headline, printable
from tensorsan._report import Finding, Values
from tensorsan._report.redaction import Redactor
from tensorsan._views.pytrees import flatten, tree_map

_COLLECTIVES = "c10d", "c10d_functional"
_PLAIN = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout}
_MOST_BITS = 255 * 8 - 1
_SCRIPT = """\
from pathlib import Path

import torch

print({headline!r})
device = None if torch.cuda.is_available() else "cpu"
saved = torch.load(Path(__file__).with_name({file!r}), map_location=device, weights_only=True)
{run}
for name, tensor in tensors:
    if torch.is_tensor(tensor) and tensor.dtype.is_floating_point | tensor.dtype.is_complex:
        finite = (tensor.float() if tensor.element_size() == 1 else tensor).isfinite()
        print(f"{{name!s:.200}}: {{(~finite).sum()}} of {{tensor.numel()}} values are not finite")
"""
_RUN_OP = """\
args, kwargs = saved["args"], saved["kwargs"]
result = torch.ops.{op}(*args, **kwargs)
result = args[0] if result is None else result
outputs = result if isinstance(result, (tuple, list)) else [result]
tensors = [(f"output {{place}}", each) for place, each in enumerate(outputs)]"""
_SHOW_BATCH = "tensors = [(ascii(name), each) for name, each in saved.items()]"


class Witness(private.Mode):
    """Keeps the operands of the first op whose output is the origin's, in a run of its own."""

    def __init__(self, values: Values | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.op: str | None = None
        self.operands: dict[str, Any] = {}
        self._values = values
        self._is_exact = False
        """A finding counts only what was born, so an output with more bad values serves until one has just those."""

    @private.uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not Tensor for kind in types):
            return NotImplemented
        if self._is_exact or not self._values or private.is_higher_order(func) or func.namespace.endswith(_COLLECTIVES):
            return func(*args, **kwargs)
        writes = private.schema_of(func).is_mutable
        before = tree_map(self._copy_if_like_output, (args, kwargs)) if writes else (args, kwargs)
        on_lists = writes and args and isinstance(args[0], list)
        result = (private.call_with_versions if on_lists else private.call_with_lazy_values)(func, args, kwargs)
        outputs = flatten((result, args[0]) if writes and args else result)
        exact = any(map(self._is_output, outputs)) and not any(map(self._is_output, flatten(before)))
        if exact or (
            not self.op and any(map(self._holds_more, outputs)) and not any(map(self._holds_more, flatten(before)))
        ):
            self._is_exact = exact
            self.op = str(func)
            saved_args, saved_kwargs = tree_map(_storable, before)
            saved_kwargs.pop("memory_format", None)
            self.operands = {"op": self.op, "args": list(saved_args), "kwargs": saved_kwargs}
        return result

    def _is_like_output(self, item: object) -> bool:
        if not (isinstance(item, Tensor) and self._values and item.dtype in FORMATS and private.dense_parts(item)):
            return False
        return not item.is_nested and (FORMATS[item.dtype].name, item.shape) == (self._values.dtype, self._values.shape)

    def _copy_if_like_output(self, item: Any) -> Any:
        return item.clone() if self._is_like_output(item) else item

    def _holds_more(self, item: Any) -> bool:
        if not (self._values and self._values.first_bad is not None and self._is_like_output(item)):
            return False
        found, wanted = census(item), self._values
        enough = found.nan >= wanted.nan and found.posinf >= wanted.posinf and found.neginf >= wanted.neginf
        return enough and not census(item[wanted.first_bad]).finite

    def _is_output(self, item: object) -> bool:
        if not (self._values and self._is_like_output(item)):
            return False
        found, wanted = census(item), self._values
        counts = (found.nan, found.posinf, found.neginf) == (wanted.nan, wanted.posinf, wanted.neginf)
        return counts and wanted.first_bad in (None, found.first_bad)


def fill(folder: Path, step: Step, finding: Finding, witness: Witness | None) -> set[str]:
    batch, secrets = without_secrets([(path, _storable(leaf)) for path, leaf in step.batch])
    redactor = Redactor(secrets)
    random = step.random
    states = {"python": random.python, "numpy": random.numpy, "cpu": random.cpu, "cuda": random.gpus}
    _save(batch, folder / "batch.pt")
    _save(tree_map(_listed, states), folder / "random.pt")
    file, run = "batch.pt", _SHOW_BATCH
    if witness and witness.op and all(name.isidentifier() for name in witness.op.split(".")):
        file, run = "operands.pt", _RUN_OP.format(op=witness.op)
        _save(
            tree_map(lambda item: redactor.name(item) if type(item) is str else item, witness.operands), folder / file
        )
    script = _SCRIPT.format(headline=printable(headline(redactor.tree(finding))), file=file, run=run)
    dumps.write_text(folder / "reproduce.py", script)
    return secrets


def _save(item: object, path: Path) -> None:
    # Through a Python file, whose error names a full disk as such.
    with dumps.create(path) as file:
        torch.save(item, file)


def _listed(item: Any) -> Any:
    return item.tolist() if isinstance(item, np.ndarray) else item


def _storable(item: Any, lists_deep: int = 4) -> Any:
    """Only what `torch.load` takes with `weights_only`. A copy, since a view would bring its whole storage."""
    if isinstance(item, np.ndarray | np.generic) and item.dtype.char in NUMPY_CODES:
        return from_numpy(item)
    if isinstance(item, Tensor):
        if type(item) is not Tensor:
            item = (private.dense_parts(item) or [item])[0].detach().as_subclass(Tensor)
        return item.to_dense() if item.is_mkldnn else item.detach().clone()
    if type(item) is bytes:
        return item or bytearray()  # the loader refuses the way in which empty bytes are pickled
    if type(item) is int and item.bit_length() > _MOST_BITS:
        return hex(item)  # the loader takes none longer
    if type(item) in _PLAIN:
        return item
    if isinstance(item, list | tuple) and lists_deep:  # too long to have been opened
        return [_storable(each, lists_deep - 1) for each in item]
    return None if isinstance(item, torch.Generator) else f"<{type(item).__name__}>"
