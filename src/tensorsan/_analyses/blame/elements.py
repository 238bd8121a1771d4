"""Which origin each non-finite element of a tensor has.

A tensor with one origin needs no tags. With several, `Shadow.tags` holds each element's position in `Shadow.taints`.
An elementwise op broadcasts the tags. Any other op is run again with all origins but one healed.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import Taint, merge_key, most_suspect
from tensorsan._trace.inspector import Array, Inspector, Layout
from tensorsan._trace.thresholds import MOST_ELEMENTS, MOST_ORIGINS
from tensorsan._trace.values import NAN, NEGINF, POSINF, UNCOUNTED

_KINDS = NAN, POSINF, NEGINF


class Part(NamedTuple):
    """The elements of a result that hold the same kind of value, from the same sources. With none, they were born."""

    mask: Array
    value: Shadow
    """The result, with a census of only these elements."""
    sources: list[Taint]


@dataclasses.dataclass
class _Source:
    """One kind of value from one origin, and where each operand holds it."""

    taints: list[Taint]
    masks: dict[int, Array]


def split(op: ShadowOp, position: int) -> list[Part] | None:
    """Sort a result's non-finite elements by where they came from. None if the operands cannot tell."""
    inspector, output = op.inspector, op.outputs[position]
    if inspector is None or max(value.size for value in (output, *op.inputs)) > MOST_ELEMENTS:
        return None
    # A kernel's scratch is not counted, so its NaNs would look like new ones.
    if any(value.format and value.counts is UNCOUNTED for value in op.inputs):
        return None
    result = inspector.result(position)
    if result is not None and (parts := _passed_on(op, inspector, output, result)):
        return parts
    operands = {at: inspector.operand(at) for at, value in enumerate(op.inputs) if value.taints}
    known = {at: operand for at, operand in operands.items() if operand is not None}
    if result is None or len(known) < len(operands):
        return None
    sources = _sources_in(op, inspector, known)
    if len(sources) > 2 * MOST_ORIGINS:
        return None
    kinds = kinds_in(result)
    if op.rule.elementwise:
        reached = _broadcast(sources, result.shape)
    else:
        reached = _reached_when_alone(sources, known, inspector, position, kinds)
    return None if reached is None else list(_parts(output, kinds, sources, reached))


def _passed_on(op: ShadowOp, inspector: Inspector, output: Shadow, result: Array) -> list[Part] | None:
    """An elementwise op that spoils just the elements which one operand had spoilt keeps that operand's tags."""
    bad = [(at, value) for at, value in enumerate(op.inputs) if value.taints]
    rule, kind = op.rule, output.kinds
    if len(bad) != 1 or kind not in _KINDS or rule.symbol not in ("+", "-", "*") or not rule.elementwise:
        return None
    ((at, value),) = bad
    layout = inspector.operand_layout(at)
    if value.tags is None or layout is None or layout != value.layout or value.kinds != kind:
        return None
    if value.bad * output.size != output.bad * value.size:
        return None
    spoilt, parts = ~np.isfinite(result), []
    for number, taint in enumerate(value.taints):
        mask = spoilt & (value.tags == number)
        if count := int(np.count_nonzero(mask)):
            parts.append(_part(output, mask, {kind: count}, [dataclasses.replace(taint, kinds=kind)]))
    return parts


def tag(output: Shadow, tagged: Sequence[tuple[Array, Taint]]) -> tuple[Taint, ...]:
    """Give a result the taint of each of its parts, and tags if there are several."""
    taints = most_suspect(taint for _, taint in tagged)
    if len(taints) > 1:
        positions = {merge_key(taint): at for at, taint in enumerate(taints)}
        output.tags = np.zeros(tagged[0][0].shape, np.uint8)
        for mask, taint in tagged:
            same_kind = next(at for at, kept in enumerate(taints) if kept.kinds & taint.kinds)
            # The parts do not overlap, and arithmetic is many times quicker than assigning by a mask.
            if number := positions.get(merge_key(taint), same_kind):
                output.tags += _bytes(mask) * np.uint8(number)
    return taints


