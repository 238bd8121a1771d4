"""Where in the program NumPy or pandas was called."""

from __future__ import annotations

from types import CodeType, FrameType

from tensorsan._report import Frame
from tensorsan._trace.frames import OWN_CODE, frame_at
from tensorsan._trace.places import Place

WRAPPERS_FILE = "<tensorsan>"
"""How the file name of a wrapper of pandas' functions ends."""

_LIBRARIES = "numpy", "pandas"


class ArraySite(Place):
    def __init__(self, frame: FrameType | None, *, deliberate: bool) -> None:
        self.deliberate = deliberate
        self._code: list[tuple[CodeType, int]] = []
        while frame is not None:
            self._code.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back

    def read_frames(self) -> tuple[Frame, ...]:
        frames = (frame_at(code, offset, OWN_CODE) for code, offset in reversed(self._code))
        return tuple(each for each in frames if not (each.file.startswith(OWN_CODE) or is_wrapper(each.file)))


def is_wrapper(file: str) -> bool:
    return file.endswith(WRAPPERS_FILE)


def package_of(frame: FrameType) -> str:
    if is_wrapper(frame.f_code.co_filename):
        return "pandas"
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def caller_of(frame: FrameType) -> tuple[FrameType, FrameType | None]:
    """The innermost frame outside NumPy and pandas, and the frame of theirs that it has called, if any."""
    called = None
    while package_of(frame) in _LIBRARIES and frame.f_back is not None:
        frame, called = frame.f_back, frame
    return frame, called
