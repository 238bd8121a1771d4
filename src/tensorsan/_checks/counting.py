"""Counts the arrays of one check and has them judged, at once or deferred."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsan._census import CapturingError, combine, count_all
from tensorsan._checks import deferred
from tensorsan._checks.mode import EVERY_COUNT
from tensorsan._checks.verdict import Call, Outcome, judge
from tensorsan._views import StridedView, pieces_of
from tensorsan._views.containers import Leaf


def run(leaves: Sequence[Leaf], call: Call, defer: bool) -> None:
    everything = call.bits & EVERY_COUNT
    if not everything:
        leaves = [leaf for leaf in leaves if not isinstance(leaf[2], StridedView) or leaf[2].format.has_nan]
    if defer:
        return deferred.defer(leaves, call)
    groups = [pieces_of(array) for _, _, array in leaves]
    try:
        counts = count_all([piece for group in groups for piece in group])
    except CapturingError:
        return deferred.defer(leaves, call)
    if not everything and all(found.first_bad == -1 for found in counts):
        return None
    each = iter(counts)
    outcomes = [
        Outcome(call, path, array, combine(array, [next(each) for _ in group]), source)
        for (path, source, array), group in zip(leaves, groups, strict=True)
    ]
    return judge(outcomes)
