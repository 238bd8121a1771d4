"""Wraps the functions whose work no op shows, while a run is recorded for `compare`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.hook_build import hook_in_use, native_hook
from tensorsan._frontends.torch.inductor import private as inductor
from tensorsan._frontends.torch.patches import Patch, Patches, Watch, pauses, unwatched
from tensorsan._frontends.torch.recorder import watching
from tensorsan._frontends.torch.results import compiled, loaders, processes
from tensorsan._frontends.torch.results.frontend import TorchResults
from tensorsan._frontends.torch.results.hook import RecordingHook
from tensorsan._frontends.torch.results.memory import parts_of
from tensorsan._frontends.torch.results.mode import RecordingMode
from tensorsan._frontends.torch.threads import watch_threads
from tensorsan._frontends.torch.ways_out import How, WayOut, watch_ways_out
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._views.pytrees import flatten

_HOWS = {How.PRINTED: "printed", How.PICKLED: "saved"}
_open: list[TorchResults] = []


def start(writer: ResultWriter, *, undo: bool) -> TorchResults:
    """Begin to record. The patches stay until the frontend stops."""
    # One thread has room for one of the hook's listeners, so a trace and a recording never both use it.
    hook = None if writer.recording.shadow or watching else native_hook().module
    frontend = TorchResults(writer, undo=undo)
    _PATCHES.acquire()
    frontend.restore.callback(_PATCHES.release)
    if hook:
        frontend.restore.enter_context(hook_in_use())
    compiled.install(frontend)
    loaders.Loaders(frontend)
    frontend.start(RecordingHook(frontend, hook) if hook else RecordingMode(frontend))
    _open.append(frontend)
    frontend.restore.callback(_open.remove, frontend)
    return frontend


def _current() -> TorchResults | None:
    return next((frontend for frontend in reversed(_open) if frontend.is_active and not frontend.stopped), None)


def _leaving(frontend: TorchResults, frame: FrameType, way: WayOut, tensors: list[Tensor]) -> Watch:
    with frontend.paused():
        for tensor in tensors:
            if way.how is How.SAVED:
                frontend.outputs.add(tensor, "value", "saved", frontend.at(frame))
            else:
                frontend.outputs.read(tensor, _HOWS.get(way.how, "read"), frame)
        yield
        # The other library may write to it.
        for part in parts_of(tensors) if way.how is How.SHARED and frontend.ops.shadows else ():
            frontend.ops.memories.drop_shadows(frontend.ops.memories.of(part))


def _backward(frontend: TorchResults, frame: FrameType, roots: Any, *args: Any, **kwargs: Any) -> Watch:
    at, outputs = frontend.at(frame), frontend.outputs
    accumulates = kwargs.get("accumulate_grad", False)
    with frontend.paused():
        is_outermost = accumulates and private.running_node() is None
        leaves = outputs.before_backward(roots, at, outermost_pass=is_outermost) if accumulates else []
        if frontend.undo:
            frontend.undo.save_weights(leaves)
    del roots, args, kwargs
    frontend.op_context.nodes.enter_backward()
    try:
        yield
    finally:
        frontend.op_context.nodes.leave_backward()
    with frontend.paused():
        outputs.after_backward(leaves, frontend.at(frame))


def _loss_scaled(frontend: TorchResults, frame: FrameType, scaler: Any, *args: Any, **kwargs: Any) -> Watch:
    yield
    with frontend.paused():
        frontend.outputs.loss_scale = scaler.get_scale()


def _traced(frontend: TorchResults, frame: FrameType, *args: Any, **kwargs: Any) -> Watch:
    with frontend.paused():
        module = yield
    frontend.traced_at[id(module)] = frontend.at(frame)[0]


def _recurrent(frontend: TorchResults, frame: FrameType, *args: Any, **kwargs: Any) -> Watch:
    """The libraries' kernels for a whole sequence take no wider format, so a shadow needs the plain ops."""
    backends = [torch.backends.mkldnn, torch.backends.cudnn] if frontend.recording.shadow else []
    with contextlib.ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False  # type: ignore[attr-defined]
        yield


def _triton_kernel(frontend: TorchResults, frame: FrameType, kernel: Any, *args: Any, **kwargs: Any) -> Watch:
    ops, name = frontend.ops, f"Triton kernel {kernel.fn.__name__}"
    with frontend.paused():
        at = frontend.at(frame, name)
        tensors = (
            [] if kwargs.get("warmup") else parts_of(getattr(item, "base", item) for item in flatten((args, kwargs)))
        )
        operands = [each for each in tensors if not ops.dataflow.is_unwritten(each)]
        parents = tuple(ops.dataflow.read(each, at) for each in operands) if frontend.writer.records_results else ()
        for tensor in operands if ops.before_write else ():
            ops.before_write(tensor)  # type: ignore[misc]
        bits = ops.fingerprints(tensors)
        yield
        unwritten = [each for each in tensors if ops.dataflow.is_unwritten(each)]
        changed = [each for each in ops.changed(tensors, bits) if not ops.dataflow.is_unwritten(each)]
        if ops.wrote_unseen([*unwritten, *changed], name, at, parents) or changed or unwritten:
            frontend.lose_shadows(name, at)


def _graph_captured(frontend: TorchResults, frame: FrameType, *args: Any, **kwargs: Any) -> Watch:
    """Nothing is computed during a capture, so nothing is recorded until its end."""
    yield
    frontend.leave_thread()
    _capturing.frontend = frontend


def _graph_ended(frontend: TorchResults, frame: FrameType, *args: Any, **kwargs: Any) -> Watch:
    yield
    _capturing.frontend = None
    frontend.enter_thread()


def _graph_replayed(frontend: TorchResults, frame: FrameType, *args: Any, **kwargs: Any) -> Watch:
    yield
    frontend.ops.memories.forget_all()
    frontend.writer.leave_unchecked("the ops inside CUDA graphs", "only the values that came out of them were compared")


def _in_thread(frontend: TorchResults, function: Callable[..., Any]) -> Callable[..., Any]:
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if frontend.is_active or frontend.stopped:
            return function(*args, **kwargs)
        frontend.enter_thread()
        try:
            return function(*args, **kwargs)
        finally:
            frontend.leave_thread()

    return recorded


class _Capturing(threading.local):
    frontend: TorchResults | None = None


_capturing = _Capturing()
_WATCHERS: tuple[tuple[tuple[str, str], Callable[..., Watch]], ...] = (
    (private.BACKWARD, _backward),
    *((target, unwatched) for target in private.SHARING),
    (("torch.amp", "GradScaler.scale"), _loss_scaled),
    (("torch.jit", "trace"), _traced),
    (("torch.jit", "trace_module"), _traced),
    *((("torch.nn", f"{name}.forward"), _recurrent) for name in ("RNN", "LSTM", "GRU")),
    (("triton.runtime.jit", "JITFunction.run"), _triton_kernel),
    (inductor.CALL, compiled.call),
    (("torch.cuda", "CUDAGraph.capture_begin"), _graph_captured),
    (("torch.cuda", "CUDAGraph.replay"), _graph_replayed),
)
_PATCHES = Patches(
    [
        *watch_ways_out(_leaving, _current),
        *watch_threads(_in_thread, _current),
        *pauses(_current),
        *loaders.watch_loaders(_current),
        *processes.watch_children(_current),
        *(Patch(*target, watcher, _current) for target, watcher in _WATCHERS),
        Patch("torch.cuda", "CUDAGraph.capture_end", _graph_ended, lambda: _capturing.frontend),
    ],
    lambda: loaders.pack_batches(_current),
    lambda: processes.record_what_children_send(_current),
)
