"""Compares the numbers that two programs print, log or write to files, which Python computed from their tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from tensorsan._analyses.compare import printed
from tensorsan._analyses.compare.side import norm, relative
from tensorsan._analyses.compare.wording import percent
from tensorsan._render.phrases import count
from tensorsan._report import Unchecked
from tensorsan._trace import thresholds
from tensorsan._trace.results import ResultTape, Written

_STDOUT, _STDERR = "<stdout>", "<stderr>"
_ADVICE = (
    "Python's own arithmetic is not recorded: compute the number with tensors to get its line, or give the same in "
    "both if it is no result"
)
_UNREADABLE = (
    "the tensors agree, but the programs write other bytes, which could not be read as numbers. "
    "Save the numbers with `numpy.save`, or leave the file out if it is no result"
)


class Mismatch(NamedTuple):
    unchecked: Unchecked
    files: tuple[int, int]
    """For each program, the file's index in the list of all that it wrote."""
    keys: tuple[object, object]
    """For each program, where the number or array is in that file."""


def mismatches(program: ResultTape, reference: ResultTape) -> Iterator[Mismatch]:
    """The numbers that are further apart than the values which the programs read can explain."""
    ours, theirs = _written_by(program), _written_by(reference)
    if (apart := printed.apart_in_python(program, reference)) is None:
        return
    # Several processes write in no fixed order.
    is_ordered = program.rank is None and program.is_ordered and reference.is_ordered
    for files in _counterparts(ours, theirs):
        one, other = ours[files[0]], theirs[files[1]]
        verb = {_STDOUT: "prints", _STDERR: "logs"}.get(one.name, "writes")
        for a, b in printed.mismatches(one.text, other.text, apart, is_ordered=is_ordered, is_log=verb == "logs"):
            what = {"prints": "the printed number {}", "logs": "the logged number {}"}.get(verb, "the number {} in {}")
            why = f"the tensors agree, but {printed.quoted(a, b, verb)}. {_ADVICE}"
            yield Mismatch(Unchecked(what.format(a.text, one.name), why), files, (a.key, b.key))
        for at, (x, y) in enumerate(zip(one.arrays, other.arrays, strict=False)):
            error = float(relative(norm(x.sums - y.sums), norm(x.sums), norm(y.sums))) if x.counts == y.counts else 1
            allowed = printed.AMPLIFICATION * apart.error + thresholds.LEAST_DIFFERENCE + 4 * max(x.epsilon, y.epsilon)
            if len(one.arrays) == len(other.arrays) and error > allowed:
                why = f"the tensors agree, but it is {percent(error)} off the reference's. {_ADVICE}"
                yield Mismatch(Unchecked(f"an array in {one.name}", why), files, (at, at))
        if len(one.arrays) != len(other.arrays):
            why = f"it holds {count(len(one.arrays), 'array')}, and the reference's {len(other.arrays)}. {_ADVICE}"
        elif one.checksum != other.checksum:
            why = _UNREADABLE
        else:
            continue
        yield Mismatch(Unchecked(f"the file {one.name}", why), files, (None, None))


def repeated(found: list[Mismatch], *sides: tuple[ResultTape, ResultTape]) -> Iterator[Mismatch]:
    """Those that two plain runs of each program write alike, unlike a clock or a process id."""
    ours, theirs = (set.intersection(*(set(_contents(tape)) for tape in runs)) for runs in sides)
    steady = [{(file, key) for file, key, _ in each} for each in (ours, theirs)]
    return (each for each in found if all((each.files[at], each.keys[at]) in steady[at] for at in (0, 1)))


def _written_by(tape: ResultTape) -> list[Written]:
    return [Written(_STDOUT, tape.printed), Written(_STDERR, tape.logged), *tape.written]


def _contents(tape: ResultTape) -> Iterator[tuple[int, object, object]]:
    for file, written in enumerate(_written_by(tape)):
        yield from ((file, each.key, each.text) for each in printed.numbers_in(written.text))
        yield from ((file, at, each.sums.tobytes()) for at, each in enumerate(written.arrays))
        yield file, None, written.checksum


def _counterparts(ours: list[Written], theirs: list[Written]) -> Iterator[tuple[int, int]]:
    """Files of the same path, then those of the same name, and then the others of each type in order."""
    left, others = list(range(len(ours))), list(range(len(theirs)))
    for key in (str, os.path.basename, lambda name: os.path.splitext(name)[1]):
        rivals: dict[str, list[int]] = {}
        for at in others:
            rivals.setdefault(key(theirs[at].name), []).append(at)
        pairs = {at: found.pop(0) for at in left if (found := rivals.get(key(ours[at].name)))}
        yield from pairs.items()
        left, others = [at for at in left if at not in pairs], sorted(set(others) - set(pairs.values()))
