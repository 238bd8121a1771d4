"""Says what each tensor's census means: a finding, a warning, or nothing."""

from __future__ import annotations

import cmath
import math

from tensorsan import formats
from tensorsan._files import roles
from tensorsan._files.errors import WrongCallError
from tensorsan._files.listing import Tensor
from tensorsan._files.patterns import Patterns
from tensorsan._report import Finding, Ignored, Note, Origin, StoredTensor, Symptom, Values
from tensorsan.formats import Format

FLOATS = frozenset(format.name for format in formats.FORMATS if format.is_float)
_FIX = (
    "Use an earlier checkpoint, or mend how this one was saved or converted. "
    "If the values are meant, as in a mask, name the tensor with --allow."
)
_FIX_A_SETTING = "Use an earlier checkpoint, or set the value anew after loading this one."
_FIX_ZEROS = (
    "Use an earlier checkpoint, and see that the weights are gathered and loaded when they are saved. "
    "If the zeros are meant, name the tensor with --allow."
)
_FIX_A_DIVERGENCE = (
    "Resume from before the growth began, with a lower learning rate or with clipping. "
    "If the weight is meant to be so large, name it with --allow."
)


class Judge:
    def __init__(self, allow: Patterns, fits: object) -> None:
        self.findings: list[Finding] = []
        self.warnings: list[Note] = []
        self.ignored: list[Ignored] = []
        self._allow = allow
        try:
            self._target = None if fits is None else formats.get(fits)
        except ValueError as error:
            raise WrongCallError(f"fits: {error}") from None
        if self._target and not self._target.is_float:
            raise WrongCallError(f"fits takes a floating-point format such as float16, not {self._target}")
        self._too_large = _first_to_overflow(self._target) if self._target else math.inf

    def judge(self, row: StoredTensor, tensor: Tensor, step: int | None) -> None:
        if not row.finite:
            self._judge_non_finite(row, tensor, step)
        if row.max_abs >= self._too_large and self._target and row.dtype in FLOATS:
            ends = f"which ends at {self._target.max:,.6g}"
            self.warn(f"values up to {row.max_abs:,.6g} would overflow {self._target}, {ends}", row)

    def warn(self, what: str, row: StoredTensor) -> None:
        self.warnings.append(Note(what, row.file, tensor=row.name))

    def setting(self, file: str, name: str, number: complex, step: int | None) -> None:
        kind = "NaN" if cmath.isnan(number) else "-Inf" if number.real < 0 else "Inf"
        if self._allow.match(name):
            self.ignored.append(Ignored(file, None, None, f"{kind}, allowed by name", module=name))
            return
        origin, symptom = Origin(file, step=step, tensor=name), Symptom("stored", f"{kind} in {name}")
        values = Values("float64", (), *(int(kind == each) for each in ("NaN", "Inf", "-Inf")), first_bad=())
        explanation = f"The setting is {kind}."
        self.findings.append(Finding(origin, "bad_setting", explanation, _FIX_A_SETTING, symptom, values=values))

    def zero(self, row: StoredTensor, sign: str, step: int | None) -> None:
        explanation = f"All {row.size:,} values are zero{sign}."
        self._add(row, step, "zero_weight", explanation, _FIX_ZEROS, f"Only zeros in {row.name}")

    def diverging(self, row: StoredTensor, sign: str, step: int | None) -> None:
        self._add(row, step, "divergence", f"It {sign}.", _FIX_A_DIVERGENCE, f"Divergence in {row.name}")

    def _judge_non_finite(self, row: StoredTensor, tensor: Tensor, step: int | None) -> None:
        counts = {"NaN": row.nan, "Inf": row.posinf, "-Inf": row.neginf}
        held = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        kinds = " and ".join(kind for kind, count in counts.items() if count)
        scales = tensor.first_of_block is not None
        may_be_meant = not (row.nan or scales or roles.is_bad_setting(row.name, math.inf))
        if self._allow.match(row.name):
            self.ignored.append(Ignored(row.file, None, None, f"{held}, allowed by name", module=row.name))
        elif may_be_meant and row.size == 1 and roles.is_bookkeeping(row.name):
            self.warn(f"a scalar in the trainer's bookkeeping is {kinds}", row)
        elif may_be_meant and (purpose := (tensor.purpose or roles.meant_infinity)(row)):
            self.warn(f"{purpose} holds {held}, as it is meant to", row)
        else:
            among = f"the {row.size:,} scales of its blocks" if scales else f"{row.size:,} value{'s' * (row.size > 1)}"
            self._add(row, step, "bad_weight", f"{held} in {among}.", _FIX, f"{kinds} in {row.name}")

    def _add(self, row: StoredTensor, step: int | None, cause: str, explanation: str, fix: str, what: str) -> None:
        values = Values(row.dtype, row.shape, row.nan, row.posinf, row.neginf, row.max_abs, row.first_bad)
        origin = Origin(row.file, step=step, tensor=row.name)
        self.findings.append(Finding(origin, cause, explanation, fix, Symptom("stored", what), values=values))


def _first_to_overflow(format: Format) -> float:
    """A cast rounds to nearest, so it overflows only from half a step past the end. A tie goes to the even pattern."""
    halfway = (
        format.max + (format._value(format._max_pattern + 1) - format.max) / 2 if format._part_bits < 64 else math.inf
    )
    return halfway if format._max_pattern % 2 else math.nextafter(halfway, math.inf)