def recounted(op: ShadowOp, candidates: Sequence[Taint]) -> tuple[Taint, ...] | None:
    """Keep those of the candidates that the records of this memory place inside the view that was counted."""
    output, records = op.outputs[0], op.inputs[::-1]
    bad = [record for record in records if record.taints]
    if op.inspector is None or output.layout is None or any(record.layout is None for record in bad):
        return None
    end = max(value.layout.end for value in (output, *records) if value.layout)
    if end > MOST_ELEMENTS or any(record.format is not output.format for record in bad):
        return None
    if any(record.tags is None and _is_ambiguous(record) for record in bad):
        return None
    if len(records) == 1 and _is_unchanged(records[0], output, candidates):
        output.tags = records[0].tags
        return tuple(candidates)
    if (result := op.inspector.result(0)) is None:
        return None
    kinds, numbers = kinds_in(result), {merge_key(taint): at for at, taint in enumerate(candidates, 1)}
    tagged = []
    for kind in _KINDS:
        if not (held := kinds == kind).any():
            continue
        storage = np.zeros(end, np.uint8)
        for record in bad:
            assert record.layout is not None
            own = [numbers.get(merge_key(taint), 0) if taint.kinds & kind else 0 for taint in record.taints]
            record.layout.view_of(storage)[...] = (
                max(own)
                if record.tags is None
                else sum(_bytes(record.tags == at) * np.uint8(number) for at, number in enumerate(own))
            )
        found = output.layout.view_of(storage)
        for number in range(len(candidates) + 1):
            if not (mask := held & (found == number)).any():
                continue
            # What no record explains was written unseen, and that candidate is the last.
            taint = candidates[number - 1] if number else [each for each in candidates if each.kinds & kind][-1]
            tagged.append((mask, dataclasses.replace(taint, kinds=kind)))
    return tag(output, tagged) if tagged else None


def kinds_in(array: Array) -> Array:
    """NAN, POSINF, NEGINF or 0 for each element. A complex number counts as its worse part."""
    if array.dtype.kind == "c":
        real, imaginary = kinds_in(array.real), kinds_in(array.imag)
        return np.where((imaginary == NAN) | (real == 0), imaginary, real)
    kinds = _bytes(np.isnan(array))
    for kind, infinity in (POSINF, np.inf), (NEGINF, -np.inf):
        if (found := array == infinity).any():
            kinds += _bytes(found) * np.uint8(kind)
    return kinds


def _bytes(mask: Array) -> Array:
    return np.asarray(mask).view(np.uint8)


def as_seen_by(data: Array, value: Shadow, layout: Layout | None, shape: tuple[int, ...]) -> Array | None:
    """Data for each of a value's elements, arranged as an operand that views the same storage."""
    if layout is None or value.layout is None or layout == value.layout:
        return data if data.shape == shape else None
    storage = np.zeros(max(layout.end, value.layout.end), data.dtype)
    value.layout.view_of(storage)[...] = data
    return layout.view_of(storage)


def _is_unchanged(record: Shadow, output: Shadow, candidates: Sequence[Taint]) -> bool:
    """Whether a recount has found just what the record's tags tell."""
    same_taints = list(map(merge_key, record.taints)) == list(map(merge_key, candidates))
    return record.tags is not None and same_taints and (record.layout, record.counts) == (output.layout, output.counts)


def _is_ambiguous(value: Shadow) -> bool:
    """Whether two origins share a kind of value, so that only tags can tell them apart."""
    return any(sum(bool(taint.kinds & kind) for taint in value.taints) > 1 for kind in _KINDS)


def _sources_in(op: ShadowOp, inspector: Inspector, operands: dict[int, Array]) -> list[_Source]:
    sources: dict[object, _Source] = {}
    for at, operand in operands.items():
        value, kinds = op.inputs[at], kinds_in(operand)
        tags = value.tags
        if tags is not None:
            tags = as_seen_by(tags, value, inspector.operand_layout(at), operand.shape)
        groups = [value.taints] if tags is None else [(taint,) for taint in value.taints]
        for kind in _KINDS:
            held = kinds == kind
            for number, group in enumerate(groups if held.any() else ()):
                mask = held if tags is None else held & (tags == number)
                if mask.any():
                    # A view that negates shows the other sign.
                    matching = [taint for taint in group if taint.kinds & kind] or group
                    taints = [dataclasses.replace(taint, kinds=kind) for taint in matching]
                    source = sources.setdefault((kind, *map(merge_key, taints)), _Source([], {}))
                    source.taints += taints
                    source.masks[at] = mask
    return list(sources.values())


