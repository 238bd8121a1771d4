"""Records a model's file, or the sessions of a program, as one side of a comparison."""

from __future__ import annotations

import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from tensorsan._census.cpu import thread_limit
from tensorsan._frontends.host_results.arrays import contents, distance, epsilon_of, numbers_of
from tensorsan._frontends.host_results.recorder import COMPILED, RETURNED, HostRecorder
from tensorsan._frontends.host_results.values import KnownArrays, Operand, Shadowed
from tensorsan._frontends.onnx import feeds
from tensorsan._frontends.onnx.errors import ModelError
from tensorsan._frontends.onnx.kernels import RuntimeSession, from_runtime
from tensorsan._frontends.onnx.model import load
from tensorsan._frontends.onnx.results import sessions
from tensorsan._frontends.onnx.results.inputs import Feed, fitted_feed
from tensorsan._frontends.onnx.results.recorder import FORWARD, ResultRunner
from tensorsan._frontends.onnx.tensors import GraphTensor, Item, tensors_in, unwrap, wrap
from tensorsan._patching import wrap as patch
from tensorsan._trace.places import Place, SavedPlace
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import SATURATION, Array, Kind

_FURTHER = 8
"""A whole session that is this many times further from the shadow than the nodes are does more than round."""
_FURTHER_IN_CODES = 2
"""The same where the shadow undoes a quantization, whose roundings the session and the nodes share."""


