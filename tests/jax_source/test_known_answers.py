"""Each program's one fault is found at its line, and none of its decoys."""

import re

import jax
import pytest

import tensorsan as ts
from jax_source import programs
from jax_source.programs import FAULTS
from tensorsan._analyses.blame import advice
from tensorsan._render import plain_text


@pytest.mark.parametrize("form", ["jitted, on NumPy arrays", "eager, on JAX arrays"])
@pytest.mark.parametrize("name", FAULTS)
def test_the_origin(name, form):
    answer = FAULTS[name]
    function, args = answer.build()
    if form.startswith("eager"):
        function, args = function.__wrapped__, jax.device_put(args)
    report = ts.locate(function, args)
    (finding,) = report.findings
    origin = finding.origin
    assert (origin.file, origin.line) == (programs.__file__, answer.line)
    assert (finding.cause, origin.phase, origin.op) == (answer.cause, answer.phase, answer.op or origin.op)
    assert not report.unchecked
    assert not re.search(r"torch|aten|masked_fill|clamp\(|GradScaler|autocast|--eager", plain_text(report))
    assert ts.Report.from_json(report.to_json()).findings[0].origin == origin


def finding_in(name):
    return ts.locate(*FAULTS[name].build()).findings[0]


def test_a_birth_in_a_loop_has_its_iteration_and_its_damage():
    finding = finding_in("recurrence_explodes_in_a_scan")
    assert re.fullmatch(r"exp\(640\.5\d*\) at \[2\], in iteration 2 of the loop", finding.evidence)
    assert finding.damage.cells == ((0.0, 0.0, 1.0, 0.0),)


def test_a_masked_row_names_the_line_that_wrote_the_mask():
    wrote = finding_in("attention_over_left_padding").chain[0]
    assert (wrote.role, "CAUSAL & keep" in wrote.source) == ("wrote", True)


def test_bad_input_is_named_by_its_path():
    assert finding_in("missing_feature_beside_missing_labels").origin.tensor == "batch['features']"


def test_the_operands_shown_for_a_nan_are_those_of_a_nan():
    assert finding_in("scale_too_large_for_float16").chain[1].what == "0 * Inf at [0, 1] gives NaN"


def test_every_fix_for_jax_belongs_to_a_cause():
    from tensorsan._analyses.blame.jax_advice import FIXES

    assert {cause for causes, *_ in FIXES for cause in causes} <= advice.CAUSES.keys()
