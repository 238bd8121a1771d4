"""Blame on a tape of plain data, with no framework."""

import math
import subprocess
import sys

import numpy as np
import pytest

import tensorsan as ts
from tensorsan._analyses.blame import advice, fixes
from tensorsan._analyses.blame.analysis import Blame
from tensorsan._analyses.growth import History
from tensorsan._census import Counts
from tensorsan._report import Frame
from tensorsan._trace.ops import rule_for
from tensorsan._trace.patterns import parse
from tensorsan._trace.places import SavedPlace, When
from tensorsan._trace.records import Op, Program, Use, UseKind
from tensorsan._trace.session import Session
from tensorsan._trace.values import DATA, Value

FORWARD = When("forward", 0)


def line(number):
    return SavedPlace((Frame("/project/model.py", number),), "encoder.block.3")


class Run:
    """A program whose results are written out by hand."""

    def __init__(self, **options):
        self.session, self.lines = Session(Blame(**options)), 0

    def op(self, name, result, *inputs, scalars=()):
        self.lines += 1
        array = np.array(result, np.float16)
        found = ts.census(array)
        first = -1 if found.finite else found.first_bad[0]
        counts = Counts(found.nan, found.posinf, found.neginf, found.zero, 0, found.at_max, found.max_abs, first)
        value = Value(ts.formats.get("float16"), array.shape, array.size, DATA, counts, line(self.lines))
        self.session.emit(Op(name, rule_for(name), value.place, FORWARD, inputs, [value], scalars))
        return value

    def findings(self, printed):
        self.session.emit(Use(UseKind.READ, [printed], "printed", line(99), FORWARD))
        self.session.emit(Program())
        return self.session.report().findings


def overflow_then_nan(run):
    x = run.op("randn", [300, 1])
    big = run.op("mul", [math.inf, 1], x, x)
    moved = run.op("neg", [-math.inf, -1], big)
    return run.op("tanh", [math.nan, 0], run.op("add", [math.nan, 0], big, moved))


def test_an_overflow_is_blamed_where_it_was_born_and_not_where_it_became_nan():
    run = Run()
    (finding,) = run.findings(overflow_then_nan(run))
    assert (finding.origin.line, finding.cause, finding.origin.module) == (2, "overflow", "encoder.block.3")
    assert [(link.line, link.what) for link in finding.chain] == [(2, "born as Inf"), (4, "Inf - Inf = NaN")]
    assert finding.chain[-1].skipped == 1


def test_a_sentinel_is_blamed_on_the_op_that_misuses_it():
    run = Run()
    masked = run.op("masked_fill", [-math.inf] * 2, run.op("randn", [1, 2]), scalars=[-math.inf])
    assert not run.findings(masked)
    (finding,) = run.findings(run.op("_softmax", [math.nan] * 2, masked))
    assert (finding.origin.line, finding.cause, finding.chain[0].line) == (3, "masked_row", 2)


def test_a_birth_without_a_symptom_is_only_listed():
    run = Run()
    cleaned = run.op("nan_to_num", [0, 1], run.op("sqrt", [math.nan, 1], run.op("randn", [-1, 1])))
    assert not run.findings(cleaned)
    assert [(item.line, item.reason) for item in run.session.report().ignored] == [
        (2, "domain error, but nan_to_num gave a finite result")
    ]


def test_the_chain_of_a_value_that_is_carried_for_ever_is_bounded():
    run = Run()
    value = overflow_then_nan(run)
    for _ in range(500):
        value = run.op("mm", [math.nan] * 2, value, value)
    (finding,) = run.findings(value)
    assert len(finding.chain) < 8
    assert sum(link.skipped + 1 for link in finding.chain) >= 500


@pytest.mark.parametrize(
    ("pattern", "fits"),
    [
        ("encoder", True),
        ("encoder.*.3", True),
        ("enc", False),
        ("model.py:7", True),
        (" ./model.py:7 ", True),
        ("project/model.py", True),
        ("model.py:8", False),
        ("del.py:7", False),
    ],
)
def test_ignore_patterns(pattern, fits):
    assert parse(pattern).matches(line(7)) is fits


@pytest.mark.parametrize("pattern", ["", "model.py:", ":3", "model.py:0", "model.py:x"])
def test_malformed_patterns(pattern):
    with pytest.raises(ValueError, match="no ignore pattern"):
        parse(pattern)


@pytest.mark.parametrize(
    ("magnitudes", "start"),
    [
        ([1.0] * 50 + [2.0**n for n in range(1, 20)], 49),
        ([1.0] * 50 + [1e6], None),
        ([0.01 * n for n in range(1, 400)], None),
        ([2.0**n for n in range(20)] + [1.0] * 5, None),
    ],
    ids=["diverges", "one jump", "slow growth", "recovered"],
)
def test_divergence(magnitudes, start):
    history = History("the loss", 100.0)
    for step, magnitude in enumerate(magnitudes):
        history.add(step, magnitude)
    growth = history.divergence()
    assert (growth.curve[0][0] if growth else None) == start


def test_every_fix_belongs_to_a_cause():
    assert {cause for causes, *_ in fixes.FIXES for cause in causes} <= advice.CAUSES.keys()
    assert len(advice.CAUSES) == 20


def test_blame_loads_no_framework():
    code = "import sys, tensorsan._analyses.blame.analysis; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
