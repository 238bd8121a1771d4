"""Says whether it matters that two runs mask an output with different numbers, such as -1e9 and -1e4."""

from __future__ import annotations

import math

from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.outcome import Outcome
from tensorsan._analyses.compare.output_pairs import Pair
from tensorsan._render.op_names import op_subject
from tensorsan._report import Note, Unchecked
from tensorsan._trace.output_values import has_fill
from tensorsan._trace.places import line_of
from tensorsan._trace.results import Kind, Result, ResultTape


def judge_fills(pairs: list[Pair], program: ResultTape, outcome: Outcome) -> None:
    noted = False
    for ours, theirs in ((pair.ours.output, pair.theirs.output) for pair in pairs):
        if ours.fill is None or theirs.fill is None or math.isclose(ours.fill, theirs.fill, rel_tol=0.01):
            continue
        fills = f"some elements are {ours.fill:.4g} here and {theirs.fill:.4g} in the reference"
        if reduced := _reduction_of_fill(program, ours.result):
            why = (
                f"{fills}. {op_subject(reduced.op)} {wording.where(reduced.place)} made them of a mask's fill, so "
                "they may be results and no mask; give both programs the same fill"
            )
            outcome.unchecked.append(Unchecked(wording.name_of(ours).replace("The", "the", 1), why))
            return
        if not noted:
            outcome.warnings.append(Note(f"{fills}, and were taken to be masked in both", *line_of(ours.place)))
            noted = True


def _reduction_of_fill(tape: ResultTape, start: int) -> Result | None:
    """The op that made one number of a row and kept the fill, as a maximum does where the row is masked whole."""
    seen, stack = {start}, [start] if start >= 0 else []
    while stack:
        result = tape.results[stack.pop()]
        for at in set(result.parents) - seen:
            parent = tape.results[at]
            sketch = tape.sketches[parent.sketch]
            if not (has_fill(sketch) or sketch["skipped"] > sketch["nan"]):
                continue
            has_lost_rows = len(result.shape) < len(parent.shape) or result.shape[-1:] == (1,)
            is_row_by_row = math.prod(result.shape) == math.prod(parent.shape[:-1]) < math.prod(parent.shape)
            if has_lost_rows and is_row_by_row and result.kind is not Kind.VIEW:
                return result
            seen.add(at)
            stack.append(at)
    return None
