"""What the outputs of two plain runs say, before any result is paired."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator

import numpy as np

from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.outcome import Outcome
from tensorsan._analyses.compare.output_pairs import OutputPairs, Pair, Sketched, is_result
from tensorsan._analyses.compare.side import norm
from tensorsan._render.phrases import count
from tensorsan._report import Note
from tensorsan._trace import thresholds
from tensorsan._trace.places import line_of
from tensorsan._trace.results import Kind, ResultTape


def at_first_sight(program: ResultTape, reference: ResultTape) -> Outcome:
    outcome = Outcome()
    for name, tape in (("program", program), ("reference", reference)):
        if why := why_nothing_to_compare(tape):
            return outcome.refuse(f"the {name} {why}")
    outputs = OutputPairs(program, reference)
    if why := _other_shapes(outputs):
        return outcome.refuse(why)
    outcome.errors = errors_of(outputs.pairs)
    is_whole = not (outputs.only_ours or outputs.only_theirs)
    outcome.warnings += _remarks(outputs)
    outcome.identical = is_whole and not outcome.warnings and all(pair.is_identical for pair in outputs.pairs)
    outcome.is_settled = is_whole and all(pair.real_error <= thresholds.LEAST_DISAGREEMENT for pair in outputs.pairs)
    if outcome.identical:
        outcome.warnings += _on_printed_text(program.printed, reference.printed)
    return outcome


def _remarks(outputs: OutputPairs) -> Iterator[Note]:
    if outputs.is_reordered:
        yield Note("the runs give out their values in different orders, and they were paired by value")
    for ours, theirs in ((pair.ours.output, pair.theirs.output) for pair in outputs.pairs):
        if ours.fill is not None and theirs.fill is not None and not math.isclose(ours.fill, theirs.fill, rel_tol=0.01):
            fills = f"{ours.fill:.4g} here and {theirs.fill:.4g} in the reference"
            yield Note(f"some elements are {fills}, and were taken to be masked in both", *line_of(ours.place))
            return


def _on_printed_text(ours: str, theirs: str) -> Iterator[Note]:
    """It may be a time, or arithmetic in Python, which is not recorded."""
    for one, other in zip(ours.splitlines(), theirs.splitlines(), strict=False):
        if one != other:
            one, other = (textwrap.shorten(each, 80) for each in (one, other))
            texts = f"the program prints `{one}` where the reference prints `{other}`"
            yield Note(f"what Python computes is not compared, and {texts}")
            return


def _other_shapes(outputs: OutputPairs) -> str | None:
    ours, theirs = outputs.only_ours, outputs.only_theirs
    values = [pair for pair in outputs.pairs if pair.ours.output.kind == "value"]
    if misfit := next((pair for pair in values if _axes(pair.ours) != _axes(pair.theirs)), None):
        ours, theirs = [misfit.ours], [misfit.theirs]
    elif any(map(is_result, ours)) and any(map(is_result, theirs)):
        ours, theirs = list(filter(is_result, ours)), list(filter(is_result, theirs))
    elif any(pair.ours.output.kind != "loss" for pair in outputs.pairs) or (outputs.pairs and not (ours or theirs)):
        return None
    return f"the results have other shapes: the program gives {listed(ours)}, and the reference {listed(theirs)}"


def _axes(each: Sketched) -> list[int]:
    return [length for length in each.output.shape if length > 1]


def why_nothing_to_compare(tape: ResultTape) -> str | None:
    if not any(result.kind not in (Kind.INPUT, Kind.VIEW) for result in tape.results):
        return "computed nothing with PyTorch, JAX or ONNX Runtime"
    if not any(output.kind != "scores" for output in tape.outputs):
        return "gave out no value to compare: it printed, read, saved or returned no tensor, and took no gradient"
    return None


def errors_of(pairs: list[Pair], *, widened: bool = False) -> list[tuple[str, float]]:
    """The gradients and the updates of a step count together, so that one that is only noise does not stand for all."""
    found, totals = list[tuple[str, float]](), dict[tuple[str, int], np.ndarray]()
    for pair in pairs:
        output, error = pair.ours.output, pair.wide_error if widened else pair.real_error
        if output.kind in ("gradient", "update"):
            size = float(norm((pair.theirs.wide if widened else pair.theirs.real)["sums"]))
            key = output.kind, output.when.step
            totals[key] = totals.get(key, 0) + np.array([(min(error, 1e6) * size) ** 2, size**2])
        else:
            found.append((output.kind, error))
    return [*found, *((kind, math.sqrt(off / (size or 1))) for (kind, _), (off, size) in totals.items())]


def listed(left: list[Sketched]) -> str:
    if not left:
        return "nothing else"
    output = left[0].output
    more = f" and {count(len(left) - 1, 'more output')}" if len(left) > 1 else ""
    return f"{wording.name_of(output).removeprefix('The ')} of shape {list(output.shape)}{more}"
