"""The terminal's rows for `headroom`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from tensorsan._render import phrases
from tensorsan._render.caveats import caveat_rows
from tensorsan._render.findings import findings_rows
from tensorsan._render.op_names import op_label
from tensorsan._render.row import Row, Tone, hint, section, shortened
from tensorsan._report import Report
from tensorsan._report.headroom import Headroom, Layer

_MOST_LAYERS = 5
_MOST_KEPT = 12
_WORTH_TELLING = 0.01


def headroom_rows(report: Report, verbose: bool) -> Iterator[Row]:
    headroom = report.headroom
    assert headroom is not None
    yield _verdict(report, headroom)
    yield Row()
    shown = report.findings if verbose else report.findings[:1]
    yield from findings_rows(shown, verbose)
    if more := len(report.findings) - len(shown):
        yield from (
            Row(f"  And {phrases.count(more, 'more finding')}{hint('--verbose lists them')}.", tone="aside"),
            Row(),
        )
    ordered = [headroom.layers[at] for at in gravest_first(report, headroom.layers)]
    real = [layer for layer in ordered if not layer.mask and not layer.wide]
    flushing = sorted((x for x in ordered if x.flushed >= _WORTH_TELLING and not x.wide), key=lambda x: -x.flushed)
    wide = [layer for layer in ordered if layer.wide and not layer.mask and layer.max_abs > headroom.limit]
    masks = [layer for layer in headroom.layers if layer.mask]
    yield from section("largest", shortened([_magnitude(layer, headroom) for layer in real], _MOST_LAYERS, verbose))
    yield from section("to zero", shortened([_flushing(layer) for layer in flushing], _MOST_LAYERS, verbose))
    constants = sorted(headroom.constants, key=lambda each: each.mask)
    yield from section("constants", shortened([_unfit(each, headroom) for each in constants], _MOST_LAYERS, verbose))
    if wide and verbose:
        yield from section("float32", (_magnitude(layer, headroom) for layer in wide))
    elif wide:
        ops = phrases.count(len(wide), "op")
        yield Row(f"values pass the limit in {ops} that the model computes in float32 anyway", "float32")
    if masks and verbose:
        yield from section("masks", (_magnitude(layer, headroom) for layer in masks))
    elif masks:
        yield Row(f"only a mask, which is harmless, reaches the limit in {phrases.count(len(masks), 'op')}", "masks")
    yield from section("keep", shortened(_kept(headroom, verbose), _MOST_KEPT, verbose))
    yield from section("error", _errors(headroom))
    if headroom.written:
        yield Row(headroom.written, "written", "good")
    yield from caveat_rows(report, verbose)


def gravest_first(report: Report, layers: Sequence[Layer]) -> list[int]:
    """The layers' positions: the overflows that findings name, the others by magnitude, and the harmless ones last."""
    assert report.headroom is not None
    limit = report.headroom.limit
    blamed = {(each.origin.node or each.origin.module, each.origin.op) for each in report.findings}

    def rank(at: int) -> tuple[bool, bool, bool, float]:
        layer = layers[at]
        fails = layer.max_abs > limit and (layer.name, layer.op) in blamed
        return layer.mask, layer.wide, not fails, -layer.max_abs

    return sorted(range(len(layers)), key=rank)


def _verdict(report: Report, headroom: Headroom) -> Row:
    way = f"under {headroom.dtype} autocast" if headroom.conversion == "autocast" else f"in {headroom.dtype}"
    kept = phrases.count(len(headroom.keep), headroom.unit)
    if headroom.error is None:
        return Row("The model fails in float32 already.", tone="bad")
    if report.findings and headroom.error <= headroom.tolerance and headroom.keep:
        return Row(f"The model fails {way}, and is right with {kept} kept in float32.", tone="bad")
    if report.findings:
        return Row(f"The model fails {way}.", tone="bad")
    text = f"No finding {way}, on these inputs" + (", but not everything was checked." if report.unchecked else ".")
    margin = f" For a 2x margin, keep {kept} in float32." if headroom.keep else ""
    return Row(text + margin, tone="doubt" if report.unchecked else "good")


def _kept(headroom: Headroom, verbose: bool) -> list[Row]:
    """A long list is shortened by counting the names that differ only in their numbers, or those of their modules."""
    modules = {layer.name: phrases.module_beside_name(layer) for layer in headroom.layers}
    in_full = verbose or len(headroom.keep) <= _MOST_KEPT
    alike: dict[str, list[str]] = {}
    for name in headroom.keep:
        module = modules.get(name)
        pattern = re.sub(r"\d+", "*", f"nodes in {module}" if module else name)
        alike.setdefault(name if in_full else pattern, []).append(f"{name} in {module}" if module else name)
    texts = (f"{pattern} ({len(each)} of them)" if len(each) > 1 else each[0] for pattern, each in alike.items())
    return [Row(text, tone="place") for text in texts]


def _named(layer: Layer) -> str:
    module = phrases.module_beside_name(layer)
    return f"{layer.name} ({op_label(layer.op)}){f' in {module}' if module else ''}"


def _errors(headroom: Headroom) -> Iterator[Row]:
    if headroom.error is None or headroom.plain_error is None:
        return
    yield Row(f"{_percent(headroom.plain_error)} with everything converted (relative L2 against float32)", prose=True)
    if headroom.keep:
        on = f"{headroom.held_out} held-out of {headroom.batches} batches" if headroom.held_out else "the same inputs"
        tone: Tone = "good" if headroom.error <= headroom.tolerance else "bad"
        yield Row(f"{_percent(headroom.error)} with those kept, on {on}", tone=tone, prose=True)
    if headroom.converted is not None:
        yield Row(f"{headroom.converted:.0%} of the matrix weights end in {headroom.dtype}", prose=True)


def _magnitude(layer: Layer, headroom: Headroom) -> Row:
    share = layer.max_abs / headroom.limit
    tone: Tone = "doubt" if share > 1 and not (layer.mask or layer.wide) else "plain"
    return Row(f"{layer.max_abs:<10.3g}{_against_the_limit(share):<22}{_named(layer)}", tone=tone)


def _against_the_limit(share: float) -> str:
    if share > 1:
        return f"{share:,.{1 if share < 10 else 0}f}x the limit" if share < 1e7 else "far past the limit"
    return f"{share:.0%} of the limit" if share >= _WORTH_TELLING else "far below the limit"


def _flushing(layer: Layer) -> Row:
    return Row(f"{f'{layer.flushed:.0%} of its non-zero values':<32}{_named(layer)}")


def _unfit(constant: Layer, headroom: Headroom) -> Row:
    too_large = "a mask, harmless" if constant.mask else "too large"
    what = too_large if constant.max_abs > headroom.limit else f"{constant.flushed:.0%} becomes zero"
    return Row(f"{constant.max_abs:<10.3g}{what:<22}{_named(constant)}")


def _percent(error: float) -> str:
    return f"{error * 100:.3g}%" if math.isfinite(error) else "no finite result of the right shape"
