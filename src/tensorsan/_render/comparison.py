"""The terminal's rows for `compare`: its verdict, and how far apart the two runs ended."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsan._render import differences, phrases
from tensorsan._render.row import Row, section
from tensorsan._report import Report
from tensorsan._report.comparison import Compared, Comparison

_NOUNS = {"value": ("output", "outputs"), "loss": ("loss", "losses"), "update": ("weight update", "weight updates")}
_REFERENCES = {
    "float32": "the same program in float32",
    "float64": "the same program in float64",
    "eager": "the same program, not compiled",
    "cpu": "the same program on the CPU",
    "itself": "another run of the same program",
}


def no_difference(report: Report, comparison: Comparison) -> Row:
    """Only a whole run in which nothing was suppressed may be called rounding."""
    if not comparison.compared:
        return Row("tensorsan: the runs could not be compared.", tone="doubt")
    if report.unchecked:
        return Row("tensorsan: no finding, but not everything was compared.", tone="doubt")
    if report.program_status:
        return Row(f"tensorsan: no finding before the program ended with status {report.program_status}.", tone="doubt")
    if comparison.identical:
        return Row("tensorsan: the results are the same to the bit.", tone="good")
    if any(place.entry is not None for place in report.ignored):
        return Row("tensorsan: no finding, apart from what was suppressed.", tone="good")
    worst = max(outputs.error for outputs in comparison.compared)
    # An error is estimated, so 0 does not show that every bit is the same.
    size = f"differ by at most {phrases.error(worst)}" if worst else "differ by too little to measure"
    held = " with the same choices" if comparison.flip else ""
    return Row(f"tensorsan: only rounding. The results {size}{held}.", tone="good")


def comparison_rows(comparison: Comparison) -> Iterator[Row]:
    yield Row(f"{reference(comparison)} ({phrases.count(comparison.runs, 'run')} in all)", "against")
    yield from section("error", _error_rows(comparison))
    yield from section("near tie", flip_rows(comparison))
    if text := cost(comparison):
        yield Row(text, "cost", "aside", prose=True)


def reference(comparison: Comparison) -> str:
    return _REFERENCES.get(comparison.against, comparison.against)


def outputs_of(compared: Compared) -> str:
    """Such as "the loss" or "the worst of 12 outputs"."""
    one, many = _NOUNS.get(compared.kind, (compared.kind, f"{compared.kind}s"))
    if compared.kind in ("gradient", "update"):
        return f"the {many}, of all weights together"
    return f"the {one}" if compared.count == 1 else f"the worst of {compared.count:,} {many}"


def widened(comparison: Comparison) -> str:
    return f"with both sides in {comparison.shadow}" if comparison.shadow else "with both sides widened"


def flip_rows(comparison: Comparison) -> Iterator[Row]:
    if not comparison.flip:
        return
    yield from differences.line_rows(differences.lines([comparison.flip])[0])
    yield Row("Rounding first flipped this choice. The errors above are with the same choices.", prose=True)
    if comparison.error_after_flip is not None:
        yield Row(
            f"With each run's own choices, the error is {phrases.error(comparison.error_after_flip)}.", prose=True
        )


def cost(comparison: Comparison) -> str:
    parts = [f"held {phrases.size(comparison.shadow_bytes)}"] if comparison.shadow_bytes else []
    if comparison.shadow_seconds is not None:
        parts.append(f"ran for {_seconds(comparison.shadow_seconds)}")
        if comparison.plain_seconds is not None:
            parts[-1] += f", beside {_seconds(comparison.plain_seconds)} for the traced run without it"
    name = {None: "shadow", "cpu": "shadow on the CPU"}.get(comparison.shadow, f"{comparison.shadow} shadow")
    return f"the {name} {' and '.join(parts)}" if parts else ""


def _error_rows(comparison: Comparison) -> Iterator[Row]:
    figures = [(phrases.error(each.error), f"in {outputs_of(each)}") for each in comparison.compared]
    if comparison.widened_error is not None:
        figures.append((phrases.error(comparison.widened_error), f"at worst {widened(comparison)}"))
    width = max((len(figure) for figure, _ in figures), default=0)
    return (Row(f"{figure:<{width}}  {what}") for figure, what in figures)


def _seconds(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:,.0f} s"
