"""Runs a step that failed again, on the tape, and says what can be told if it does not fail in the same way."""

from __future__ import annotations

from tensorsan._analyses.blame.advice import Advice
from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.arrays import Likeness, likeness
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._guard.jax.call import BadLeaves, StepCall
from tensorsan._report import Finding, Origin, Report, Symptom, Unchecked
from tensorsan._trace.places import line_of
from tensorsan._trace.values import kind_names
from tensorsan._tracers.jax import JaxTracer

BadPattern = frozenset[tuple[str, int, int, bool]]
"""For each leaf that a step left non-finite: its path, its numbers of NaN and of +Inf, and whether it holds -Inf."""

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


def pattern_of(bad: BadLeaves) -> BadPattern:
    """Deliberate values that come back in the same numbers need no second replay. A mask's may vary."""
    return frozenset((path, each.counts.nan, each.counts.posinf, each.counts.neginf > 0) for path, each in bad.items())


def explain(call: StepCall, bad: BadLeaves) -> Report:
    """The call has been undone. With no finding, the replay gave the same values, and all are deliberate."""
    if call.lost:
        return _without_origin(call, bad, _no_replay("it deleted an argument that it had not deleted before"))
    if call.step.refs:
        return _without_origin(call, bad, _no_replay("a compiled function in it closes over a mutable array"))
    try:
        report, replayed = _on_the_tape(call)
        if _likeness(replayed) != _likeness(bad):
            if _likeness(_compiled(call)) != _likeness(bad):
                return _without_origin(call, bad, _NOT_TWICE)
            if not (replayed and report.findings):
                return _without_origin(call, bad, _ONLY_COMPILED)
    except Exception as error:
        return _without_origin(call, bad, _no_replay(f"the second time it raised {type(error).__name__}: {error}"))
    origins = (finding.origin for finding in report.findings)
    if not call.step.is_pure and any(origin.phase == "input" and origin.tensor is None for origin in origins):
        return _without_origin(call, bad, _no_replay("it reads a bad array that is no argument, and may have made it"))
    if report.unchecked and not report.findings:
        return _without_origin(call, bad, _no_replay("; ".join(f"{p.what}: {p.why}" for p in report.unchecked)))
    return report


def explain_stall(call: StepCall) -> Report:
    """For a call that has been undone, whose results were finite."""
    try:
        report, _ = _on_the_tape(call)
    except Exception:  # the step itself has run, and must not be stopped by a replay that cannot
        return Report()
    return Report(findings=tuple(each for each in report.findings if not _is_for_a_loss_scaler(each)))


def has_overflowing_norm(report: Report) -> bool:
    return any(each.symptom.kind == "absorbed" and each.origin.phase != "backward" for each in report.findings)


def _is_for_a_loss_scaler(finding: Finding) -> bool:
    values = finding.values
    is_overflow = values is not None and values.dtype == "float16" and bool(values.posinf or values.neginf)
    return is_overflow and finding.origin.phase == "backward"


def _on_the_tape(first: StepCall) -> tuple[Report, BadLeaves]:
    tracer, call = JaxTracer(step=first.number), first.again()
    function, result = call.step.function, None
    try:
        with tracer.frontend.watching(function, call.args, call.kwargs):
            try:
                result = function(*call.args, **call.kwargs)
            finally:
                with private.unobserved():
                    call.returned(result)
            tracer.frontend.returned(result, call.state())
        report = tracer.report()
        if not tracer.traced:
            report = Report(unchecked=(Unchecked("its ops", "they are compiled ahead of time, or are not JAX's"),))
        return report, call.bad_leaves()
    finally:
        call.undo()


def _compiled(first: StepCall) -> BadLeaves:
    call, result = first.again(), None
    try:
        result = call.step.function(*call.args, **call.kwargs)
    finally:
        call.returned(result)
        call.undo()
    return call.bad_leaves()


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