def _broadcast(sources: list[_Source], shape: tuple[int, ...]) -> list[Array] | None:
    try:
        return [np.broadcast_to(functools.reduce(np.logical_or, each.masks.values()), shape) for each in sources]
    except ValueError:
        return None


def _reached_when_alone(
    sources: list[_Source], operands: dict[int, Array], inspector: Inspector, position: int, kinds: Array
) -> list[Array] | None:
    """For each source, the elements of the result that it spoils while all others are healed."""
    rerun = _healer(operands, inspector, position, kinds.shape)
    # With nothing else to heal, the op has already run with the source alone.
    runs = [rerun(None), *([kinds] if len(sources) == 1 else map(rerun, sources))]
    healed, *alone = [run for run in runs if run is not None] or [kinds]
    if len(alone) < len(sources):
        return None
    reached = [(run != 0) & (run != healed) for run in alone]
    # Some elements take two sources, as a row does that two masks close together.
    together = (kinds != 0) & (healed == 0) & ~np.any(reached, axis=0)
    infinite = [not source.taints[0].kinds & NAN for source in sources]
    return [
        mask | together if is_inf or not any(infinite) else mask for mask, is_inf in zip(reached, infinite, strict=True)
    ]


def _healer(
    operands: dict[int, Array], inspector: Inspector, position: int, shape: tuple[int, ...]
) -> Callable[[_Source | None], Array | None]:
    generator = np.random.default_rng(0)
    healed = {at: x.copy() for at, x in operands.items()}
    for x in healed.values():
        bad = np.flatnonzero(~np.isfinite(x))
        # Unequal numbers, since equal ones would make a variance zero or a matrix singular.
        x.reshape(-1)[bad] = generator.random(bad.size, np.float32) / 2 + 0.25

    def rerun(kept: _Source | None) -> Array | None:
        masks = kept.masks if kept else {}
        results = inspector.rerun(healed | {at: np.where(mask, operands[at], healed[at]) for at, mask in masks.items()})
        result = results[position] if results else None
        return kinds_in(result) if result is not None and result.shape == shape else None

    return rerun


def _parts(output: Shadow, kinds: Array, sources: list[_Source], reached: list[Array]) -> Iterator[Part]:
    groups: list[tuple[Array, list[Taint]]] = [(kinds != 0, [])] if kinds.any() else []
    for source, mask in zip(sources, reached, strict=True):
        halves = [(own & ~mask, taints) for own, taints in groups]
        halves += [(own & mask, taints + source.taints) for own, taints in groups]
        groups = [(own, taints) for own, taints in halves if own.any()]
    held = {kind: mask for kind in _KINDS if (mask := kinds == kind).any()}
    for own, taints in groups:
        masks = {kind: own & mask for kind, mask in held.items()} if len(held) > 1 else dict.fromkeys(held, own)
        counts = {kind: int(np.count_nonzero(mask)) for kind, mask in masks.items()}
        # Whatever was born is one birth, whether NaN or Inf.
        pieces = [(masks[kind], {kind: n}) for kind, n in counts.items() if n] if taints else [(own, counts)]
        yield from (_part(output, mask, found, taints) for mask, found in pieces)


def _part(output: Shadow, mask: Array, counts: dict[int, int], taints: list[Taint]) -> Part:
    value = copy.copy(output)
    nan, posinf, neginf = (counts.get(kind, 0) for kind in _KINDS)
    value.counts = output.counts._replace(nan=nan, posinf=posinf, neginf=neginf, first_bad=int(mask.argmax()))
    return Part(np.asarray(mask), value, taints)
