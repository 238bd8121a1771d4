"""Says how two results of one size differ, where that is plain."""

from __future__ import annotations

import numpy as np

from tensorsan._analyses.compare.side import Side, norm
from tensorsan._analyses.compare.stretch import Disagreement

_MOST_ROWS_NAMED = 6
_PLAIN = 0.02
"""A relation is named if it leaves no more than this share of the difference unexplained."""


def how_they_differ(disagreement: Disagreement, ours: int, theirs: int) -> str | None:
    pairing = disagreement.pairing
    side, other = pairing.program.side, pairing.reference.side
    if side.size[ours] != other.size[theirs]:
        return None
    one, two, size = side.sketch(ours), other.sketch(theirs), int(side.size[ours])
    apart = float(norm(one["sums"] - two["sums"]))
    if one["skipped"] != two["skipped"]:
        return (
            f"{one['skipped']:,} of the program's values are masked or not finite, and {two['skipped']:,} of "
            "the reference's."
        )
    if not one["squares"] or not two["squares"]:
        return f"The {'reference' if one['squares'] else 'program'}'s values are all zero."
    if disagreement.is_reordered(ours, theirs):
        shapes = side.results[ours].shape, other.results[theirs].shape
        is_transposed = (
            len(shapes[0]) == 2 and (shapes[0] == shapes[1][::-1]) and _transposes(side, ours, other, theirs)
        )
        return f"The values are the same, but {'transposed' if is_transposed else 'in another order'}."
    factor = float(one["sums"] @ two["sums"] / (two["sums"] @ two["sums"] or 1))
    if size > 1 and norm(one["sums"] - factor * two["sums"]) <= _PLAIN * apart:
        return f"The program's values are {factor:.4g} times the reference's."
    if size == 1:
        return f"The program has {one['total']:.6g}, and the reference {two['total']:.6g}."
    shift = float(one["total"] - two["total"]) / size
    spreads = [each["squares"] - each["total"] ** 2 / size for each in (one, two)]
    if abs(spreads[0] - spreads[1]) <= _PLAIN * shift**2 * size and 0.5 * apart < abs(shift) * size**0.5:
        return f"The program's values are the reference's {'plus' if shift > 0 else 'minus'} {abs(shift):.4g}."
    return _some_rows(disagreement, ours, theirs)


def _transposes(side: Side, ours: int, other: Side, theirs: int) -> bool:
    """Whether one of the two is a transposed view of a result that equals the other."""
    for one, at, two, other_at in ((side, ours, other, theirs), (other, theirs, side, ours)):
        result = one.results[at]
        if result.op.lower().removeprefix("aten.") in ("t", "transpose", "permute") and result.parents:
            if np.allclose(one.sums(result.parents[0]), two.sums(other_at), rtol=1e-3, atol=1e-3 * two.norm[other_at]):
                return True
            for parent in two.results[other_at].parents:
                if np.allclose(one.sums(at), two.sums(parent), rtol=1e-3, atol=1e-3 * one.norm[at]):
                    return True
    return False


def _some_rows(disagreement: Disagreement, ours: int, theirs: int) -> str | None:
    side, other = disagreement.pairing.program.side, disagreement.pairing.reference.side
    one, two = side.tape.rows.get(ours), other.tape.rows.get(theirs)
    if one is None or two is None or one.shape != two.shape:
        return None
    with np.errstate(all="ignore"):
        apart = norm((one - two).astype(np.float64))
        rows = np.flatnonzero(apart > 1e-3 * apart.max())
    if not 0 < len(rows) <= 0.9 * len(one) or np.median(apart[rows]) < 0.05 * apart.max():
        return None
    indices = np.transpose(np.unravel_index(rows[:_MOST_ROWS_NAMED], side.results[ours].shape[:-1])).tolist()
    listed = ", ".join(map(str, indices)) + (" and others" if len(rows) > _MOST_ROWS_NAMED else "")
    return f"Only {len(rows)} of {len(one)} rows differ: {listed}."
