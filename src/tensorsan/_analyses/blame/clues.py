"""What the operands of a birth tell about its fix. It is gathered at once, since they may be gone at the symptom."""

from __future__ import annotations

import numpy as np

from tensorsan._analyses.blame import causes, epsilons
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import Birth, Clues
from tensorsan._trace.evidence import number_text
from tensorsan._trace.inspector import Array, Inspector
from tensorsan._trace.values import DATA
from tensorsan.formats import Format

_MOST_ELEMENTS = 1 << 22
"""A harmless birth may come at every step, so advice is not worth the copy of a larger operand."""
_SAMPLE = 4096
"""So many elements tell one function from another."""
_CANCELLED_STEPS = 64
"""What is left of a difference of nearly equal numbers is at most this many of their last places."""
_OUTLIER = 100
"""A row is an outlier if it is this many times as large as the median row."""
_LARGE_INPUT = 100
"""Data that reaches this has not been normalised."""
# Each is x near 0.
_LIKE_X = np.sin, np.tan, np.sinh, np.tanh, np.arcsin, np.arctan, np.expm1, np.log1p
_WITHIN_ONE = "acos", "asin", "atanh", "erfinv"


def gather(op: ShadowOp, output: Shadow, birth: Birth, *, exact: bool) -> Clues:
    """`output` has a census of the elements that were born, whose first is known if it is `exact`."""
    search = _Search(op, output, output.census().first_bad if exact else None)
    cause = birth.cause
    with np.errstate(all="ignore"):
        if cause in ("division_by_zero", "epsilon_underflow"):
            search.zero()
        elif cause == "domain_error":
            search.outside_domain()
        elif cause == "singular_derivative":
            search.singular()
        elif cause in causes.OVERFLOWS and not birth.scaled:
            search.overflow()
        elif cause == "masked_row":
            search.masked_row()
        elif cause == "misused_sentinel":
            search.sentinel()
    return Clues(frozenset(search.facts), search.words, search.earlier_ops)


