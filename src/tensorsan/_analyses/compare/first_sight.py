"""What the outputs of two plain runs say, before any result is paired."""

from __future__ import annotations

import math

import numpy as np

from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.fills import judge_fills
from tensorsan._analyses.compare.outcome import Outcome
from tensorsan._analyses.compare.output_pairs import OutputPairs, Pair, Sketched, is_result, least_difference
from tensorsan._analyses.compare.printed import on_other_text
from tensorsan._analyses.compare.side import norm
from tensorsan._render.phrases import count
from tensorsan._report import Note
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
    # The gradient of a transposed weight may be wrong just because it is the same.
    is_whole = not (outputs.only_ours or outputs.only_theirs or any(pair.is_transposed for pair in outputs.pairs))
    if outputs.is_reordered:
        outcome.warnings.append(
            Note("the runs give out their values in different orders, and they were paired by value")
        )
    judge_fills(outputs.pairs, program, outcome)
    is_alike = is_whole and not (outcome.warnings or outcome.unchecked)
    outcome.identical = is_alike and all(pair.is_identical for pair in outputs.pairs)
    if outcome.identical:
        outcome.warnings += on_other_text(program.printed, reference.printed)
    least = least_difference(program, reference)
    outcome.is_settled = is_whole and all(pair.real_error <= least for pair in outputs.pairs)
    return outcome


def _other_shapes(outputs: OutputPairs) -> str | None:
    ours, theirs = outputs.only_ours, outputs.only_theirs
    values = [pair for pair in outputs.pairs if pair.ours.output.kind == "value"]
    if misfit := next((pair for pair in values if _axes(pair.ours) != _axes(pair.theirs)), None):
        ours, theirs = [misfit.ours], [misfit.theirs]
    elif any(map(is_result, ours)) and any(map(is_result, theirs)):
        ours, theirs = list(filter(is_result, ours)), list(filter(is_result, theirs))
    else:
        # One run may have fused all its weights.
        are_fused = _trained(ours) == _trained(theirs) > 0
        has_more_than_loss = any(pair.ours.output.kind != "loss" for pair in outputs.pairs)
        if are_fused or has_more_than_loss or (outputs.pairs and not (ours or theirs)):
            return None
    return f"the results have other shapes: the program gives {listed(ours)}, and the reference {listed(theirs)}"


def _trained(outputs: list[Sketched]) -> int:
    return sum(each.size for each in outputs if each.output.kind == "gradient")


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
        output, error = pair.ours.output, pair.size_of_error(widened=widened)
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
