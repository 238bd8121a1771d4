"""The magnitudes of a run, op by op, and which of the large ones are only masks.

A mask starts as a constant near or beyond the limit. It is moved, added, or multiplied by ones and zeros, and ends in
an op that levels it off, such as a softmax. A constant that meets any other op is a real number.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from tensorsan._report.headroom import Layer
from tensorsan._trace.inspector import Inspector
from tensorsan._trace.model_records import ModelOutput, ModelTensor
from tensorsan._trace.onnx_records import NodeOp
from tensorsan._trace.ops import Role
from tensorsan._trace.records import ExternalWrite, Op, Record
from tensorsan._trace.session import Analysis
from tensorsan._trace.values import Value
from tensorsan.formats import Format

MARGIN = 2.0
LEAST_MASK = 1e9
"""A model's output that is this negative is taken as masked out."""

_CARRIERS = ("add", "sub", "rsub", "neg")
_LEVELLERS = ("sigmoid", "tanh", "exp", "logsumexp")
_SWITCHES = (0, 1, -1)
_MOSTLY = 0.5
_LITERAL = "constant of aten.lift_fresh"
"""What a report calls a tensor that the model makes of Python or NumPy numbers."""


@dataclasses.dataclass(eq=False)
class MaskCandidate:
    """A large constant, which is taken for a mask until an op shows otherwise."""

    is_number: bool = False


class Magnitude(NamedTuple):
    """What is known of one tensor."""

    max_abs: float = 0.0
    candidates: frozenset[MaskCandidate] = frozenset()
    """The constants to which it owes being large."""
    finite: bool = True
    part: str | None = None
    """The node or module that made it."""
    op: str | None = None

    @property
    def is_mask(self) -> bool:
        """The answer is final only once the run is over."""
        return bool(self.candidates) and not any(each.is_number for each in self.candidates)


class LargeValue(NamedTuple):
    """An operand or a result near the limit, or beyond it."""

    part: str
    magnitude: Magnitude
    result_format: Format | None = None
    """None for an operand."""
    largest_term: str | None = None
    """For a sum: the part that made its largest term. If that term is float32, so is the sum."""


class _Measurement(NamedTuple):
    max_abs: float
    finite: bool
    nonzero: int
    flushed: int
    """How many of the non-zero values are zero in the narrow format."""


@dataclasses.dataclass
class _LayerTotals:
    max_abs: float = 0.0
    flushed: int = 0
    nonzero: int = 0
    large: set[frozenset[MaskCandidate]] = dataclasses.field(default_factory=set)

    def layer(self, name: str, op: str, kept: bool, wide: bool = False) -> Layer:
        mask = bool(self.large) and all(Magnitude(candidates=each).is_mask for each in self.large)
        return Layer(name, op, self.max_abs, self.flushed / (self.nonzero or 1), mask, kept, wide=wide)