class _Search:
    def __init__(self, op: ShadowOp, output: Shadow, index: tuple[int, ...] | None) -> None:
        assert output.format is not None
        self._op, self._output, self._index, self._format = op, output, index, output.format
        self._inspector = op.inspector or Inspector()
        self.facts: set[str] = set() if op.differentiated else {"no gradient"}
        self.words: dict[str, str] = {}
        self.earlier_ops: tuple[str, ...] = ()

    def zero(self) -> None:
        op, rule = self._op, self._op.rule
        if rule.symbol == "/" and len(op.inputs) == 1 and 0 in op.scalars:
            self.facts.add("zero number")
            return
        if not op.inputs:
            return
        at = len(op.inputs) - 1 if causes.divides_by_tensor(op) else 0
        operand, values = op.inputs[at], self._operand(at)
        self.earlier_ops = tuple(self._inspector.earlier_ops(at) or ())
        inverts = rule.name in ("reciprocal", "rsqrt") or rule.power
        self._add(logarithm=rule.logarithm, divisor=causes.divides_by_tensor(op) or inverts, inverse=inverts)
        self._add(counts=operand.basis != DATA)
        self._add(constants=op.basis != DATA and self._output.counts.nan == self._output.bad)
        self._add(**{"ratio of counts": "constants" in self.facts and not any(value.format for value in op.inputs)})
        if operand.lost_epsilon:
            self._lost_epsilon(operand.lost_epsilon[0])
        if rule.normalises and op.inspector:
            self._zero_weight(None if values is None else np.asarray(~values.reshape(len(values), -1).any(1)))
        if self._index and rule.elementwise and (operand.format is None or operand.size == self._output.size):
            self.words["where"] = f" at {list(self._index)}"
        if values is None or not self.facts & {"logarithm", "divisor"} or not (zeros := values == 0).any():
            return
        self.words["where"] = _where(zeros, self._index)
        finite = values[np.isfinite(values)]
        if rule.logarithm:
            self._add(fractions=bool(finite.min() >= 0 and 0 < finite.max() <= 1))
            self._add(probabilities="fractions" in self.facts and _sums_to_one(values, self._format))
        elif not inverts and at:
            self._quotient(self._operand(at - 1), values)
        if op.place.frames and not op.place.frames[-1].user and zeros.size == max(zeros.shape, default=0):
            self._zero_weight(zeros.reshape(-1))
        # A clamp must change nothing but the zeros.
        least = finite[finite != 0].min(initial=np.inf)
        # A kernel may multiply by the reciprocal of a divisor, which must then fit too.
        floor = epsilons.above_zero(self._format, -1.0 if rule.symbol == "/" else 0.0)
        self.words.setdefault("eps", epsilons.text(floor))
        self._add(clampable=bool(least >= floor), whole=bool((finite % 1 == 0).all()))

    def outside_domain(self) -> None:
        rule = self._op.rule
        has_floor = rule.logarithm or rule.power or rule.name in ("sqrt", "rsqrt", "log1p")
        if not (has_floor or rule.name in _WITHIN_ONE) or not self._op.inputs:
            return
        self.earlier_ops = tuple(self._inspector.earlier_ops(0) or ())
        if (values := self._operand(0)) is None:
            return
        floor = -1 if rule.name == "log1p" else 0
        excess = np.where(np.isfinite(values), floor - values if has_floor else abs(values) - 1, 0)
        if not (outside := excess > 0).any():
            return
        worst = tuple(map(int, np.unravel_index(excess.argmax(), values.shape)))
        self.words |= {"number": number_text(values[worst].item()), "where": f" at {list(worst)}" if worst else ""}
        self.words["is"] = "reaches" if outside.sum() > 1 else "is"
        scale = abs(values[np.isfinite(values)]).max() if has_floor and not floor else 1.0
        if self.earlier_ops == ("parameter",):
            self.facts.add("parameter")
        elif excess.max() <= _rounding(self._format) * scale:
            self.facts.add("rounded")
        else:
            # Small whole numbers have few digits too, so the values alone do not show a difference.
            may_cancel = self.earlier_ops[0] == "sub" if self.earlier_ops else rule.name in ("sqrt", "rsqrt", "pow")
            cancelled = has_floor and may_cancel and _has_cancelled(values, outside, self._format)
            self.facts.add("cancelled" if cancelled else "far")
        self._add(outside=True, closed=rule.name in ("acos", "asin"))

    def singular(self) -> None:
        """The op is a part of a backward formula, such as the x ** (p - 1) of a power."""
        op = self._op
        self.earlier_ops = tuple(self._inspector.earlier_ops(None) or ())
        power = min(op.scalars, default=0.0) if op.rule.power else -0.5
        self.words["eps"] = epsilons.text(epsilons.above_zero(self._format, min(power, 0.0)))
        divisor = causes.zero_divisor(op)
        values = self._operand(op.inputs.index(divisor)) if divisor else None
        if values is not None and (zeros := values == 0).any():
            self.words["where"] = _where(zeros, self._index)

    def overflow(self) -> None:
        op = self._op
        floats = [at for at, value in enumerate(op.inputs) if value.format]
        self._add(float8=self._format.bits <= 8, integers=bool(op.inputs) and not floats)
        if floats and op.rule.exponential and op.differentiated and op.when.phase == "forward":
            self._large_input(floats[0])
        if not floats or op.rule.elementwise or op.when.phase != "forward":
            return
        at = max(floats, key=lambda each: op.inputs[each].max_abs)
        largest = op.inputs[at]
        self._add(recurrence=largest.place is op.place and largest.max_abs > self._format.max**0.75)
        if name := self._inspector.parameter_name(at):
            self.words["largest"] = f"{name} reaches {largest.max_abs:,g}"
        elif op.differentiated and self._inspector.earlier_ops(at) == () and (values := self._operand(at)) is not None:
            self._outlier(values)

    def masked_row(self) -> None:
        scores = self._operand(0) if self._op.rule.name.endswith("softmax") else None
        if scores is None or not self._index or scores.ndim != len(self._index):
            return
        if (rows := np.asarray(np.isneginf(scores).all(-1)))[self._index[:-1]]:
            self.words["where"] = _where(rows[..., None], self._index)

    def sentinel(self) -> None:
        op = self._op
        bad = [value for value in op.inputs if value.taints]
        self._add(difference=op.rule.symbol == "-" and len(bad) == 2 and all(each.counts.neginf for each in bad))
        self._add(**{"marked target": op.when.derivative and any(value.counts.nan for value in bad)})
        # Nothing has been written over the constant, and it has met no data.
        whole = all(value.bad == value.size and value.basis != DATA and not value.counts.nan for value in bad)
        self._add(**{"starting value": 0 < len(bad) == len(op.inputs) and whole})

    def _add(self, **facts: bool) -> None:
        self.facts.update(name for name, holds in facts.items() if holds)

    def _operand(self, at: int) -> Array | None:
        values = self._inspector.operand(at) if self._op.inputs[at].size <= _MOST_ELEMENTS else None
        return values if values is not None and values.dtype.kind == "f" and values.size else None

    def _large_input(self, at: int) -> None:
        if _LARGE_INPUT <= (peak := self._inspector.largest_input(at) or 0) < np.inf:
            self.words["largest"] = f"The input of the first trained layer reaches {peak:,.4g}"
            self.facts.add("large input")

    def _lost_epsilon(self, lost: float) -> None:
        op = self._op
        # The backward formula of rsqrt takes the cube of its result, and that of a division divides twice.
        power = -0.5 if op.rule.name == "rsqrt" else min(op.scalars, default=-1.0) if op.rule.power else -1.0
        power -= op.differentiated and power != -1
        self.words |= {"lost": epsilons.text(lost), "eps": epsilons.text(epsilons.above_zero(self._format, power))}
        self.facts.add("lost epsilon")
        if op.when.phase == "optimizer" and (name := self._inspector.parameter_name(0)):
            self.words["owner"] = f", the format of {name}"

    def _quotient(self, numerator: Array | None, divisor: Array) -> None:
        if numerator is None:
            return
        try:
            numerator, divisor = np.broadcast_arrays(numerator, divisor)
        except ValueError:
            return
        over_zero = numerator[(divisor == 0) & np.isfinite(numerator)]
        self.facts.add("x / 0" if over_zero.any() else "0 / 0")
        if function := _function_like_x(numerator, divisor, self._format):
            self.words["numerator"] = function
            self.facts.add("limit of 1")

    def _zero_weight(self, rows: Array | None) -> None:
        if rows is not None and rows.any() and (name := self._inspector.weight_with_zero_rows(rows)):
            numbers = np.flatnonzero(rows).tolist()
            listed = ", ".join(map(str, numbers[:3])) + (f" and {len(numbers) - 3:,} more" if numbers[3:] else "")
            self.words["rows"] = f"{'rows' if numbers[1:] else 'row'} {listed} of {name}"
            # A norm squares the number.
            self.words["fill"] = epsilons.text(max(epsilons.above_zero(self._format) ** 0.5, 1e-6))
            self.facts.add("zero weight")

    def _outlier(self, values: Array) -> None:
        if values.ndim < 2:
            return
        peaks = abs(np.where(np.isfinite(values), values, 0)).reshape(len(values), -1).max(1)
        if 0 < (usual := float(np.median(peaks))) < peaks.max() / _OUTLIER:
            self.words["largest"] = (
                f"Row {peaks.argmax()} of its input reaches {peaks.max():,g}, and most rows {usual:.2g}"
            )
            self.facts.add("outlier")


