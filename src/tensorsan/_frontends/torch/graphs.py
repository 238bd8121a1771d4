"""CUDA graphs: censuses are captured with the ops, and each replay is judged when its results have arrived."""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch

from tensorsan._census import cuda
from tensorsan._census.downloads import ring_of
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.compiled_code import describe
from tensorsan._frontends.torch.graph_capture import Capture
from tensorsan._frontends.torch.graph_counter import GraphCounter
from tensorsan._frontends.torch.graph_replays import Graph, Replay
from tensorsan._frontends.torch.patches import Watch
from tensorsan._frontends.torch.recorder import Recorder
from tensorsan._frontends.torch.training import Training

# Results are held until their censuses are launched together, which makes a graph's pool larger by this much.
_MOST_HELD, _FEW_POOLS = 4 << 20, 4
_HELD_AMONG_MANY_POOLS = 1 << 18


def capture_begin(training: Training, frame: FrameType, graph: Any, pool: Any = None, *args: Any, **kw: Any) -> Watch:
    recorder = training.recorder
    recorder.graphs.captured.pop(graph, None)
    with recorder.lock:
        # A capture forbids waiting for the device.
        recorder.pending.settle()
        pools = {each.pool for each in recorder.graphs.captured.values()}
        most_held = _MOST_HELD if len(pools - {pool}) < _FEW_POOLS else _HELD_AMONG_MANY_POOLS
        counter = GraphCounter(recorder.counter, torch.cuda.current_device(), most_held)
        if counter.works:
            ring_of(cuda.device(counter.index)).reserve(1)
    with recorder.paused():
        yield
    recorder.capture = Capture(recorder, counter)


def capture_end(training: Training, frame: FrameType, graph: Any) -> Watch:
    recorder = training.recorder
    capture, recorder.capture = recorder.capture, None
    with recorder.paused():
        if not isinstance(capture, Capture):
            yield
            return
        try:
            with recorder.lock:
                script = capture.end(recorder.op_context.of(frame))
        except Exception:
            # If the program has spoiled its capture, PyTorch raises now, and the tracer has not failed.
            yield
            raise
        yield
    recorder.graphs.captured[graph] = Graph(script, graph.pool())


def replay(training: Training, frame: FrameType, graph: Any) -> Watch:
    recorder = training.recorder
    captured: Graph | None = recorder.graphs.captured.get(graph)
    at = recorder.op_context.of(frame)
    if why := _why_unseen(recorder, captured):
        recorder.session.leave_unchecked(describe("CUDA graph", at[0]), why)
    if captured is None or recorder.capture is not None:
        with recorder.paused():
            yield
        return
    script, pending = captured.script, recorder.pending
    with recorder.lock:
        sources = recorder.graphs.find(script.inputs[: captured.rewritten], at)
    with recorder.paused():
        yield
    # All else is done while the GPU works.
    with recorder.lock:
        stream = private.raw_stream(script.device)
        downloads = [ring_of(cuda.device(script.device)).download(p.address, p.size, stream) for p in script.pages]
        sources += recorder.graphs.find(script.inputs[captured.rewritten :], at)
        recorder.traced = recorder.counter.busy = True
        pending.submit(Replay(captured, pending, recorder.owner, at, training.backward_passes, sources, downloads))
        recorder.graphs.wrote(captured, script.outputs, at)
        pending.settle(wait=pending.sync)
    training.backward_passes += script.backward_passes
    for _ in range(script.steps):
        training.count_step()


def _why_unseen(recorder: Recorder, captured: Graph | None) -> str | None:
    if captured is None:
        return "it was captured before the trace began"
    if recorder.capture is not None:
        return "it was replayed inside another graph's capture"
    if recorder.session.inspects_every_op:
        return "the operands of its ops cannot be inspected"
    reason = captured.script.obstacle
    return reason and f"only its results were counted, since {reason}"
