"""Ops that write or read a few elements of a large tensor by an index. Only those elements are counted.

The whole tensor is counted only on the CPU, when a non-finite value is written, or is read and could have several
origins: the blame then needs to know which element came from where.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorsan._frontends.torch.dtypes import FORMATS, REALS
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.plans import Plan, values_of
from tensorsan._frontends.torch.private import sparse_indices, unobserved
from tensorsan._frontends.torch.recorder import AroundOp, Recorder
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.ops import Role

LARGE = 1 << 16
"""Up to this many elements, a census of all of them is quicker than picking some out."""
_FEW = 16
"""Picking an element out takes about as long as counting this many."""
_MOST_COPIED_ON_A_GPU = 1 << 22

_aten = torch.ops.aten


class _Target(NamedTuple):
    """The elements that an op writes."""

    size: int
    """With repeats."""
    pick: Callable[[Tensor], Tensor]
    reads: bool
    """Whether their new values depend on their old ones."""


def write(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    tensor, storages = args[0], recorder.storages
    target = _target_of(plan, args, kwargs) if _is_large(recorder, tensor) else None
    if target is None or not _is_few(target.size, tensor):
        yield from recorder.record(plan, args, kwargs, frame)
        return
    operands = values_of(plan.operands, args, kwargs)
    follows_elements = storages.counts_at_once(tensor)
    with recorder.lock:
        at = recorder.op_context.of(frame, plan.name)
        old = _old_value(recorder, tensor, target, at) if target.reads else storages.finite_part(tensor)
        op = recorder.begin(plan, operands, at, old)
        recorder.pending.settle_if_sync()
        whole = old is None or (follows_elements and _needs_elements(recorder, op, tensor))
        if whole and old is not None:
            op.inputs = [storages.read(tensor, at), *op.inputs[1:]]
    before = recorder.before(plan, op, args, kwargs) if whole else None
    result = yield None
    with recorder.lock:
        fresh, written = recorder.outputs(plan, op, args, kwargs, result)
        if not whole:
            new = storages.count(_picked(tensor, target), op.basis, op.place)
            # An overflow is best told by its place in the whole tensor, unless other values would pass for it.
            whole = follows_elements and not new.finite and storages.is_finite(tensor)
        if whole:
            recorder.finish(plan, op, operands, fresh, written, before, (args, kwargs))
        else:
            op.outputs = [new]
            recorder.pending.submit(op)
            storages.scatter(tensor, new, repeats=target.reads)
            recorder.note_if_in_numpy(tensor, new)
        recorder.pending.poll()


def read(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    tensor, storages = args[0], recorder.storages
    if not _is_large(recorder, tensor) or getattr(storages.record_of(tensor), "finite", False):
        yield from recorder.record(plan, args, kwargs, frame)
        return
    with recorder.lock:
        at = recorder.op_context.of(frame, plan.name)
    result = yield None
    with recorder.lock:
        fresh, _ = plan.outputs(args, kwargs, result)
        parts = storages.parts(fresh[0])
        value = None
        if parts and _is_few(parts[0].numel(), tensor):
            value = storages.read_some(tensor, parts[0], at, as_they_are=plan.rule.role is Role.MOVE)
        operands = values_of(plan.operands, args, kwargs)
        op = recorder.begin(plan, operands, at, value)
        op.checked = value if value and value.bad else None
        recorder.finish(plan, op, operands, fresh, (), None, (args, kwargs))
        recorder.pending.poll()


def adds_sparse(plan: Plan, args: Any) -> bool:
    """An optimizer's update of an embedding with a sparse gradient."""
    return plan.name in ("aten.add_", "aten.sub_") and isinstance(args[1], Tensor) and args[1].is_sparse


def _is_large(recorder: Recorder, tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.numel() <= LARGE or tensor.dtype not in REALS:
        return False
    parts = recorder.storages.parts(tensor)
    if recorder.session.inspects_every_op or not parts or parts[0] is not tensor:
        return False
    values = recorder.storages.recorded(tensor)
    return all(value.format is FORMATS[tensor.dtype] and not value.followed for value in values)


def _is_few(size: int, tensor: Tensor) -> bool:
    return size * _FEW <= tensor.numel() and (tensor.is_cpu or size <= _MOST_COPIED_ON_A_GPU)


def _old_value(recorder: Recorder, tensor: Tensor, target: _Target, at: At) -> TensorValue | None:
    """What the target's elements hold before the op."""
    storages = recorder.storages
    storages.count_if_stale(tensor, at)
    if storages.is_finite(tensor):
        return storages.finite_part(tensor)
    try:
        picked = _picked(tensor, target)
    except (IndexError, RuntimeError):  # the op will refuse the index too
        return None
    return storages.recount_some(tensor, picked, at)


def _needs_elements(recorder: Recorder, op: PendingOp, tensor: Tensor) -> bool:
    """Whether the op takes a non-finite value, or may overwrite one of several that only counts tell apart."""
    if not (all(value.finite for value in op.inputs) and all(map(math.isfinite, op.scalars))):
        return True
    return sum(not value.finite for value in recorder.storages.recorded(tensor)) > 1


def _picked(tensor: Tensor, target: _Target) -> Tensor:
    with unobserved(), torch.no_grad():
        # Not every kernel takes float8.
        return target.pick(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(tensor.dtype)


def _target_of(plan: Plan, args: Any, kwargs: Any) -> _Target | None:
    """None if it is not known without a wait for a GPU, or if the op will refuse its arguments."""
    tensor, name = args[0], plan.rule.name
    try:
        if name in ("add", "sub"):
            return _indexed(tensor, sparse_indices(args[1]), reads=True)
        if name == "embedding_renorm":
            return _indexed(tensor, [args[1]], reads=True)
        if "put" in name:
            reads = bool(args[3] if len(args) > 3 else kwargs.get("accumulate"))
            if name == "put":
                return _Target(args[1].numel(), lambda each: _aten.take(each, args[1]), reads)
            return _indexed(tensor, args[1], reads=reads)
        dim, index = args[1:3]
        reads = name.endswith(("add", "reduce")) or "reduce" in kwargs
        if name.startswith("scatter"):
            return _Target(index.numel(), lambda each: _aten.gather(each, dim, index), reads)
        return _indexed(tensor, [*[None] * (dim % tensor.dim()), index], reads=reads)
    except (IndexError, RuntimeError, ValueError):
        return None


def _indexed(tensor: Tensor, indices: Sequence[Tensor | None], *, reads: bool) -> _Target | None:
    """The elements of `tensor[indices]`."""
    each, dim, shapes = tensor.numel(), 0, []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        dims = index.dim() if index is not None and is_mask else 1
        if index is not None:
            # A mask of bytes makes every op warn.
            if is_mask and not (index.is_cpu and index.dtype is torch.bool and _is_few(index.numel(), tensor)):
                return None
            with unobserved():
                shapes.append((int(index.count_nonzero()),) if is_mask else index.shape)
            each //= tensor.shape[dim : dim + dims].numel()
        dim += dims
    size = each * math.prod(np.broadcast_shapes(*shapes))
    return _Target(size, lambda source: _aten.index(source, indices), reads)
