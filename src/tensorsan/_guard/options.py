"""What a user can ask of a guard, and what its callback is given."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tensorsan._report import Report


@dataclass(frozen=True)
class GuardEvent:
    """A fault, a spike, or a measurement of the run's health."""

    kind: Literal["fault", "spike", "health"]
    step: int
    figures: Mapping[str, float]
    """Numbers to plot, by name."""
    report: Report | None = None
    """None if there is no finding and no warning."""
    skipped: bool = False
    """Whether the step was dropped, and the run goes on."""


@dataclass(frozen=True)
class Options:
    on_fault: str = "raise"
    max_skips: int = 10
    dump: Path | None = None
    spikes: bool = True
    first_step: int | None = None
    """The number of the next step. None takes it from the optimizer's state."""
    callback: Callable[[GuardEvent], object] | None = None


def checked_options(
    on_fault: str,
    max_skips: int,
    dump: str | os.PathLike[str] | None,
    spikes: bool = True,
    first_step: int | None = None,
    callback: Callable[[GuardEvent], object] | None = None,
) -> Options:
    if on_fault not in ("raise", "skip"):
        raise ValueError(f'on_fault is "raise" or "skip", not {on_fault!r}')
    if type(max_skips) is not int or max_skips < 0:
        raise ValueError(f"max_skips is a number of steps, 0 or more, not {max_skips!r}")
    if type(spikes) is not bool:
        raise ValueError(f"spikes is True or False, not {spikes!r}")
    if first_step is not None and (type(first_step) is not int or first_step < 0):
        raise ValueError(f"first_step is an int, 0 or more, not {first_step!r}")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback is a function that takes a GuardEvent, not {type(callback).__name__}")
    folder = None if dump is None else Path(dump).expanduser().absolute()
    # Better now than at step 40,000.
    if folder and not (existing := next(each for each in (folder, *folder.parents) if each.exists())).is_dir():
        raise ValueError(f"dump is a folder, but {existing} is a file")
    return Options(on_fault, max_skips, folder, spikes, first_step, callback)
