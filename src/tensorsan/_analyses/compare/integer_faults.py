"""Finds what a quantized run loses beside its rounding: in a range that is too narrow, or in a wrong kernel."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.pairing import LEAST_TELLING_SIZE, Pairing
from tensorsan._analyses.compare.side import Side, norm, relative
from tensorsan._analyses.compare.wording import percent, shown
from tensorsan._report import Finding, Symptom
from tensorsan._report.comparison import Difference
from tensorsan._trace import thresholds
from tensorsan._trace.places import Place
from tensorsan._trace.results import SATURATION

_ROUNDING = 12**-0.5
"""The root mean square of a rounding's error, in steps."""
_LEAST_CLIPPING = thresholds.ERROR_LEAP / 127
"""A calibration in 8 bits may clip a few outliers by many steps."""
_TORCHS_SATURATION = (
    "On x86 CPUs without VNNI, fbgemm adds products in 16 bits, where they saturate. Give the activations' observers "
    "reduce_range=True, as get_default_qconfig('x86') does."
)


def overclipped(pairing: Pairing) -> Iterator[tuple[Finding, Place, int]]:
    """A finding for each clipping of the program's codes that costs far more than their rounding."""
    side = pairing.program.side
    for at, unclipped in side.tape.unclipped:
        result, sums = side.results[at], side.tape.sketches["sums"]
        lost = norm(sums[result.sketch] - sums[unclipped])
        steps, error = float(lost / max(side.size[at], 1) ** 0.5), float(relative(lost, norm(sums[unclipped]), 0.0))
        if (
            steps > thresholds.ERROR_LEAP * _ROUNDING
            and error > _LEAST_CLIPPING
            and side.size[at] >= LEAST_TELLING_SIZE
        ):
            finding = Finding(
                wording.origin_of(result.op, result.place, result.when, side.tape),
                "lost_precision",
                f"The codes' range is too narrow: clipping costs {steps / _ROUNDING:.0f} times what rounding does.",
                "Give these values a larger scale, or one for each row or group.",
                Symptom("difference", f"Clipping leaves a quantized tensor {percent(error)} off"),
                stack=result.place.frames,
                difference=Difference((), (shown(result, error),)),
            )
            yield finding, result.place, at


def miscomputed(side: Side) -> Iterator[tuple[Finding, Place, int]]:
    """A finding for each integer kernel that did not give what its formula does."""
    for at, error in side.tape.miscomputed.items():
        result = side.results[at]
        is_torchs = result.op.startswith("quantized.")
        library, fix = ("PyTorch", _TORCHS_SATURATION) if is_torchs else ("ONNX Runtime", SATURATION)
        how = f"Before rounding, the result is at least {percent(error)} off what its own operands give."
        finding = Finding(
            wording.origin_of(result.op, result.place, result.when, side.tape),
            "compiler_mismatch",
            f"{library}'s kernel for {result.op} does not compute its formula on this CPU.",
            fix,
            Symptom("difference", f"A quantized kernel's result is {percent(error)} off, beside its rounding"),
            stack=result.place.frames,
            difference=Difference((), (shown(result, error),), (), how),
        )
        yield finding, result.place, at
