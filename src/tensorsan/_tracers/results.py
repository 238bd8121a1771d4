"""One recording for `compare`, by the frontend of each framework that the program loads."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from tensorsan._imports import is_installed, needs_extra, when_imported
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Recording, ResultTape
from tensorsan._unwatched import watch
from tensorsan._views.pytrees import flatten
from tensorsan._views.results import contents_of

RECORDED = "JAX", "ONNX Runtime"


class _Frontend(Protocol):
    def stop(self) -> None: ...

    def returned(self, leaves: Sequence[tuple[str, object]], /) -> list[tuple[str, object]]: ...


@contextlib.contextmanager
def undone() -> Iterator[None]:
    """Takes back what the block does to older tensors, optimizers and generators. JAX's arrays never change."""
    with contextlib.ExitStack() as stack:

        def start(_: object) -> None:
            from tensorsan._frontends.torch.results import patches

            stack.callback(patches.start(ResultWriter(Recording()), undo=True).stop)

        stack.callback(when_imported("torch", start))
        yield


def end_jax_after(steps: int) -> None:
    """For a command's last run, in which no tracer watches JAX. Only a recording can count the steps."""
    from tensorsan._frontends.jax.results import JaxResults

    JaxResults(ResultWriter(Recording(steps=steps))).start()


class RunRecorder:
    """With `undo`, the recorded call can run again from the same state."""

    def __init__(self, recording: Recording, *, undo: bool = False) -> None:
        self.writer, self._undo = ResultWriter(recording), undo
        self._frontends: list[_Frontend] = []
        self._torch: Any = None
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
        contents = contents_of(result)
        for kind, path in contents.opaque.items():
            self.writer.leave_unchecked(f"the {kind} at result{path}", "its values cannot be reached; return arrays")
        leaves = contents.arrays
        for frontend in self._frontends:
            leaves = frontend.returned(leaves)
        for path, leaf in leaves:
            if (array := np.asarray(leaf)).dtype.kind in "biufc" and array.size:
                epsilon = float(np.finfo(array.dtype).eps) if array.dtype.kind in "fc" else 0.0
                self.writer.add_returned_array(path, array, epsilon=epsilon)

    def was_given(self, arguments: object) -> None:
        """The call has ended. What it wrote to its arguments is a result too."""
        if self._torch:
            self._torch.changed(flatten(arguments))

    def forked(self) -> None:
        """The child keeps the results, from which its own are computed, but the outputs are the parent's."""
        self.writer.tape.outputs.clear()

    def stop(self) -> ResultTape:
        self._waiting.close()
        while self._frontends:
            self._frontends.pop().stop()
        return self.writer.finish()

    def _start_torch(self, _: object) -> None:
        from tensorsan._frontends.torch.results import patches

        if threading.get_ident() != self._thread:
            self.writer.leave_unchecked("what PyTorch computed", "it was imported in another thread; import it first")
            return
        self._torch = patches.start(self.writer, undo=self._undo)
        self._frontends.append(self._torch)

    def _start_jax(self, _: object) -> None:
        from tensorsan._frontends.jax.results import JaxResults

        self._start(JaxResults(self.writer))

    def _start_onnx(self, _: object) -> None:
        if not is_installed("onnx"):
            self.writer.leave_unchecked("what ONNX Runtime computed", needs_extra("recording it", "onnx"))
            return
        from tensorsan._frontends.onnx.results import OnnxResults

        self._start(OnnxResults(self.writer))

    def _start(self, frontend: Any) -> None:
        frontend.start()
        self._frontends.append(frontend)

    def _not_recorded(self, library: str) -> None:
        if library not in RECORDED:
            self.writer.leave_unchecked(f"what {library} computed", "only PyTorch, JAX and ONNX Runtime are recorded")
