"""Says what each tensor's census means: a finding, a warning, or nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorsan import formats
from tensorsan._analyses.blame.advice import CAUSES
from tensorsan._files import divergence, roles, zeros
from tensorsan._files.errors import WrongCallError
from tensorsan._files.listing import Tensor
from tensorsan._files.patterns import Patterns
from tensorsan._files.series import Member, model_files
from tensorsan._invocation import has_flags
from tensorsan._report import Finding, Ignored, Note, Origin, StoredTensor, Symptom, Values
from tensorsan.formats import Format

FLOATS = frozenset(format.name for format in formats.FORMATS if format.is_float)
_FIX = (
    "Use an earlier checkpoint, or mend how this one was saved or converted. "
    "If the values are meant, as in a mask, name the tensor with {allow}."
)
_SETTING, _ZEROS = CAUSES["bad_setting"], CAUSES["zero_weight"]
_FIX_A_DIVERGENCE = (
    "Resume from before the growth began, with a lower learning rate or with clipping. "
    "If the weight is meant to be so large, name it with {allow}."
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
            self._warn(f"values up to {row.max_abs:,.6g} would overflow {self._target}, {ends}", row)

    def _warn(self, what: str, row: StoredTensor) -> None:
        self.warnings.append(Note(what, row.file, tensor=row.name))

    def setting(self, file: str, name: str, number: complex, step: int | None) -> None:
        kind = "NaN" if math.isnan(abs(number)) else "-Inf" if number.real < 0 else "Inf"
        if self._allow.match(name):
            self.ignored.append(Ignored(file, None, None, f"{kind}, allowed by name", module=name))
            return
        origin, symptom = Origin(file, step=step, tensor=name), Symptom("stored", f"{kind} in {name}")
        values = Values("float64", (), int(kind == "NaN"), int(kind == "Inf"), int(kind == "-Inf"), first_bad=())
        explanation = _SETTING.explanation.format(value=kind)
        self.findings.append(Finding(origin, "bad_setting", explanation, _SETTING.fix, symptom, values=values))

    def zeros(self, runs: list[list[Member]], rows: list[StoredTensor], steps: dict[str, int], filtered: bool) -> int:
        """Return how many weights are zero with nothing to show whether they are meant to be."""
        if not any(row.zero == row.size > 1 for row in rows):
            return 0
        doubtful = 0
        for run, held in _with_rows(runs, rows):
            models = {file for member in run for file in model_files(member)}
            of_models = [row for row in held if row.file in models]
            # The weights that a filter leaves are no sample of their file.
            found = [*(() if filtered else zeros.in_blank_files(of_models)), *zeros.wiped(run, held)]
            signs = {id(row): sign for row, sign in found}
            for row in held:
                if id(row) in signs:
                    why = _ZEROS.explanation.format(size=row.size, sign=signs[id(row)])
                    self._add(row, steps.get(row.file), "zero_weight", why, _ZEROS.fix, f"Only zeros in {row.name}")
                elif row.file in models and zeros.is_odd(row):
                    self._warn(f"a {row.dtype} matrix of shape {list(row.shape)} is all zero", row)
                    doubtful += roles.is_weight(row.name)
        return doubtful

    def growth(self, runs: list[list[Member]], rows: list[StoredTensor], steps: dict[str, int]) -> set[str]:
        """Return the paths of the checkpoints that are diverging. The first of each run is a finding."""
        paths = set()
        for run, held in _with_rows(runs, rows):
            signs = list(divergence.diverging(run, held))
            paths |= {member.path for member, _, _ in signs}
            for _, row, sign in signs[:1]:
                what = f"Divergence in {row.name}"
                self._add(row, steps.get(row.file), "divergence", f"It {sign}.", _FIX_A_DIVERGENCE, what)
        return paths

    def _judge_non_finite(self, row: StoredTensor, tensor: Tensor, step: int | None) -> None:
        counts = {"NaN": row.nan, "Inf": row.posinf, "-Inf": row.neginf}
        held = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        kinds = " and ".join(kind for kind, count in counts.items() if count)
        scales = tensor.first_of_block is not None
        may_be_meant = not (row.nan or scales or roles.is_bad_setting(row.name, math.inf))
        if self._allow.match(row.name):
            self.ignored.append(Ignored(row.file, None, None, f"{held}, allowed by name", module=row.name))
        elif may_be_meant and row.size == 1 and roles.is_bookkeeping(row.name):
            self._warn(f"a scalar in the trainer's bookkeeping is {kinds}", row)
        elif may_be_meant and (purpose := _purpose(row, tensor)):
            self._warn(f"{purpose} holds {held}, as it is meant to", row)
        else:
            among = f"the {row.size:,} scales of its blocks" if scales else f"{row.size:,} value{'s' * (row.size > 1)}"
            self._add(row, step, "bad_weight", f"{held} in {among}.", _FIX, f"{kinds} in {row.name}")

    def _add(self, row: StoredTensor, step: int | None, cause: str, explanation: str, fix: str, what: str) -> None:
        values = Values(row.dtype, row.shape, row.nan, row.posinf, row.neginf, row.max_abs, row.first_bad)
        origin = Origin(row.file, step=step, tensor=row.name)
        fix = fix.format(allow="--allow" if has_flags() else "allow=")
        self.findings.append(Finding(origin, cause, explanation, fix, Symptom("stored", what), values=values))


def _purpose(row: StoredTensor, tensor: Tensor) -> str | None:
    """A graph's use of a scalar is all there is to know. A larger tensor's values may show a mask by themselves."""
    if tensor.purpose and ((purpose := tensor.purpose(row)) or row.size == 1):
        return purpose
    return roles.meant_infinity(row)


def _with_rows(runs: list[list[Member]], rows: list[StoredTensor]) -> Iterator[tuple[list[Member], list[StoredTensor]]]:
    by_file: dict[str, list[StoredTensor]] = {}
    for row in rows:
        by_file.setdefault(row.file, []).append(row)
    for run in runs:
        yield run, [row for member in run for listing in member.listings for row in by_file.get(listing.shown, ())]


def _first_to_overflow(format: Format) -> float:
    """A cast rounds to nearest, so it overflows only from half a step past the end. A tie goes to the even pattern."""
    halfway = (
        format.max + (format._value(format._max_pattern + 1) - format.max) / 2 if format._part_bits < 64 else math.inf
    )
    return halfway if format._max_pattern % 2 else math.nextafter(halfway, math.inf)
