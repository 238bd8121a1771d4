"""One recording for `compare`, by the frontend of each framework that the program loads."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tensorsan._imports import when_imported
from tensorsan._trace.places import SavedPlace, When
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Recording, ResultTape
from tensorsan._unwatched import watch
from tensorsan._views.pytrees import Children, TreeWalker, attributes, children

RECORDED = "JAX", "ONNX Runtime"
_OBJECTS_DEEP = 4


class _Frontend(Protocol):
    def stop(self) -> None: ...

    def returned(self, leaves: Sequence[tuple[str, object]], /) -> list[tuple[str, object]]: ...


class RunRecorder:
    """With `undo`, the recorded call can run again from the same state."""

    def __init__(self, recording: Recording, *, undo: bool = False) -> None:
        self.writer, self._undo = ResultWriter(recording), undo
        self._frontends: list[_Frontend] = []
        self._waiting = contextlib.ExitStack()
        self._thread = threading.get_ident()

    def start(self) -> None:
        for module, start in (
            ("torch", self._start_torch),
            ("jax", self._start_jax),
            ("onnxruntime", self._start_onnx),
        ):
            self._waiting.callback(when_imported(module, start))
        self._waiting.callback(watch(self._not_recorded, when_imported))

    def returned(self, result: object) -> None:
        leaves = arrays_in(result)
        for frontend in self._frontends:
            leaves = frontend.returned(leaves)
        at = SavedPlace(()), When("forward", 0)
        for path, leaf in leaves:
            if (array := np.asarray(leaf)).dtype.kind in "biufc" and array.size:
                name = array.dtype.name
                epsilon = float(np.finfo(array.dtype).eps) if array.dtype.kind in "fc" else 0.0
                self.writer.add_returned_array(path, array, at, dtype=name, epsilon=epsilon)

    def stop(self) -> ResultTape:
        self._waiting.close()
        while self._frontends:
            self._frontends.pop().stop()
        return self.writer.finish()

    def _start_torch(self, _: object) -> None:
        from tensorsan._frontends.torch.results import patches
        from tensorsan._frontends.torch.results.frontend import TorchResults

        if threading.get_ident() != self._thread:
            self.writer.leave_unchecked("what PyTorch computed", "it was imported in another thread; import it first")
            return
        frontend = TorchResults(self.writer, undo=self._undo)
        patches.install(frontend)
        frontend.start()
        self._frontends.append(frontend)

    def _start_jax(self, _: object) -> None:
        from tensorsan._frontends.jax.results import JaxResults

        self._start(JaxResults(self.writer))

    def _start_onnx(self, _: object) -> None:
        from tensorsan._frontends.onnx.results import OnnxResults

        self._start(OnnxResults(self.writer))

    def _start(self, frontend: Any) -> None:
        frontend.start()
        self._frontends.append(frontend)

    def _not_recorded(self, library: str) -> None:
        if library not in RECORDED:
            self.writer.leave_unchecked(f"what {library} computed", "only PyTorch, JAX and ONNX Runtime are recorded")


def arrays_in(result: object) -> list[tuple[str, Any]]:
    """Each array and number in containers and plain objects, such as a distribution, with its path."""
    return _Arrays().visit(result)


class _Arrays(TreeWalker):
    def expand(self, node: Any, path: str) -> Children:
        is_array = hasattr(type(node), "shape") and hasattr(type(node), "dtype")
        if is_array or (isinstance(node, int | float | complex) and not self.object_depth):
            self.leaves.append((path, node))
            return None
        if isinstance(node, str | bytes | type) or callable(node) or not self.is_new(node):
            return None
        if (found := children(node)) is not None:
            return found
        return attributes(node) if self.object_depth < _OBJECTS_DEEP else None

    def stop_at(self, node: Any, path: str) -> None:
        pass
