"""A status, and a status as it was met: frozen dataclasses that mirror the JSON."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Status:
    """One code of one library."""

    library: str
    name: str
    code: int
    message: str = ""
    """The library's own words for it, if it has any."""
    meaning: str = ""
    causes: str = ""
    advice: str = ""
    """The next step."""
    sticky: bool = False
    """Whether every later call fails too, so that the process must restart."""
    failure: bool = True
    out_of_memory: bool = False


@dataclass(frozen=True)
class Explanation(Status):
    """A status, with what a log or a run tells about it."""

    echo: bool = False
    """Whether it probably only follows from a status listed before it."""
    count: int = 0
    """The lines that report it."""
    ranks: tuple[int, ...] = ()
    log: str | None = None
    log_line: int | None = None
    """The first of those lines, in the file `log`."""
    quotes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    op: str | None = None
    module: str | None = None
    phase: str | None = None
    file: str | None = None
    line: int | None = None
    source: str = ""
    """From `op` on: what caused it, in a traced program."""
