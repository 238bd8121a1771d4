"""Runs a step that failed again, on the tape, and says what can be told if it does not fail in the same way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from tensorsan._jax import private
from tensorsan._jax.arrays import floats_in, is_deleted, leaves_in, value_of
from tensorsan._jax.arrivals import named_arguments
from tensorsan._jax.places import Site
from tensorsan._jax.watcher import RESULT, Watcher
from tensorsan._origin.advice import Advice
from tensorsan._origin.ledger import line_of
from tensorsan._origin.tape import Value, kind_names
from tensorsan._report import Finding, Origin, Report, Symptom

Bad = dict[str, Value]
"""The leaves that a step left non-finite, by their paths."""
Pattern = frozenset[tuple[str, int, int, bool]]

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
_NO_REPLAY = "The step cannot be replayed: {}."
_PASS_ALL = "Make the step a function of its arguments alone."


class Call(NamedTuple):
    """One call of a step, with its arguments as they were before it."""

    step: Callable[..., Any]
    leaves: Sequence[Any]
    structure: Any
    number: int
    in_place: bool

    def arguments(self, copied: bool = False) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """In containers of their own, which the step may change. It may also donate arrays that are `copied`."""
        leaves = [leaf.copy() if copied and isinstance(leaf, jax.Array) else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)  # type: ignore[no-any-return]

    def named_leaves(self) -> list[tuple[str, Any]]:
        named = named_arguments(self.step, *self.arguments())
        return [found for name, argument in named.items() for found in leaves_in(argument, name)]

    def outcome(self, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """What the step has made, by name."""
        return {RESULT: result, **(named_arguments(self.step, args, kwargs) if self.in_place else {})}

    def bad_leaves(self, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bad:
        leaves = (found for name, tree in self.outcome(result, args, kwargs).items() for found in floats_in(tree, name))
        return {path: value for path, leaf in leaves if not (value := value_of(leaf)).finite}


def pattern_of(bad: Bad) -> Pattern:
    """Deliberate values that come back in the same numbers need no second replay. A mask's may vary."""
    return frozenset((path, *value.counts[:2], bool(value.counts[2])) for path, value in bad.items())  # type: ignore[misc]


def explain(call: Call, bad: Bad) -> Report:
    """A report without a finding means that the replay gave the same values, and that all are deliberate."""
    if any(map(is_deleted, call.leaves)):
        return _without_origin(call, bad, Advice(_NO_REPLAY.format("it deleted an argument"), "Run it again."))
    watcher, (args, kwargs) = Watcher(step=call.number), call.arguments()
    try:
        with watcher.watching(call.step, args, kwargs):
            result = call.step(*args, **kwargs)
            for name, tree in call.outcome(result, args, kwargs).items():
                watcher.judge_result(tree, name)
        report = watcher.report()
        if call.bad_leaves(result, args, kwargs).keys() == bad.keys():
            if report.findings or (watcher.traced and not report.unchecked):
                return report
            why = "; ".join(f"{part.what}: {part.why}" for part in report.unchecked) or "it ran no op that can be seen"
            return _without_origin(call, bad, Advice(f"Its origin is out of sight ({why}).", _PASS_ALL))
        args, kwargs = call.arguments(copied=True)
        again = call.bad_leaves(call.step(*args, **kwargs), args, kwargs)
    except Exception as error:
        why = f"the second time it raised {type(error).__name__}: {error}"
        return _without_origin(call, bad, Advice(_NO_REPLAY.format(why), _PASS_ALL))
    same = {path: value.counts for path, value in again.items()} == {path: value.counts for path, value in bad.items()}
    return _without_origin(call, bad, _ONLY_COMPILED if same else _NOT_TWICE)


def _without_origin(call: Call, bad: Bad, advice: Advice) -> Report:
    (path, value), site = next(iter(bad.items())), Site(private.here())
    names = ", ".join(list(bad)[:_MOST_NAMED]) + (f" and {len(bad) - _MOST_NAMED:,} more" * (len(bad) > _MOST_NAMED))
    source = site.line.source if site.line else ""
    finding = Finding(
        Origin(step=call.number, tensor=path),
        "unknown",
        f"Not finite: {names}. {advice.explanation}",
        advice.fix,
        Symptom("read", f"{kind_names(value.kinds)} in {path}", *line_of(site), source, step=call.number),
        values=value.sample().values(),
        uncertain="no origin was found",
    )
    return Report(findings=(finding,))