class Ranges(Analysis):
    """Measures runs against one narrow format. It may take several runs, one after another."""

    inspects_every_op = True

    def __init__(
        self,
        format: Format,
        part_of: Callable[[Op[Value]], str],
        *,
        counts_flushed: bool = True,
        stops_at: Callable[[LargeValue], bool] = lambda large: False,
    ) -> None:
        """`part_of` names an op's node or module. It has news at the first large value that `stops_at` accepts."""
        self.format = format
        self.large: dict[LargeValue, None] = {}
        """The large values, in the order in which they came."""
        self._near = format.max / MARGIN
        self._part_of, self._counts_flushed, self._stops_at = part_of, counts_flushed, stops_at
        self._layers: dict[tuple[str, str], _LayerTotals] = {}
        self._constants: dict[tuple[str, str], _LayerTotals] = {}
        self._narrow_layers: set[tuple[str | None, str | None]] = set()
        self._counted_constants: dict[tuple[str, Hashable], Magnitude] = {}
        self._magnitudes: weakref.WeakKeyDictionary[Value, Magnitude] = weakref.WeakKeyDictionary()

    def take(self, record: Record) -> None:
        match record:
            case Op(inspector=Inspector() as inspector):
                (self._recounted if record.rule.role is Role.RECOUNT else self._computed)(record, inspector)
            case ModelTensor() if _is_real(record.value):
                self._magnitudes[record.value] = self._model_tensor(record)
            case ModelOutput():
                magnitude = self._of(record.values[0])
                for candidate in magnitude.candidates if magnitude.max_abs < LEAST_MASK else ():
                    candidate.is_number = True

    def layers(
        self, is_kept: Callable[[str], bool] = lambda name: False, wide: Collection[tuple[str, str]] = ()
    ) -> tuple[Layer, ...]:
        totals = self._layers.items()
        return tuple(each.layer(name, op, is_kept(name), (name, op) in wide) for (name, op), each in totals)

    def wide_layers(self) -> set[tuple[str, str]]:
        """The name and op of each layer whose results were neither in the narrow format nor cast to it."""
        return self._layers.keys() - self._narrow_layers

    def constants(self, is_kept: Callable[[str], bool] = lambda name: False) -> tuple[Layer, ...]:
        """The constants and weights that do not fit the format."""
        layers = (totals.layer(name, kind, is_kept(name)) for (name, kind), totals in self._constants.items())
        return tuple(layer for layer in layers if layer.max_abs > self.format.max or layer.flushed > _MOSTLY)

    def _of(self, value: Value) -> Magnitude:
        return self._magnitudes.get(value) or Magnitude()

    def _model_tensor(self, tensor: ModelTensor) -> Magnitude:
        def measure() -> _Measurement:
            return self._measure(tensor.value, tensor.inspector, 0)

        if tensor.kind == "input":
            return self._add(self._layers.setdefault((tensor.name, "input"), _LayerTotals()), measure(), frozenset())
        return self._constant(tensor.name, tensor.kind, tensor.place.node, measure)

    def _recounted(self, op: Op[Value], inspector: Inspector) -> None:
        (value,) = op.outputs
        if op.inputs:
            self._magnitudes[value] = max(map(self._of, op.inputs), key=lambda each: each.max_abs)
        elif _is_real(value) and _wrote_a_literal(op.writer):
            found = self._measure(value, inspector, 0)
            self._magnitudes[value] = self._constant(self._part_of(op), _LITERAL, found, lambda: found)

    def _computed(self, op: Op[Value], inspector: Inspector) -> None:
        part, rule = self._part_of(op), op.rule
        results = {at: value for at, value in enumerate(op.outputs) if _is_real(value)}
        tensors = list(map(self._of, op.inputs))
        operands = tensors + self._scalars(op, part)
        candidates = frozenset(candidate for operand in operands for candidate in operand.candidates)
        if candidates and results and not _suits_a_mask(op, operands, inspector):
            for candidate in candidates:
                candidate.is_number = True
        for operand in (operand for operand in operands if operand.max_abs > self._near):
            self._note_large(LargeValue(part, operand))
            candidates = candidates if operand.candidates else frozenset()
        may_overflow = all(operand.finite for operand in operands) and not (rule.domain or rule.divides)
        for at, value in results.items():
            totals = self._layers.setdefault((part, op.name), _LayerTotals())
            if value.format is self.format:
                self._narrow_layers |= {(part, op.name), *((each.part, each.op) for each in tensors if rule.casts)}
            magnitude = self._add(totals, self._measure(value, inspector, at), candidates, may_overflow)
            self._magnitudes[value] = magnitude._replace(part=part, op=op.name)
            # A cast to float8 saturates, so what it was given counts too.
            largest = _largest([magnitude, *operands]) if rule.casts else magnitude
            if largest.max_abs > self._near:
                term = _largest(tensors).part if rule.symbol in ("+", "-") else None
                self._note_large(LargeValue(part, largest, value.format, term))

    def _scalars(self, op: Op[Value], part: str) -> list[Magnitude]:
        if isinstance(op, NodeOp):
            # A node's scalars repeat its inputs, but for the number that it fills a tensor with.
            fills = op.rule.name == "full" and op.outputs[0].format
            return [self._number(part, "constant", number) for number in op.scalars if fills]
        return [self._python_number(part, f"constant of {op.name}", number) for number in op.scalars]

    def _python_number(self, part: str, kind: str, number: float) -> Magnitude:
        # Kernels compute with a Python number in float32, so only a large one matters. A large integer is an index.
        if not isinstance(number, float) or abs(number) <= self._near:
            return Magnitude()
        return self._number(part, kind, number) if math.isfinite(number) else Magnitude(finite=False)

    def _number(self, part: str, kind: str, number: float) -> Magnitude:
        finite, flushed = math.isfinite(number), 0 < abs(number) <= self.format.smallest_subnormal / 2
        found = _Measurement(abs(number) if finite else 0.0, finite, int(number != 0), int(flushed))
        return self._constant(part, kind, repr(number), lambda: found)

    def _constant(self, name: str, kind: str, identity: Hashable, measure: Callable[[], _Measurement]) -> Magnitude:
        """A constant is counted once, however often it is used. `identity` tells apart those of one name."""
        if (name, identity) not in self._counted_constants:
            totals = self._constants.setdefault((name, kind), _LayerTotals())
            self._counted_constants[name, identity] = self._add(totals, measure(), frozenset({MaskCandidate()}))
        return self._counted_constants[name, identity]

    def _measure(self, value: Value, inspector: Inspector, position: int) -> _Measurement:
        counts = value.counts if value.exact else inspector.result_counts(position)
        if counts is None:
            return _Measurement(value.max_abs, value.finite, 0, 0)
        tiny = None
        if counts.max_abs and self._counts_flushed:
            tiny = inspector.count_up_to(position, self.format.smallest_subnormal / 2)
        return _Measurement(counts.max_abs, not counts.bad, value.size - counts.zero, tiny - counts.zero if tiny else 0)

    def _add(
        self,
        totals: _LayerTotals,
        found: _Measurement,
        candidates: frozenset[MaskCandidate],
        may_overflow: bool = False,
    ) -> Magnitude:
        totals.max_abs = max(totals.max_abs, found.max_abs)
        totals.nonzero += found.nonzero
        totals.flushed += found.flushed
        largest = math.inf if may_overflow and not found.finite else found.max_abs
        if largest <= self._near:
            return Magnitude(largest, finite=found.finite)
        totals.large.add(candidates)
        return Magnitude(largest, candidates, found.finite)

    def _note_large(self, large: LargeValue) -> None:
        self.large[large] = None
        self.has_news = self.has_news or self._stops_at(large)


