"""A progress bar that counts a comparison's runs, on a terminal only."""

from __future__ import annotations

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


class RunCounter:
    def __init__(self, expected: int, *, shown: bool) -> None:
        console = Console(stderr=True)
        columns = (
            TextColumn("tensorsan: run {task.fields[run]}"),
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}"),
        )
        # The program's own output must not be redirected into the bar's console.
        self._bar = Progress(
            *columns,
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (shown and console.is_terminal),
        )
        self._task = self._bar.add_task("", total=expected, run=0)
        self._expected, self.runs = expected, 0

    def begin(self, doing: str) -> None:
        self.runs += 1
        # A search takes as many runs as it needs, and the program's own is always still to come.
        self._expected = max(self._expected, self.runs + 1)
        self._bar.update(self._task, description=doing, completed=self.runs - 1, total=self._expected, run=self.runs)
        self._bar.start()

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
