"""Runs a step that failed again, on the tape, and says what can be told if it does not fail in the same way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from tensorsan._analyses.blame.advice import Advice
from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.arrays import Likeness, likeness, value_of
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.frontend import RESULT
from tensorsan._frontends.jax.leaves import Leaf, floats_in, is_deleted, leaves_in, named_arguments
from tensorsan._guard.jax.attributes import Assignment
from tensorsan._report import Finding, Origin, Report, Symptom, Unchecked
from tensorsan._trace.places import line_of
from tensorsan._trace.values import Value, kind_names
from tensorsan._tracers.jax import JaxTracer

BadLeaves = dict[str, Value]
"""The leaves that a step left non-finite, by their paths."""
BadPattern = frozenset[tuple[str, int, int, bool]]
"""For each of those: its path, its numbers of NaN and of +Inf, and whether it holds -Inf."""

_MOST_NAMED = 5
_ONLY_COMPILED = Advice(
    "Only the compiled step fails: it fails again, but not when it runs one op at a time. XLA fuses and reorders ops, "
    "which changes their rounding, so a value at the edge of a domain or a format may cross it.",
    "Put ts.check around the values that lead to it, to narrow it down in the compiled step.",
)
_NOT_TWICE = Advice(
    "The step does not fail in that way a second time. It may take data or random state from outside its arguments, "
    "such as an iterator; else suspect a race, or the hardware.",
    "Pass the batch and the random key as arguments. If they are already, run it on another device.",
)


class StepCall(NamedTuple):
    """One call of a step, with its arguments as they were before it."""

    step: Callable[..., Any]
    leaves: Sequence[Any]
    structure: Any
    number: int
    pure: bool
    in_place: bool
    assignments: Sequence[Assignment]

    def arguments(self, copied: bool = False) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """In containers of their own, which the step may change. It may also donate arrays that are `copied`."""
        for assignment in self.assignments:
            assignment.undo()
        leaves = [leaf.copy() if copied and isinstance(leaf, jax.Array) else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)  # type: ignore[no-any-return]

    def named_leaves(self) -> list[Leaf]:
        named = named_arguments(self.step, *self.arguments())
        return [found for name, argument in named.items() for found in leaves_in(argument, name)]

    def bad_leaves(self, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BadLeaves:
        made = {RESULT: result, **(named_arguments(self.step, args, kwargs) if self.in_place else {})}
        leaves = (found for name, tree in made.items() for found in floats_in(tree, name))
        return {path: value for path, leaf in leaves if not (value := value_of(leaf)).finite}


def pattern_of(bad: BadLeaves) -> BadPattern:
    """Deliberate values that come back in the same numbers need no second replay. A mask's may vary."""
    return frozenset((path, each.counts.nan, each.counts.posinf, each.counts.neginf > 0) for path, each in bad.items())


def explain(call: StepCall, bad: BadLeaves) -> Report:
    """A report without a finding means that the replay gave the same values, and that all are deliberate."""
    if any(map(is_deleted, call.leaves)):
        return _without_origin(call, bad, _no_replay("it deleted an argument that it had not deleted before"))
    if any(isinstance(leaf, jax.Ref) for leaf in call.leaves):
        return _without_origin(call, bad, _no_replay("it may have written to the mutable arrays among its arguments"))
    try:
        report, replayed = _on_the_tape(call)
        if _likeness(replayed) != _likeness(bad):
            args, kwargs = call.arguments(copied=True)
            if _likeness(call.bad_leaves(call.step(*args, **kwargs), args, kwargs)) != _likeness(bad):
                return _without_origin(call, bad, _NOT_TWICE)
            if not (replayed and report.findings):
                return _without_origin(call, bad, _ONLY_COMPILED)
    except Exception as error:
        return _without_origin(call, bad, _no_replay(f"the second time it raised {type(error).__name__}: {error}"))
    origins = (finding.origin for finding in report.findings)
    if not call.pure and any(origin.phase == "input" and origin.tensor is None for origin in origins):
        return _without_origin(call, bad, _no_replay("it reads a bad array that is no argument, and may have made it"))
    if report.unchecked and not report.findings:
        return _without_origin(call, bad, _no_replay("; ".join(f"{p.what}: {p.why}" for p in report.unchecked)))
    return report


def _on_the_tape(call: StepCall) -> tuple[Report, BadLeaves]:
    tracer, (args, kwargs) = JaxTracer(step=call.number), call.arguments()
    with tracer.frontend.watching(call.step, args, kwargs):
        result = call.step(*args, **kwargs)
        tracer.frontend.returned(result)
    report = tracer.report()
    if not tracer.traced:
        report = Report(unchecked=(Unchecked("its ops", "they are compiled ahead of time, or are not JAX's"),))
    return report, call.bad_leaves(result, args, kwargs)


def _likeness(bad: BadLeaves) -> dict[str, Likeness]:
    return {path: likeness(value) for path, value in bad.items()}


def _no_replay(why: str) -> Advice:
    fix = "Guard a function that computes with JAX from its arguments alone, and returns the new state."
    return Advice(f"The step cannot be replayed: {why}.", fix)


def _without_origin(call: StepCall, bad: BadLeaves, advice: Advice) -> Report:
    (path, value), site = next(iter(bad.items())), JaxPlace(private.here())
    names = ", ".join(list(bad)[:_MOST_NAMED]) + (f" and {len(bad) - _MOST_NAMED:,} more" * (len(bad) > _MOST_NAMED))
    source = site.line.source if site.line else ""
    finding = Finding(
        Origin(step=call.number, tensor=path),
        "unknown",
        f"Not finite: {names}. {advice.explanation}",
        advice.fix,
        Symptom("read", f"{kind_names(value.kinds)} in {path}", *line_of(site), source, step=call.number),
        values=value.census().values(),
        uncertain="no origin was found",
    )
    return Report(findings=(finding,))
