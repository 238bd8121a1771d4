"""The commonest op, recorded with the least work: plain real tensors in, and one new real tensor on a GPU out.

Between two ops PyTorch and the driver flush the host's caches, so each function that the tracer enters costs several
times what it would in a loop. This is `Recorder.run` for that one case, written out flat; whatever does not fit goes
there. A test holds the two to the same tape.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from tensorsan._frontends.torch.counter import prove
from tensorsan._frontends.torch.dtypes import REALS
from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.private import raw_stream
from tensorsan._frontends.torch.recorder import Recorder, is_copy
from tensorsan._frontends.torch.storages import NO_DATA
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.values import DATA

DECLINED = object()


def run(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
    """Run and record the op, or return DECLINED without running it. An operand may have been recounted by then."""
    owner = recorder.owner
    inputs: list[TensorValue] = []
    scalars: tuple[float, ...] = ()
    basis, learned = plan.basis, False
    operands = args[0] if plan.listed else args[: plan.leading]
    try:
        site, when = at = recorder.op_context.of(frame, plan.name)
        for operand in operands:
            kind = type(operand)
            if kind is Tensor or kind is Parameter:
                value = getattr(operand.untyped_storage(), "_tensorsan", NO_DATA)
                if value.dtype is not operand.dtype or value.owner is not owner or value.size != operand.numel():
                    if operand.is_complex():
                        return DECLINED
                    with recorder.lock:
                        value = recorder.storages.read(operand, at, plan.picks)
                inputs.append(value)
                if operand.requires_grad:
                    basis, learned = DATA, True
                elif value.basis < basis:
                    basis = value.basis
            elif kind is float or kind is int:
                scalars += (operand,)
            elif operand is not None:
                return DECLINED
    except Exception:
        return DECLINED

    result = plan.call(*args, **kwargs)

    op = PendingOp(plan.name, plan.rule, site, when, inputs, (), scalars, basis, learned)
    if learned:
        op.differentiated = is_grad_enabled()
    if recorder.setting and when.phase == "optimizer":
        op.setting = recorder.setting
    recorder.lock.acquire()
    try:
        address, device, real = 0, None, None
        if plan.single:
            index, dtype = result.get_device(), result.dtype
            device, real = recorder.devices.get(index), REALS.get(dtype)
            if device and real and len(device.waiting) < device.room:
                try:
                    storage, shape, address = result.untyped_storage(), result.shape, result.data_ptr()
                except RuntimeError:
                    address = 0
        if not (address and device and real):
            recorder.conclude(plan, op, operands, args, kwargs, result)
            return result
        value = storage._tensorsan = TensorValue(owner, real[0], shape, result.numel(), basis, dtype, site)
        op.outputs = (value,)
        if not (plan.copies and is_copy(op, value)):
            proof = prove(value, op, device) if plan.bounded and real[2] else None
            if not value.counted:
                stream = raw_stream(index)
                value.ticket = device.put(address, real[1], shape, result.stride(), stream, proof)
                value.device, value.stream = index, stream
                value.waiting = recorder.counter.busy = True
                device.waiting.append(value)
        pending = recorder.pending
        pending.ops.append(op)
        if len(pending.ops) >= pending.poll_at:
            pending.poll()
    except Exception as error:
        recorder.session.give_up(plan.name, error)
    finally:
        recorder.lock.release()
    return result
