"""Says what each tensor's census means: a finding, a warning, or nothing."""

from __future__ import annotations

import math
import re

from tensorsan import formats
from tensorsan._files.errors import WrongCallError
from tensorsan._files.patterns import Patterns
from tensorsan._report import Finding, Ignored, Note, Origin, StoredTensor, Symptom, Values
from tensorsan.formats import Format

_MODEL_OR_OPTIMIZER = r"(model|module|state_dict|params|ema|optim[a-z]*)(_states?|_state_dict|_dict)?[./]"
_BOOKKEEPING = (
    r"(?<![a-z])(best|kth|early_?stop\w*|hyper_parameters|hparams|lowest|highest"
    r"|(min|max|val|valid|eval|prev|last)_(\w+_)?(loss|score|error|acc))(?![a-z])"
    # These must end a part of the name, since a layer may be a history_encoder or a metric_head.
    r"|(?<![a-z])(callbacks?|loops|schedulers?|metrics?|history)(_states?|_state_dict)?(?![^./])"
)
_FLOATS = frozenset(format.name for format in formats.FORMATS if format.is_float)
_FIX = (
    "Use an earlier checkpoint, or mend how this one was saved or converted. "
    "If the values are meant, as in a mask, name the tensor with --allow."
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

    def judge(self, row: StoredTensor, step: int | None, scales: bool) -> None:
        """`scales` says that the census is of the scales of the tensor's blocks."""
        if not row.finite:
            self._judge_non_finite(row, step, scales)
        elif row.zero == row.size > 0 and (scales or row.dtype in _FLOATS) and sum(n > 1 for n in row.shape) > 1:
            self._warn(f"a {row.dtype} matrix of shape {list(row.shape)} is all zero", row)
        if row.max_abs >= self._too_large and self._target and row.dtype in _FLOATS:
            ends = f"which ends at {self._target.max:,.6g}"
            self._warn(f"values up to {row.max_abs:,.6g} would overflow {self._target}, {ends}", row)

    def _warn(self, what: str, row: StoredTensor) -> None:
        self.warnings.append(Note(what, row.file, tensor=row.name))

    def _judge_non_finite(self, row: StoredTensor, step: int | None, scales: bool) -> None:
        counts = {"NaN": row.nan, "Inf": row.posinf, "-Inf": row.neginf}
        held = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        kinds = " and ".join(kind for kind, count in counts.items() if count)
        if self._allow.match(row.name):
            self.ignored.append(Ignored(row.file, None, None, f"{held}, allowed by name", module=row.name))
        elif row.size == 1 and not row.nan and _is_bookkeeping(row.name):
            self._warn(f"a scalar in the trainer's bookkeeping is {kinds}", row)
        else:
            among = f"the {row.size:,} scales of its blocks" if scales else f"{row.size:,} value{'s' * (row.size > 1)}"
            self.findings.append(
                Finding(
                    Origin(row.file, step=step, tensor=row.name),
                    "bad_weight",
                    f"{held} in {among}.",
                    _FIX,
                    Symptom("stored", f"{kinds} in {row.name}"),
                    values=Values(row.dtype, row.shape, row.nan, row.posinf, row.neginf, row.max_abs, row.first_bad),
                )
            )


def _is_bookkeeping(name: str) -> bool:
    # Lightning keys these scores by the checkpoints' paths, which may hold any word.
    name = re.sub(r"(?<=best_k_models).*", "", name.lower())
    weights = re.search(rf"(^|[./])(best_)?{_MODEL_OR_OPTIMIZER}", name) or name.endswith((".weight", ".bias"))
    return not weights and bool(re.search(_BOOKKEEPING, name))


def _first_to_overflow(format: Format) -> float:
    """A cast rounds to nearest, so it overflows only from half a step past the end. A tie goes to the even pattern."""
    halfway = (
        format.max + (format._value(format._max_pattern + 1) - format.max) / 2 if format._part_bits < 64 else math.inf
    )
    return halfway if format._max_pattern % 2 else math.nextafter(halfway, math.inf)
