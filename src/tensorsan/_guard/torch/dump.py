"""What PyTorch adds to a dump: the batch, the random state, and the origin's op with a script that runs it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.dtypes import NUMPY_CODES, from_numpy
from tensorsan._guard import dumps
from tensorsan._guard.arguments import without_secrets
from tensorsan._guard.torch.ranks import Ranks
from tensorsan._guard.torch.snapshot import RandomState
from tensorsan._render import headline, printable
from tensorsan._report import Finding, Report
from tensorsan._report.redaction import Redactor
from tensorsan._trace.inspector import SavedCall
from tensorsan._views.pytrees import Leaves, tree_map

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


def write_on_one_rank(
    ranks: Ranks, is_own: bool, folder: Path | None, report: Report, step: int, fill: Callable[[Path], Any]
) -> Report:
    """The rank whose own report this is writes the dump, and all get the report that names it."""
    if not ranks.most(folder is not None):
        return report
    if is_own and folder is not None:
        report = dumps.write_dump(folder, report, step, "torch", fill)
    # No rank may raise, and so have the others killed, before the dump is whole.
    return ranks.best(is_own, report)[0]


def fill(folder: Path, batch: Leaves, random: RandomState | None, finding: Finding, call: SavedCall | None) -> set[str]:
    arguments, secrets = without_secrets([(path, _storable(leaf)) for path, leaf in batch])
    redactor = Redactor(secrets)
    _save(arguments, folder / "batch.pt")
    if random is not None:
        states = {"python": random.python, "numpy": random.numpy, "cpu": random.cpu, "cuda": random.gpus}
        _save(tree_map(_listed, states), folder / "random.pt")
    file, run = "batch.pt", _SHOW_BATCH
    if call and all(name.isidentifier() for name in call.op.split(".")):
        file, run = "operands.pt", _RUN_OP.format(op=call.op)
        args, kwargs = tree_map(_storable, (call.args, call.kwargs))
        kwargs.pop("memory_format", None)
        operands = {"op": call.op, "args": args, "kwargs": kwargs}
        _save(tree_map(lambda item: redactor.name(item) if type(item) is str else item, operands), folder / file)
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
