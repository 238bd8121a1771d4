"""One report from the parts that the program's processes left."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from tensorsan._imports import is_installed, needs_extra
from tensorsan._launch.process_report import Part
from tensorsan._render.op_names import op_name
from tensorsan._report import Note, Origin, Report, Unchecked
from tensorsan._report.merging import merge_reports
from tensorsan._unwatched import describe
from tensorsan.status import Explanation

_EARLIER_THREAD = "it was running before PyTorch was imported; import torch before starting any thread"
_NOT_BOOTED = (
    "it loaded PyTorch without being traced: Python was started with -I, -E or -S, or with PYTHONPATH replaced "
    "(add to it instead)"
)


@dataclass(frozen=True)
class Evidence:
    """All that the launcher knows of a run."""

    parts: Sequence[Part] = ()
    status: int | None = None
    """The program's exit status as a shell gives it; None while it runs."""
    signal: str | None = None
    """The name of the signal that the program died of."""
    root: int = 0
    from_step: int = 0
    stopped: bool = False
    """Whether a finding asked the program to stop."""
    dismissed: Set[int] = frozenset()
    living: Set[int] = frozenset()
    unarmed: Sequence[str] = ()
    untraced: Mapping[int, str] = field(default_factory=dict)
    unwatched: Sequence[str] = ()
    """The libraries that computed and are not traced."""
    statuses: tuple[Explanation, ...] = ()
    """The GPU errors that the program died of."""

    @property
    def traced(self) -> bool:
        """Whether the program's work was traced. A TensorFlow program that only loads its data with PyTorch was not."""
        if self.unwatched and not any(part.ran_model for part in self.parts):
            return False
        return self.saw_ops

    @property
    def saw_ops(self) -> bool:
        return any(part.traced and part.steps >= self.from_step for part in self.parts)


def merge(evidence: Evidence) -> Report:
    failed = evidence.status and not evidence.stopped
    caught = [Report(findings=part.findings_if_failed) for part in evidence.parts if failed]
    report = merge_reports([*(part.report for part in evidence.parts), *caught])
    # Each process took the value as handled, since it could not know how the program would end.
    blamed = [finding.origin for each in caught for finding in each.findings]
    warnings = tuple(note for note in report.warnings if not any(_is_about(note, origin) for origin in blamed))
    report = replace(report, warnings=warnings)
    unchecked = list(_gaps(evidence, bool(report.findings)))
    if not unchecked and not report.findings and not evidence.saw_ops:
        # Whatever the tracers listed as unchecked is within this.
        unchecked.append(Unchecked("the whole program", _why_nothing_was_traced(evidence)))
    else:
        unchecked += [*report.unchecked, *_skipped_steps(evidence.from_step)]
    unchecked += [Unchecked(*describe(library)) for library in evidence.unwatched]
    return replace(
        report, program_status=evidence.status, unchecked=tuple(dict.fromkeys(unchecked)), statuses=evidence.statuses
    )


def _is_about(note: Note, origin: Origin) -> bool:
    return (note.file, note.line) == (origin.file, origin.line) and f" from {op_name(origin.op or '')} " in note.what


def _skipped_steps(steps: int) -> Iterator[Unchecked]:
    if steps:
        what = "the first optimizer step" if steps == 1 else f"the first {steps:,} optimizer steps"
        yield Unchecked(what, f"tracing began at --from-step {steps}")


def _gaps(evidence: Evidence, has_findings: bool) -> Iterator[Unchecked]:
    for why in evidence.unarmed:
        yield Unchecked("a process that imported PyTorch or JAX", why)
    for command in evidence.untraced.values():
        yield Unchecked(f"the process `{command}`", _NOT_BOOTED)
    for part in evidence.parts:
        for name in part.earlier_threads:
            yield Unchecked(f"the thread {name} of {part.program}", _EARLIER_THREAD)
    if evidence.status is None:
        yield Unchecked("the rest of the run", "this report was written before the program ended")
        return
    if evidence.stopped:
        if not has_findings:
            yield Unchecked("the rest of the run", "a process stopped at a finding, but could not save it")
        # Processes that were ended on account of the finding are no news.
        return
    if evidence.signal:
        yield Unchecked("the end of the run", f"the program was killed by {evidence.signal}")
    for part in evidence.parts:
        if part.finished or part.pid in evidence.dismissed or (evidence.signal and part.pid == evidence.root):
            continue
        why = "it outlived the program" if part.pid in evidence.living else "it was killed before it could finish"
        yield Unchecked(f"the end of process {part.pid} ({part.program})", why)


def _why_nothing_was_traced(evidence: Evidence) -> str:
    if not evidence.parts:
        advice = "" if is_installed("torch") or is_installed("jax") else f"; {needs_extra('tracing', 'torch')}"
        return f"it never imported PyTorch or JAX, so nothing was traced{advice}"
    if any(part.guarded for part in evidence.parts):
        whys = (each.why for part in evidence.parts for each in part.report.unchecked)
        return next(
            whys, "the guard saw no step of a torch.optim optimizer, so it checked nothing; try without --guard"
        )
    steps = max(part.steps for part in evidence.parts)
    if steps < evidence.from_step:
        return f"--from-step {evidence.from_step} was never reached: the optimizer steps numbered {steps}"
    if evidence.from_step:
        return f"it ran no op after --from-step {evidence.from_step} was reached, so nothing was traced"
    return "it imported PyTorch or JAX but ran no op, so nothing was traced"
