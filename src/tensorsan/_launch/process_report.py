"""What the launcher tells each process, and the part of the report that each hands back."""

import json
import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from tensorsan._launch.mailbox import Mailbox
from tensorsan._render import plain_text
from tensorsan._report import Finding, Report
from tensorsan._report.atomic import write_atomically
from tensorsan._report.codec import decode, encode
from tensorsan._report.provenance import stamped
from tensorsan._report.redaction import redacted
from tensorsan._streams import print_to_stderr
from tensorsan._trace.options import TraceOptions
from tensorsan.status import Explanation


@dataclass(frozen=True)
class GuardSettings:
    on_fault: str
    max_skips: int
    dump: str | None
    spikes: bool


@dataclass(frozen=True)
class Settings:
    trace: TraceOptions
    pdb: bool = False
    steps: int | None = None
    """The program is ended after this many optimizer steps."""
    guard: GuardSettings | None = None
    """If given, the program is guarded and not traced."""
    compares: bool = False
    """Whether it is a run of a comparison, whose recordings have seen what JAX computes."""


@dataclass(frozen=True)
class Part:
    """What one process has seen so far."""

    pid: int
    program: str
    report: Report
    traced: bool = False
    ran_model: bool = False
    """Whether it called a module or ran a backward pass, and did not only load data with PyTorch."""
    steps: int = 0
    finished: bool = False
    findings_if_failed: tuple[Finding, ...] = ()
    """What the process caught with a test of its own, just before it ended."""
    earlier_threads: tuple[str, ...] = ()
    """Threads that were running before the tracer was, which it cannot enter."""
    statuses: tuple[Explanation, ...] = ()
    """The last GPU error that an op raised, or the first that was sticky. The program may have caught it."""
    guarded: bool = False


def write_settings(mailbox: Mailbox, settings: Settings) -> None:
    write_atomically(Path(mailbox.settings), json.dumps(encode(settings)))


def read_settings(mailbox: Mailbox) -> Settings:
    return decode(Settings, json.loads(Path(mailbox.settings).read_bytes()), "settings")


def new_part() -> Part:
    return Part(os.getpid(), os.path.basename(sys.argv[0]) if sys.argv else "", Report())


class PartFile:
    """Where this process writes its part. A forked child makes its own."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._path = Path(mailbox.parts, f"{time.time_ns()}-{os.getpid()}.json")

    def write(self, part: Part) -> None:
        part = replace(part, report=stamped(part.report))
        try:
            # Only this process knows the secrets of its own environment and command line.
            write_atomically(self._path, json.dumps(encode(redacted(part))))
        except OSError as error:
            if part.report.findings:
                print_to_stderr(plain_text(part.report))
                print_to_stderr(f"tensorsan: the above could not be handed to the launcher: {error}")


def read_parts(mailbox: Mailbox) -> list[Part]:
    """Return the parts in the order in which their processes began to be traced."""
    return [decode(Part, json.loads(path.read_bytes()), "part") for path in sorted(Path(mailbox.parts).glob("*.json"))]
