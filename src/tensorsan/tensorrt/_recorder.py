"""An error recorder. With one attached, TensorRT sends its errors there and no longer to its logger."""

import threading
from types import ModuleType
from typing import Any

from tensorsan.status import Status
from tensorsan.status._required import remember
from tensorsan.status._table import status_of
from tensorsan.tensorrt._flavours import implementation, interface
from tensorsan.tensorrt._logging import FROM_TENSORRT, LOG

_CAPACITY = 1024


class ErrorRecorder:
    def __init__(self, success: Any) -> None:
        self._lock = threading.Lock()
        self._none = success, ""
        self._errors: list[tuple[Any, str]] = []
        self._overflowed = False

    @property
    def errors(self) -> list[tuple[Status, str]]:
        """Each error's status and description, oldest first."""
        with self._lock:
            return [(status_of("tensorrt", int(code)), text) for code, text in self._errors]

    def report_error(self, val: Any, desc: str) -> bool:
        with self._lock:
            if len(self._errors) < _CAPACITY:
                self._errors.append((val, desc))
            else:
                self._overflowed = True
        message = desc if "Error Code " in desc else f"TensorRT error {int(val)}: {desc}"
        remember(message)
        LOG.error(message, extra=FROM_TENSORRT)
        # Whether the failing call should end.
        return True

    def num_errors(self) -> int:
        return len(self._errors)

    # The name under which C++ calls it.
    get_num_errors = num_errors

    def get_error_code(self, index: int) -> Any:
        return self._at(index)[0]

    def get_error_desc(self, index: int) -> str:
        return self._at(index)[1]

    def has_overflowed(self) -> bool:
        return self._overflowed

    def clear(self) -> None:
        with self._lock:
            self._errors.clear()
            self._overflowed = False

    def _at(self, index: int) -> tuple[Any, str]:
        """Another thread may have cleared the errors since the caller counted them."""
        with self._lock:
            return self._errors[index] if 0 <= index < len(self._errors) else self._none


def error_recorder(trt: ModuleType | None = None) -> Any:
    """Return an IErrorRecorder that keeps errors in `.errors`, logs them, and hands them to `ts.status.require`."""
    return implementation(ErrorRecorder, interface(trt, "IErrorRecorder"))(interface(trt, "ErrorCodeTRT").SUCCESS)