class OnnxResults:
    def __init__(self, writer: ResultWriter) -> None:
        self._host, self._recording = HostRecorder(writer, "ONNX Runtime"), writer.recording
        self._runners: weakref.WeakKeyDictionary[Any, ResultRunner] = weakref.WeakKeyDictionary()
        self._arrays = KnownArrays()
        self._undos: list[Callable[[], object]] = []
        self._lock = threading.RLock()

    def start(self) -> None:
        """Record each run of a session."""
        for name in sessions.RUNS:
            watch = self._watched if name in sessions.WATCHED else self._unwatched
            self._undos.append(patch(sessions.Session, name, watch))

    def stop(self) -> None:
        while self._undos:
            self._undos.pop()()

    def returned(self, arrays: Sequence[tuple[str, object]]) -> list[tuple[str, object]]:
        """Name the outputs that a call returned. Gives back the other leaves."""
        return [(path, leaf) for path, leaf in arrays if not self._host.claim(path, leaf)]

    def run(self, path: str | os.PathLike[str], feed: Feed | None) -> None:
        """Run a model's file once. Without a feed it gets seeded inputs."""
        model = load(path)
        self._host.note_use()
        runner, items = ResultRunner(model, self._host), fitted_feed(self._host, model, feed)
        flips = len(self._host.writer.tape.flips)
        try:
            outputs = runner.run_nodes(items)
        except ModelError as error:
            raise feeds.with_expectations(error, model) from None
        whole = _run_whole(path, items) if self._is_comparable(runner, flips) else None
        for index, (name, item) in enumerate(outputs.items()):
            self._add_outputs(runner, name, item, whole[index] if whole else None)

    def _watched(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def watched(session: Any, output_names: Sequence[str] | None, *args: Any, **kwargs: Any) -> Any:
            results = run(session, output_names, *args, **kwargs)
            if self._undos and not sessions.is_own():
                with self._lock, self._host.guarding(f"a run of {sessions.name_of(session)}"):
                    feed = args[0] if args else next(kwargs[name] for name in kwargs if name.startswith("input_"))
                    self._repeat(session, output_names, feed, results)
            return results

        return watched

    def _unwatched(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def unwatched(session: Any, *args: Any, **kwargs: Any) -> Any:
            if self._undos:
                what = f"what {sessions.name_of(session)} computed in {run.__name__}"
                self._host.writer.leave_unchecked(what, "only `run` and `run_with_ort_values` are watched")
            return run(session, *args, **kwargs)

        return unwatched

    def _repeat(self, session: Any, names: Sequence[str] | None, feed: Mapping[str, Any], results: list[Any]) -> None:
        """The program's session has run. Run its model again, node by node."""
        host = self._host
        host.note_use()
        if session not in self._runners:
            self._runners[session] = ResultRunner(sessions.model_of(session), host)
        runner, flips = self._runners[session], len(host.writer.tape.flips)
        given = {name: _plain(value) for name, value in feed.items()}
        items = {name: wrap(value) for name, value in feeds.prepare(runner.model, given)[0].items()}
        for name, item in items.items():
            if isinstance(item, GraphTensor):
                if known := self._arrays.get(given[name]):
                    item.known = known
                runner.recorder.fed(name, item)
                self._arrays.put(given[name], item.known)
        outputs = runner.run_nodes(items)
        comparable = self._is_comparable(runner, flips)
        for index, name in enumerate(names or list(outputs)):
            item = outputs[name]
            if self._recording.close and len(host.writer.tape.flips) > flips and isinstance(results[index], np.ndarray):
                results[index] = np.array(unwrap(item))
            real = _plain(results[index])
            added = self._add_outputs(runner, name, item, real if comparable else None)
            if isinstance(item, GraphTensor):
                self._arrays.put(real, added[0])

    def _is_comparable(self, runner: ResultRunner, flips: int) -> bool:
        """Whether a whole session should give what the nodes gave."""
        if self._recording.eager or self._recording.lanes:
            return False
        given_choices = self._recording.close and len(self._host.writer.tape.flips) > flips
        return not given_choices and not (runner.recorder.draws and self._host.shadows)

    def _add_outputs(self, runner: ResultRunner, name: str, item: Item, whole: Any) -> list[Shadowed]:
        """`whole` is what the whole session gave for this output."""
        place, tensors = runner.recorder.places.get(name) or SavedPlace((), node=name), tensors_in([item])
        values = [Operand(tensor.array, tensor.known) for tensor in tensors]
        if whole is not None:
            reals = [tensor.array for tensor in tensors_in([wrap(whole)])]
            values = [self._of_session(value, real, place) for value, real in zip(values, reals, strict=True)]
        how = f"{RETURNED}[{name!r}]"
        for index, value in enumerate(values):
            self._host.add_output(f"{how}[{index}]" if isinstance(item, list) else how, value, (place, FORWARD))
        return [value.known for value in values]

    def _of_session(self, nodes: Operand, real: Any, place: Place) -> Operand:
        """The value that stands for an output: the session's, unless a shadow measures the nodes' own rounding."""
        host, numbers, by_node = self._host, numbers_of(real), numbers_of(nodes.real)
        if host.shadows:
            host.alias(numbers, by_node)
            self._check_session(numbers, by_node, numbers_of(host.shadows.of(nodes)[0]), place)
            return nodes
        if contents(numbers) == contents(by_node) and not self._recording.kernels:
            return nodes
        parents = [nodes.known.result] if nodes.known.result >= 0 else []
        return Operand(real, Shadowed(host.add(COMPILED, Kind.KERNEL, (place, FORWARD), parents, real)))

    def _check_session(self, whole: Array, by_node: Array, wide: Array, place: Place) -> None:
        """What is found of the nodes says nothing of a whole session that gives other numbers."""
        if (epsilon := epsilon_of(whole.dtype)) and whole.shape == wide.shape:
            writer = self._host.writer
            noise = max(distance(by_node, wide), *writer.tape.coarse.values(), 0.0)
            further = _FURTHER_IN_CODES if writer.unrounding else _FURTHER
            if (error := distance(whole, wide)) > max(further * noise, math.sqrt(epsilon)):
                what = f"ONNX Runtime's optimized graph, up to the node {place.node}"
                why = f"its result is {error:.2%} off that of the nodes one by one; compare the model against eager"
                is_quantized = writer.unrounding or max(writer.tape.coarse.values(), default=0.0) > 1e-3
                writer.leave_unchecked(what, f"{why}. {SATURATION[:-1]}" if is_quantized else why)


def _plain(value: Any) -> Any:
    return from_runtime(value) if isinstance(value, ort.OrtValue) else value


def _run_whole(path: str | os.PathLike[str], feed: Mapping[str, Item]) -> list[Any] | None:
    """With the optimizations that a program gets. None if the model runs only node by node, as in bfloat16."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = thread_limit()
    try:
        return RuntimeSession(os.fspath(path), options).run_by_name({name: unwrap(each) for name, each in feed.items()})
    except Exception:  # ONNX Runtime's errors have no common base.
        return None
