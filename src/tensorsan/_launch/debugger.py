"""`--pdb`: the debugger, opened at a symptom in the program's own process."""

import fcntl
import os
import pdb
import sys
import threading
import traceback
from types import FrameType

from tensorsan._launch.mailbox import Mailbox
from tensorsan._render import plain_text
from tensorsan._report import Finding, Report, Symptom
from tensorsan._saves import current_frames
from tensorsan._streams import print_to_stderr
from tensorsan._trace.frames import OWN_CODE

_thread = threading.local()


def debug(finding: Finding, mailbox: Mailbox) -> bool:
    """Print the finding and open the debugger. Return False if the user quit."""
    # Printing a bad tensor at the prompt is a symptom too.
    if getattr(_thread, "debugging", False):
        return True
    _thread.debugging = True
    try:
        with open(mailbox.debugger_lock, "w") as lock:
            # All threads and ranks share one keyboard.
            fcntl.flock(lock, fcntl.LOCK_EX)
            return not mailbox.stop_requested() and _interact(finding)
    finally:
        _thread.debugging = False


def _interact(finding: Finding) -> bool:
    print_to_stderr(plain_text(Report(findings=(finding,))) + "\n")
    # multiprocessing points a worker's sys.stdin at /dev/null, but leaves the descriptor open.
    with open(0, closefd=False) as keyboard:
        # Only with its default streams does pdb have line editing, and they are safe only on a terminal.
        on_terminal = sys.stdin.isatty() and sys.stdout.isatty()
        debugger = pdb.Pdb(nosigint=True) if on_terminal else pdb.Pdb(stdin=keyboard, stdout=sys.stderr, nosigint=True)
        debugger.reset()
        debugger.interaction(_frame_of(finding.symptom), None)
    return not debugger.quitting


def _frame_of(symptom: Symptom) -> FrameType:
    own_stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    # On a GPU the backward pass has a thread of its own, and the user's frame waits in another.
    other_stacks = [frame for top in current_frames().values() for frame, _ in traceback.walk_stack(top)]
    for frame in (*own_stack, *other_stacks):
        if symptom.file and os.path.abspath(frame.f_code.co_filename) == os.path.abspath(symptom.file):
            return frame
    return next((frame for frame in own_stack if not frame.f_code.co_filename.startswith(OWN_CODE)), own_stack[-1])
