"""What the terminal and the page say of a comparison."""

import math
import re
from dataclasses import replace

import pytest

from commands import TENSORSAN, call
from samples import COMPARISON, DIFFERENCE, FINDING, REPORT, SCORES
from tensorsan._render import headline, phrases, plain_text
from tensorsan._render.html import html_page
from tensorsan._render.html.errors import error_curve
from tensorsan._report import Ignored, Report
from tensorsan._report.comparison import Compared, Comparison, ErrorAt

ROUNDING = Report(comparison=Comparison("float32", 2, (Compared("loss", 1, 3e-7), Compared("update", 6, 0.004))))


def test_a_finding_reads_from_the_origin_to_the_fix():
    assert plain_text(COMPARISON).splitlines() == [
        "The printed value is 21% off the reference (port.py:41), starting in block.1.attn",
        "",
        "  origin     port.py:40   logits = model(ids)",
        "             transformers/models/t5/modeling_t5.py:15   scores = scores / width",
        "             division, forward",
        "  why        From equal scores, the two programs compute different values. [different_computation]",
        "  agreed     port.py:14   scores = q @ k.mT",
        "               matrix product in block.1.attn, float32 [2, 8, 8], 3e-07 off",
        "  program    transformers/models/t5/modeling_t5.py:15   scores = scores / width",
        "               division in block.1.attn, float32 [2, 8, 8], 75% off",
        "  reference  node /block.1/attn/Sqrt",
        "               Sqrt, float32",
        "             node /block.1/attn/Div",
        "               Div, float32 [2, 8, 8], 75% off",
        "  differs    The program's values are 0.25 times the reference's.",
        "  proof      With both sides in float64, the error stays at 21%.",
        "  seen       port.py:41   print(logits)",
        "  fix        Make this line compute what the reference's does.",
        '  allow      ignore = ["port.py:40"]  # under [tool.tensorsan] in pyproject.toml',
        "",
        "  against    python reference.py (4 runs in all)",
        "  error      21%    in the output",
        "             3e-07  in the gradients, of all weights together",
        "             0.4%   at worst with both sides in float64",
        "  near tie   port.py:22   chosen = gates.topk(2)",
        "               topk in block.0.router",
        "             Rounding first flipped this choice. The errors above are with the same choices.",
        "             With each run's own choices, the error is 34%.",
        "  cost       the float64 shadow held 3.15 MB and ran for 12 s, beside 1.5 s for the traced run without it",
    ]


def test_without_a_module_it_starts_at_a_line():
    finding = replace(DIFFERENCE, origin=replace(DIFFERENCE.origin, module=None))
    assert headline(finding).endswith("starting at port.py:40")
    assert "born" not in html_page(COMPARISON).partition("<main>")[2]


def test_a_nan_beside_a_difference_reads_as_under_run():
    text = plain_text(replace(COMPARISON, findings=(FINDING, DIFFERENCE)))
    assert text.startswith("[1/2] NaN in the loss (train.py:11), born as Inf in block.6.wo\n\n  born ")
    assert "[2/2] The printed value" in text


def test_a_clean_report_gives_the_size_of_the_rounding():
    assert plain_text(ROUNDING).splitlines() == [
        "tensorsan: only rounding. The results differ by at most 0.4%.",
        "",
        "  against  the same program in float32 (2 runs in all)",
        "  error    3e-07  in the loss",
        "           0.4%   in the weight updates, of all weights together",
    ]
    identical = Report(comparison=Comparison("itself", 2, (Compared("value", 1, 0.0),), identical=True))
    assert plain_text(identical).startswith("tensorsan: the results are the same to the bit.")


@pytest.mark.parametrize(
    "change",
    [
        {"unchecked": REPORT.unchecked},
        {"program_status": 1},
        {"ignored": (Ignored("port.py", 4, "aten.sum", "suppressed", entry="port.py:4"),)},
        {"comparison": Comparison("float32", 2)},
    ],
    ids=["unchecked", "failed", "suppressed", "no outputs"],
)
def test_only_a_whole_comparison_is_called_rounding(change):
    report = replace(ROUNDING, **change)
    for text in (plain_text(report), html_page(report)):
        assert "only rounding" not in text.lower()
        assert all(part.why in text for part in report.unchecked)


def test_a_refused_comparison_does_not_open_with_no_finding():
    report = Report(comparison=Comparison("python reference.py", 1), unchecked=REPORT.unchecked)
    assert plain_text(report).startswith("tensorsan: the runs could not be compared.")


def test_one_blamed_line_is_shown_once():
    finding = replace(DIFFERENCE, difference=replace(DIFFERENCE.difference, agreed=(), reference=()))
    assert plain_text(replace(COMPARISON, findings=(finding,))).count("scores / width") == 1


def test_a_long_stretch_keeps_its_ends_unless_verbose():
    stretch = tuple(replace(SCORES, file="long.py", line=line) for line in range(1, 21) for _ in range(2))
    report = replace(
        COMPARISON, findings=(replace(DIFFERENCE, difference=replace(DIFFERENCE.difference, program=stretch)),)
    )
    assert re.findall(r"long\.py:(\d+)", plain_text(report)) == ["1", "15", "16", "17", "18", "19", "20"]
    assert "... 13 more lines" in plain_text(report)
    assert len(re.findall(r"long\.py", plain_text(report, verbose=True))) == 20


def test_errors_are_spelled_by_their_size():
    errors = [0, 3.2e-7, 9e-4, 0.00099, 0.004, 0.0214, 0.0999, 0.21, 12.5, 3e5, math.inf]
    spelled = ["0", "3e-07", "9e-04", "0.099%", "0.4%", "2.1%", "10%", "21%", "1,250%", "3e+07%", "not finite"]
    assert [phrases.error(error) for error in errors] == spelled


def test_a_long_curve_keeps_its_origin_and_its_one_large_error():
    curve = [ErrorAt(at, 0.5 if at == 7001 else 1e-7, 1e-6, is_origin=at == 1234) for at in range(10_000)]
    drawn = error_curve(curve)
    assert len(drawn.points) <= 400
    assert [round(point.x * 9999) for point in drawn.origins] == [1234]
    assert [round(point.x * 9999) for point in drawn.points if point.tone == "nan"] == [7001]


def test_the_page_says_that_the_curve_is_widened_and_keeps_magnitudes_for_a_nan():
    report = replace(COMPARISON, magnitudes=REPORT.magnitudes)
    assert "along the program, with both sides in float64" in html_page(report)
    assert "by layer and step" not in html_page(report)
    assert "by layer and step" in html_page(replace(report, findings=(FINDING,)))


def test_a_saved_comparison_is_shown_again(tmp_path):
    COMPARISON.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == COMPARISON
    shown = call(*TENSORSAN, "show", "report.json", cwd=tmp_path)
    assert "starting in block.1.attn" in shown.stdout


def test_secrets_leave_every_new_field():
    secret = "--api-key hunter2hunter2"
    result = replace(SCORES, source='login(password="hunter2hunter2")')
    difference = replace(DIFFERENCE.difference, agreed=(result,), program=(result,), reference=(result,))
    curve = (ErrorAt(0, 0, 0, secret), ErrorAt(1, 0, 0, secret))
    report = Report(
        findings=(replace(DIFFERENCE, difference=replace(difference, how=secret, proof=secret)),),
        comparison=replace(COMPARISON.comparison, against=f"python reference.py {secret}", flip=result, curve=curve),
    )
    assert "hunter2" not in report.to_json() + html_page(report)