def _where(found: Array, index: tuple[int, ...] | None) -> str:
    """Such as " in row 3" or " at [3, 0] and 2 other places". `index` is of an element that was born."""
    if found.size == 1:
        return ""
    if found.all():
        return " everywhere"
    # A statistic of each sample, kept for broadcasting, stands for that sample's row.
    while found.ndim > 2 and found.shape[-2:] == (1, 1):
        found, index = found[..., 0], index and index[:-1]
    own = tuple(min(at, length - 1) for at, length in zip(reversed(index or ()), reversed(found.shape), strict=False))
    own = own[::-1]
    if len(own) < found.ndim or not found[own]:
        own = tuple(map(int, np.unravel_index(found.argmax(), found.shape)))
    if found.ndim > 1 and found[own[:-1]].all():
        text, noun, count = f" in row {own[0] if found.ndim == 2 else list(own[:-1])}", "row", found.all(-1).sum()
    elif found.ndim == 2 and found[:, own[1]].all():
        text, noun, count = f" in column {own[1]}", "column", found.all(0).sum()
    else:
        text, noun, count = f" at {list(own)}", "place", found.sum()
    return text + (f" and {count - 1:,} other {noun}{'s' if count > 2 else ''}" if count > 1 else "")


def _rounding(format: Format) -> float:
    """The relative error that rounding explains. Sums of narrow numbers are taken in float32, and rounded once."""
    return format.eps * (2 if format.bits <= 16 else 16)


def _sums_to_one(values: Array, format: Format) -> bool:
    axes = [axis for axis, length in enumerate(values.shape) if length > 1]
    soft = bool(((values > 0) & (values < 1)).any())
    return soft and any((abs(values.sum(axis) - 1) <= _rounding(format)).all() for axis in axes)


def _function_like_x(numerator: Array, divisor: Array, format: Format) -> str | None:
    """The function that the numerator is of the divisor, if their quotient tends to 1 at 0."""

    def fits(values: Array) -> bool:
        return np.allclose(numerator.flat[:_SAMPLE], values, rtol=_rounding(format), atol=format.smallest_subnormal)

    x = divisor.flat[:_SAMPLE]
    return None if fits(x) else next((each.__name__ for each in _LIKE_X if fits(each(x))), None)


def _has_cancelled(values: Array, outside: Array, format: Format) -> bool:
    """A difference of nearly equal numbers has few digits: it is a small multiple of their last place."""
    if format.mantissa_bits < 16 or values.size < 8:
        return False
    fractions, _ = np.frexp(values[outside])
    small = abs(values[np.isfinite(values)]) <= _CANCELLED_STEPS * abs(values[outside]).max()
    return bool((fractions * _CANCELLED_STEPS % 1 == 0).all() and small.mean() > 0.5)
