"""What the blame knows of each value. As with a sanitizer's shadow memory, it is kept apart from the value itself."""

from __future__ import annotations

import dataclasses
import weakref

from tensorsan._analyses.blame.taints import Flag, Taint, Trail
from tensorsan._trace.inspector import Array, Layout
from tensorsan._trace.places import Place
from tensorsan._trace.records import ExternalWrite, Op
from tensorsan._trace.values import Value


class Shadow(Value):
    """A copy of a value's facts, with what the blame has concluded about it."""

    __slots__ = ("factor", "flags", "layout", "lost_epsilon", "tags", "taints", "wide", "wrong")

    def __init__(self, value: Value) -> None:
        super().__init__(value.format, value.shape, value.size, value.basis, value.counts, value.place)
        self.taints: tuple[Taint, ...] = ()
        self.flags: tuple[Flag, ...] = ()
        self.layout: Layout | None = None
        self.tags: Array | None = None
        """With several origins: for each element, its position in `taints`."""
        self.wide: Array | None = None
        """With an overflow: the values as they are in float64."""
        self.wrong: tuple[tuple[Trail, Array], ...] = ()
        """After an overflow was absorbed: which elements are finite but wrong."""
        self.lost_epsilon: tuple[float, Place] | None = None
        self.factor = 1.0
        """For a scalar product: the constant that it was multiplied by, which may be a loss scale."""


@dataclasses.dataclass(frozen=True)
class ShadowOp(Op[Shadow]):
    """An op with shadows in the place of its values."""

    wide_results: list[Array | None] = dataclasses.field(default_factory=list)
    """Its results in float64, once it has been run again for them."""


class Shadows:
    """A shadow is kept only if it says something, and goes when its value does."""

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[Value, Shadow] = weakref.WeakKeyDictionary()

    def __contains__(self, value: Value) -> bool:
        return value in self._kept

    def of(self, value: Value) -> Shadow:
        return self._kept.get(value) or Shadow(value)

    def has_wrong_numbers(self, value: Value) -> bool:
        return (shadow := self._kept.get(value)) is not None and bool(shadow.wrong)

    def keep(self, value: Value, shadow: Shadow) -> None:
        if shadow.taints or shadow.flags or shadow.wrong or shadow.lost_epsilon or shadow.factor != 1:
            self._kept[value] = shadow

    def of_op(self, op: Op[Value]) -> ShadowOp:
        # A frozen class's constructor would take longer than judging most ops does.
        shadowed = object.__new__(ShadowOp)
        fields = vars(shadowed)
        fields.update(vars(op), wide_results=[])
        fields["inputs"], fields["outputs"] = list(map(self.of, op.inputs)), list(map(Shadow, op.outputs))
        fields["writer"] = self._of_writer(op.writer)
        fields["reciprocals"] = op.reciprocals and Shadow(op.reciprocals)
        return shadowed

    def _of_writer(self, writer: ExternalWrite[Value] | None) -> object:
        return writer and writer._replace(inputs=tuple(map(self.of, writer.inputs)))
