"""What happens at a failure: its error is made, and then raised or logged."""

import logging
from collections.abc import Sequence

from tensorsan._invocation import source_name
from tensorsan._log import log
from tensorsan.status._debugger import break_if_asked, users_frame
from tensorsan.status._errors import OUT_OF_MEMORY, StatusError
from tensorsan.status._libraries import LIBRARIES, RESTART, heading
from tensorsan.status._model import Status


def is_boolean(value: object) -> bool:
    """Python's or NumPy's, which is no subclass of it."""
    return type(value).__name__ in ("bool", "bool_")


def fail(
    status: Status, message: str | None, on_fault: str, logged: Sequence[str] = (), cause: Status | None = None
) -> None:
    """`cause` is the status behind this one, if `logged` tells of any."""
    frame, root = users_frame(), cause or status
    file, function, line = frame.f_code.co_filename, frame.f_code.co_qualname, frame.f_lineno
    rows = [
        ("at", f"{source_name(file)}:{line} in {function}"),
        *(("logged", text) for text in logged),
        ("cause", heading(cause) if cause else ""),
        ("means", root.meaning),
        ("likely", root.causes),
        ("next", root.advice),
        ("sticky", RESTART if root.sticky else ""),
    ]
    first = f"{message}: {heading(status)}" if message else heading(status)
    kind: type[StatusError] = LIBRARIES[status.library].error
    error = (OUT_OF_MEMORY[kind] if root.out_of_memory else kind)(
        "\n".join([first, *(f"  {label:<8}{text}" for label, text in rows if text)])
    )
    error.status, error.message, error.file, error.function, error.line = status, message, file, function, line
    break_if_asked(error)
    if on_fault == "raise":
        raise error
    if log.isEnabledFor(logging.ERROR):
        log.handle(log.makeRecord(log.name, logging.ERROR, file, line, str(error), (), None, frame.f_code.co_name))