def _is_real(value: Value) -> bool:
    return value.format is not None and not value.format.is_complex


def _largest(magnitudes: Sequence[Magnitude]) -> Magnitude:
    return max(magnitudes, key=lambda each: each.max_abs, default=Magnitude())


def _wrote_a_literal(writer: ExternalWrite[Value] | None) -> bool:
    """The writer of a tensor that was made before the run is uncertain, and that of new memory has another cause."""
    causes = "bad_input", "misused_sentinel", "cast_overflow"
    return writer is not None and writer.uncertain is None and writer.cause in causes


def _suits_a_mask(op: Op[Value], operands: Sequence[Magnitude], inspector: Inspector) -> bool:
    """`operands` has the op's inputs, and then its scalars."""
    rule = op.rule
    if rule.role in (Role.COPY, Role.MOVE) or rule.softmax or rule.name in (*_CARRIERS, *_LEVELLERS):
        return True
    if rule.symbol not in ("*", "/") or len(operands) != 2:
        return False
    mask, other = (0, 1) if operands[0].candidates or rule.symbol == "/" else (1, 0)
    if operands[other].candidates:
        return False
    # Scores may be scaled after their mask was added.
    if _size(op, other, inspector) == 1 and _size(op, mask, inspector) > 1:
        return True
    if other >= len(op.inputs):
        return op.scalars[other - len(op.inputs)] in _SWITCHES
    return bool(inspector.operand_is_among(other, _SWITCHES))


def _size(op: Op[Value], position: int, inspector: Inspector) -> int:
    if position >= len(op.inputs):
        return 1
    # A view has the value of its base, and so that one's size.
    layout = inspector.operand_layout(position)
    return math.prod(layout.shape) if layout else op.inputs[position].size
