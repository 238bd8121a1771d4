"""Weights that are all zero: lost in a save, or a layer that starts so."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from tensorsan._files import roles, series
from tensorsan._files.series import Member
from tensorsan._report import StoredTensor

# Models that start some layers at zero, as DiT and ControlNet do, stay well below this share of their weights.
_MOST_AT_THE_START = 0.9


def is_odd(row: StoredTensor) -> bool:
    """Whether it is a matrix of zeros that is neither a new optimizer's nor known to start so."""
    is_zero = row.zero == row.size > 0 and _is_matrix(row)
    return is_zero and roles.is_of_the_model(row.name) and not roles.starts_at_zero(row.name)


def _is_matrix(row: StoredTensor) -> bool:
    return sum(length > 1 for length in row.shape) > 1


def in_blank_files(rows: Sequence[StoredTensor]) -> Iterator[tuple[StoredTensor, str]]:
    """Yield the zero weights of each file that has hardly any others, with the sign."""
    for _, group in groupby(rows, key=lambda row: row.file):
        weights = [row for row in group if _is_matrix(row) and roles.is_weight(row.name)]
        weights = [row for row in weights if not roles.starts_at_zero(row.name)]
        zero = [row for row in weights if row.zero == row.size]
        if sum(row.size for row in zero) > _MOST_AT_THE_START * sum(row.size for row in weights):
            others = f", like {'all' if len(zero) == len(weights) else 'nearly all'} weights of the file"
            yield from ((row, others if weights[1:] else "") for row in zero)


def wiped(run: list[Member], rows: Sequence[StoredTensor]) -> Iterator[tuple[StoredTensor, str]]:
    """Yield the weights that are zero and were not at an earlier step, with the sign."""
    models = {file for member in run for file in series.model_files(member)}
    by_file: dict[str, list[StoredTensor]] = {}
    for row in rows if run[1:] else ():
        if row.size > 1 and (_is_master(row) or (row.file in models and roles.is_of_the_model(row.name))):
            by_file.setdefault(row.file, []).append(row)
    # By the rank too, since one rank's part of a weight may be padding.
    filled: dict[tuple[str, str], int] = {}
    for member, listing in ((each, listing) for each in run for listing in each.listings):
        held = by_file.get(listing.shown, ())
        place = series.place_in(member, listing) if listing.path != member.path else series.ranks_in(member.path)
        # Where the names say nothing, it takes the whole file to tell.
        is_blank = all(row.zero == row.size for row in held)
        for row in held:
            if row.zero < row.size:
                filled[place, row.name] = member.step
            elif (step := filled.get((place, row.name), member.step)) != member.step and (
                is_blank or _is_master(row) or _is_trained(row)
            ):
                yield row, f", and were not at step {step:,}"


def _is_trained(row: StoredTensor) -> bool:
    """A norm's `weight` is a vector. So is a `loss_weight`, which may well be set to zero."""
    return roles.is_weight(row.name) and (_is_matrix(row) or row.name.endswith(".weight"))


def _is_master(row: StoredTensor) -> bool:
    """DeepSpeed resumes from the flat float32 copy that its optimizer keeps of the weights."""
    return "fp32_flat_groups" in row.name or "partition_of_fp32_groups" in row.name
