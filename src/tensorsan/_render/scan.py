"""The terminal's rows for a scan: the verdict, the bad tensors, and the checkpoint to resume from."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, groupby

from tensorsan._render import phrases
from tensorsan._render.caveats import caveat_rows
from tensorsan._render.row import Row, Tone, hint, section
from tensorsan._report import Finding, Report, StoredTensor
from tensorsan._report.scan import Checkpoint, Scan, last_healthy

_MOST_FINDINGS = 20
_MOST_FINDINGS_OF_A_RUN = 5
_MOST_CHECKPOINTS = 12
_WIDEST_NAME = 72
_VERDICTS: dict[str, tuple[str, Tone]] = {
    "clean": ("healthy", "good"),
    "findings": ("NaN or Inf", "bad"),
    "incomplete": ("incomplete", "doubt"),
    "diverging": ("diverging", "doubt"),
}
# By a finding's cause: how the headline counts it, and the word for its checkpoint.
_FAULTS = {
    "bad_weight": ("NaN or Inf in {of_all}", "NaN or Inf"),
    "zero_weight": ("only zeros in {of_all}", "all zero"),
    "bad_setting": ("NaN or Inf in {settings}", "bad setting"),
    "divergence": ("the weights are diverging", "diverging"),
}


def scan_rows(report: Report, verbose: bool) -> Iterator[Row]:
    scan = report.scan or Scan()
    yield _verdict(report, scan)
    yield Row()
    yield from _finding_rows(report.findings, _MOST_FINDINGS_OF_A_RUN if scan.checkpoints else _MOST_FINDINGS, verbose)
    yield from caveat_rows(report, verbose)
    for run, resume in runs(scan):
        yield from _run_rows(run, resume, verbose)
        yield from (Row(caution, "", "doubt", prose=True) for caution in resume_cautions(scan, run, resume))
    if report.findings and not scan.checkpoints:
        yield Row(report.findings[0].fix, "fix", "good", prose=True)
    if verbose:
        yield from (Row(f"{path}: not a checkpoint", "skipped", "aside", prose=True) for path in scan.passed_over)
        yield from _tensor_rows(report.tensors)


def _verdict(report: Report, scan: Scan) -> Row:
    tensors = phrases.count(len(report.tensors), "tensor")
    allowed = f"{len(report.ignored):,} allowed" if report.ignored else None
    filtered = f"{scan.filtered:,} left out by name" if scan.filtered else None
    extent = f"({phrases.join(phrases.size(scan.bytes), phrases.count(scan.files, 'file'), allowed, filtered)})"
    if report.findings:
        rest = ", and not everything could be checked" if report.unchecked else ""
        return Row(f"Unhealthy: {_faults(report.findings, tensors)} {extent}{rest}.", tone="bad")
    if report.unchecked and not report.tensors:
        return Row("Incomplete: nothing could be checked.", tone="doubt")
    if report.unchecked:
        return Row(f"Incomplete: not everything could be checked. No finding in {tensors} {extent}.", tone="doubt")
    if doubt := doubt_of(report):
        return Row(f"{doubt[1]}, but there is no finding in {tensors} {extent}.", tone="doubt")
    return Row(f"Healthy: no finding in {tensors} {extent}.", tone="good")


def _faults(findings: Sequence[Finding], tensors: str) -> str:
    counts = Counter(finding.cause if finding.cause in _FAULTS else "bad_weight" for finding in findings)
    return ", and ".join(
        text.format(of_all=f"{counts[cause]:,} of {tensors}", settings=phrases.count(counts[cause], "setting"))
        for cause, (text, _) in _FAULTS.items()
        if counts[cause]
    )


def doubt_of(report: Report) -> tuple[str, str] | None:
    """Why a scan with no finding and nothing unchecked is still not called healthy: in a word, and in a sentence."""
    scan = report.scan or Scan()
    verdicts = {checkpoint.verdict for checkpoint in scan.checkpoints}
    if "diverging" in verdicts:
        return "diverging", "The weights are diverging"
    if "incomplete" in verdicts:
        return "incomplete", "Not every checkpoint is known to be whole"
    if scan.zero_weights:
        matrices = "1 weight matrix is" if scan.zero_weights == 1 else f"{scan.zero_weights:,} weight matrices are"
        return "zero weights", f"{matrices} all zero"
    return None


def verdict_of(checkpoint: Checkpoint) -> tuple[str, Tone]:
    word, tone = _VERDICTS.get(checkpoint.verdict, (checkpoint.verdict, "plain"))
    return _FAULTS[checkpoint.cause][1] if checkpoint.cause in _FAULTS else word, tone


def _finding_rows(findings: Sequence[Finding], most: int, verbose: bool) -> Iterator[Row]:
    shown = findings if verbose else findings[:most]
    width = _width([finding.origin.tensor or "" for finding in shown])
    for file, group in groupby(shown, key=lambda finding: finding.origin.file):
        yield Row(phrases.place(file, None), "in", "place")
        for finding in group:
            text = f"{finding.origin.tensor or '':<{width}}  {finding.explanation.removesuffix('.')}"
            if (values := finding.values) and finding.cause != "bad_setting":
                first = f", first at {list(values.first_bad)}" if values.first_bad else ""
                text += f"{first} ({values.dtype} {list(values.shape)})"
            yield Row(text, "", "bad")
    if len(shown) < len(findings):
        yield Row(f"and {len(findings) - len(shown):,} more{hint('--all lists them')}", "", "aside")


def runs(scan: Scan | None) -> list[tuple[list[Checkpoint], str | None]]:
    """The checkpoints of each folder, and the one to resume from."""
    folders = groupby(scan.checkpoints if scan else (), key=lambda checkpoint: os.path.dirname(checkpoint.path))
    return [(run, last_healthy(run)) for run in (list(group) for _, group in folders)]


def _run_rows(run: list[Checkpoint], resume: str | None, verbose: bool) -> Iterator[Row]:
    shown = run if verbose else run[-_MOST_CHECKPOINTS:]
    rows = (
        [Row(f"{len(run) - len(shown):,} earlier{hint('--all lists them')}", tone="aside")]
        if len(shown) < len(run)
        else []
    )
    width = _width([f"{checkpoint.step or 0:,}" for checkpoint in shown])
    verdicts = list(map(verdict_of, shown))
    word_width = max(10, _width([word for word, _ in verdicts]))
    for checkpoint, (word, tone) in zip(shown, verdicts, strict=True):
        rows.append(Row(f"{checkpoint.step or 0:>{width},}  {word:<{word_width}}  {checkpoint.path}", tone=tone))
    yield from section("steps", rows)
    yield Row(f"from {resume}", "resume", "good") if resume else Row("none of them is healthy", "resume", "bad")


def resume_cautions(scan: Scan, run: list[Checkpoint], resume: str | None) -> Iterator[str]:
    later = list(dropwhile(lambda checkpoint: checkpoint.path != resume, run))
    if any(checkpoint.verdict == "diverging" for checkpoint in later):
        yield "Harm starts before the weights show it: if the loss is not back at its old level, take an earlier one."
    if resume and scan.zero_weights:
        yield "Some weight matrices are all zero: make sure that those layers start so, and were not lost in a save."
    if resume and scan.filtered:
        yield "The tensors that were left out by name were not read, and may be bad."


def _tensor_rows(tensors: Sequence[StoredTensor]) -> Iterator[Row]:
    for file, group in groupby(tensors, key=lambda tensor: tensor.file):
        rows = list(group)
        kinds = [f"{row.dtype} {list(row.shape)}" for row in rows]
        name_width, kind_width = _width([row.name for row in rows]), _width(kinds)
        yield Row(phrases.place(file, None), "tensors", "place")
        for row, kind in zip(rows, kinds, strict=True):
            counts = {
                "NaN": row.nan,
                "Inf": row.posinf,
                "-Inf": row.neginf,
                "zero": row.zero,
                "subnormal": row.subnormal,
            }
            facts = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
            text = f"{row.name:<{name_width}}  {kind:<{kind_width}}  largest {row.max_abs:.4g}{facts}"
            yield Row(text, "", "plain" if row.finite else "bad")


def _width(texts: Sequence[str]) -> int:
    return min(max(map(len, texts), default=0), _WIDEST_NAME)
