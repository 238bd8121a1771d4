"""What `tensorsan run` says and saves while its program runs, and when it has ended."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensorsan._cli.exit_status import CLEAN, FINDING, UNCHECKED
from tensorsan._cli.report_files import save_report
from tensorsan._launch.merge import Evidence, merge
from tensorsan._render import headline, printable
from tensorsan._render.phrases import count, toml_string
from tensorsan._render.terminal import print_report
from tensorsan._report import Note, Report, ReportError
from tensorsan._report.atomic import is_stream
from tensorsan._report.provenance import as_launched
from tensorsan._trace.patterns import Suppressions


@dataclass
class Reporter:
    json: Path | None
    html: Path | None
    suppressions: Suppressions
    strict: bool
    verbose: bool
    keep_going: bool
    pdb: bool
    announced: set[str] = field(default_factory=set)

    def on_news(self, evidence: Evidence) -> None:
        report = _with_rerun_commands(merge(evidence))
        self.save_for_now(report)
        # The end may be hours away, so each finding gets a line at once. The debugger prints its own.
        for line in map(headline, report.findings if self.keep_going and not self.pdb else ()):
            if line not in self.announced:
                self.announced.add(line)
                print(f"tensorsan: {printable(line)}; going on", file=sys.stderr)

    def save_for_now(self, report: Report) -> None:
        """Should the launcher be killed too, the files hold the findings so far, never an earlier run's all-clear."""
        json, html = (path if path and not is_stream(path) else None for path in (self.json, self.html))
        with contextlib.suppress(ReportError):
            save_report(as_launched(report), json=json, html=html)

    def on_end(self, evidence: Evidence) -> int:
        stopped = evidence.stopped and not self.keep_going
        last_word = "The program was stopped here (--keep-going lets it run on)." if stopped else None
        if any(part.guarded for part in evidence.parts):
            # No pattern is used, so none can be said to have matched nothing.
            self.suppressions, steps = Suppressions(), max(part.steps for part in evidence.parts)
            last_word = f"The guard checked {count(steps, 'step')}." if steps else None
        return self.conclude(_with_rerun_commands(merge(evidence)), last_word, traced=evidence.traced)

    def conclude(self, report: Report, last_word: str | None, *, traced: bool = True) -> int:
        if traced:
            report = replace(report, warnings=(*_unmatched(self.suppressions, report), *report.warnings))
        problem = None
        try:
            save_report(as_launched(report), json=self.json, html=self.html)
        except ReportError as error:
            problem = error
        if report.findings:
            print(file=sys.stderr)
        print_report(report, sys.stderr, verbose=self.verbose)
        if last_word:
            print(f"  {last_word}", file=sys.stderr)
        if problem:
            print(f"tensorsan: {printable(str(problem))}", file=sys.stderr)
        if report.findings:
            return FINDING
        if report.program_status:
            return report.program_status
        return UNCHECKED if problem or not traced or (self.strict and report.unchecked) else CLEAN


def _unmatched(suppressions: Suppressions, report: Report) -> Iterator[Note]:
    """A warning of the patterns that suppressed nothing, since their lines may have moved."""
    matched = {birth.entry for birth in report.ignored}
    sources: list[tuple[str, tuple[str, ...], str | None]] = [("--ignore", suppressions.given, None)]
    if project := suppressions.project:
        sources.append(("ignore", project.ignore, project.file))
    for name, entries, file in sources:
        if idle := [toml_string(entry) for entry in dict.fromkeys(entries) if entry not in matched]:
            yield Note(f"{name} {', '.join(idle)} matched no NaN or Inf in this run", file)


def _with_rerun_commands(report: Report) -> Report:
    findings = (replace(each, rerun=each.rerun and _own_command_with(each.rerun)) for each in report.findings)
    return replace(report, findings=tuple(findings))


def _own_command_with(flag: str) -> str:
    """The command that the user typed, with one more flag."""
    launcher, arguments = sys.argv[:1], sys.argv[1:]
    if os.path.basename(launcher[0]) == "__main__.py":
        launcher = sys.orig_argv[: -len(arguments)]
    elif shutil.which("tensorsan") == launcher[0]:
        launcher = ["tensorsan"]
    after_run = arguments.index("run") + 1
    return shlex.join([*launcher, *arguments[:after_run], flag, *arguments[after_run:]])
