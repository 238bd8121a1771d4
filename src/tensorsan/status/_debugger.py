"""TENSORSAN_BREAK: the debugger, opened where a check has failed."""

import os
import sys
from types import FrameType

from tensorsan._streams import print_to_stderr

_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def users_frame() -> FrameType:
    """The innermost frame outside tensorsan."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_CODE):
        frame = frame.f_back
    return frame


def break_if_asked(failure: object) -> None:
    if os.environ.get("TENSORSAN_BREAK", "").strip().lower() in ("", "0", "false", "no", "off"):
        return
    print_to_stderr(str(failure))
    if sys.breakpointhook is not sys.__breakpointhook__ or os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook()
        return
    import pdb

    # `breakpoint()` would stop here, and not in the frame that has the user's variables.
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    debugger.interaction(users_frame(), None)
