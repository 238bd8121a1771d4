"""A debug listener that takes a census of each debug tensor."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any

from tensorsan import formats
from tensorsan._census import Census, census
from tensorsan._checks.mode import FAIL
from tensorsan._checks.verdict import Call, Outcome, judge
from tensorsan._report import NumericsError, Report, Unchecked
from tensorsan._views import View
from tensorsan.tensorrt._flavours import implementation, interface
from tensorsan.tensorrt._logging import LOG

_ENGINE = Call(FAIL, "the engine", None, None)
_FIX = "Run `tensorsan run` on the ONNX file with the same input, to find the node where the value was born."
_SILENCE = Unchecked(
    "the engine",
    "no debug tensor reached the listener: mark some before the build, and call set_all_tensors_debug_state(True)",
)


class DebugListener:
    def __init__(self, ignore: tuple[str, ...]) -> None:
        self._ignore = ignore
        self._lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        """Forget all that was seen."""
        with self._lock:
            self.censuses: dict[str, Census] = {}
            """The latest of each tensor, in the order in which they first came."""
            self._first: NumericsError | None = None
            self._unchecked: dict[str, Unchecked] = {}

    @property
    def report(self) -> Report:
        with self._lock:
            findings = self._first.report.findings if self._first else ()
            unchecked = tuple(self._unchecked.values()) if self.censuses or self._unchecked else (_SILENCE,)
        return Report(findings=tuple(replace(finding, fix=_FIX) for finding in findings), unchecked=unchecked)

    def check(self) -> None:
        """Raise NumericsError for the first bad tensor so far, and warn of what could not be checked."""
        report = self.report
        for gap in report.unchecked:
            LOG.warning("%s was not checked: %s", gap.what, gap.why)
        if report.findings:
            raise NumericsError(str(self._first), report)

    def process_debug_tensor(self, addr: int, location: Any, type: Any, shape: Any, name: str, stream: int) -> bool:
        # TensorRT swallows an exception, after which the tensor would pass for clean.
        try:
            on_host = location.name == "HOST"
            device, on_stream = ("cpu", None) if on_host else ("cuda", stream)
            format = formats.get(int(type), "tensorrt")
            self._count(name, View(addr, format, tuple(shape), device=device, stream=on_stream))
        except Exception as error:
            with self._lock:
                self._unchecked.setdefault(name, Unchecked(f"the tensor {name}", str(error)))
            return False
        return True

    def _count(self, name: str, view: View) -> None:
        # It waits for the stream, since the address is valid only during the callback.
        found = census(view)
        LOG.debug("%s: %s", name, found)
        with self._lock:
            self.censuses[name] = found
            if found.finite or self._first or any(fnmatchcase(name, each) or name == each for each in self._ignore):
                return
            try:
                judge([Outcome(_ENGINE, name, view._array, found, view)])
            except NumericsError as error:
                self._first = error.with_traceback(None)
                LOG.error("%s", error)


def debug_listener(trt: ModuleType | None = None, *, ignore: Iterable[str] = ()) -> Any:
    """Return an IDebugListener, with `.censuses`, `.report`, `.check()` and `.clear()`.

    `ignore` has patterns for the names of tensors whose non-finite values are deliberate, such as masks.
    """
    patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    return implementation(DebugListener, interface(trt, "IDebugListener"))(patterns)
