"""What the terminal report says."""

import sys
from dataclasses import replace

import pytest

from commands import call
from samples import FINDING, REPORT
from tensorsan._invocation import as_command
from tensorsan._render import plain_text
from tensorsan._render.phrases import damage
from tensorsan._report import Finding, Link, Origin, Report, Unchecked, Values


def text_of(verbose=False, **changes):
    return plain_text(Report(findings=(replace(FINDING, **changes),)), verbose)


@as_command()
def test_whole_report():
    assert plain_text(REPORT).splitlines() == [
        "NaN in the loss (train.py:11), born as Inf in block.6.wo",
        "",
        "  born       train.py:9   loss = model(**batch).loss",
        "             transformers/models/t5/modeling_t5.py:312   hidden = self.wo(hidden)",
        "             matrix product, forward, step 3, rank 1",
        "             3 of 1,024 float16 values are Inf, first at [0, 7]",
        "             9000 * 21.5 at [0, 7]",
        "  why        The product is too large for float16, which ends at 65,504. [overflow]",
        "  growth     300 at step 1, 9e+03 at step 2, inf at step 3",
        "  then       Inf * 0 = NaN (multiplication, block.7.norm), and 40 ops pass it on",
        "  seen       train.py:11   loss.backward()",
        "  uncertain  An extension may have written its input.",
        "  fix        Keep this layer in float32, or use bfloat16.",
        "  rerun      tensorsan run --sync train.py",
        "",
        "  unchecked  a compiled region: its insides cannot be seen",
        "  warning    a cast saturates, train.py:5",
        "  Ignored as harmless: 2 places (--verbose lists them).",
    ]


def test_verbose_adds_the_ignored_the_operands_and_the_stack():
    short, long = plain_text(REPORT), plain_text(REPORT, verbose=True)
    for detail in (
        "train.py:4, full, 12 times: a constant",
        "float16 [64, 512], finite, largest finite magnitude 21.5",
        "train.py:20 in <module>   main()",
        "torch/nn/modules/linear.py:134",
    ):
        assert detail in long
        assert detail not in short


@as_command()
def test_clean_report_is_one_line():
    assert plain_text(Report()) == "tensorsan: no finding."
    assert plain_text(Report(ignored=REPORT.ignored[:1])) == (
        "tensorsan: no finding. Ignored as harmless: 1 place (--verbose lists it)."
    )


@as_command()
def test_incomplete_report_does_not_read_as_clean():
    gaps = tuple(Unchecked(f"shard {number}", "missing") for number in range(20))
    lines = plain_text(Report(unchecked=gaps)).splitlines()
    assert lines[0] == "tensorsan: no finding, but not everything was checked."
    assert lines[-1].strip() == "and 12 more (--verbose lists them)"
    assert "shard 19: missing" in plain_text(Report(unchecked=gaps), verbose=True)


def test_finding_with_nothing_known_of_it_still_reads():
    text = plain_text(Report(findings=(Finding(Origin(), "unknown", "Why.", "How."),)))
    assert text.startswith("A non-finite value, born at an unknown place")
    assert "None" not in text


def test_library_line_is_shown_only_below_the_users():
    assert "torch/nn/modules/linear.py:134" in text_of(stack=(*FINDING.stack[:2], FINDING.stack[3]))
    assert "modeling_t5" not in text_of(stack=(FINDING.stack[2], FINDING.stack[1]))


def test_library_line_that_is_the_origins_is_shown_once():
    library = FINDING.stack[2]
    text = text_of(stack=(library,), origin=Origin(library.file, library.line), chain=())
    assert text.count(library.source) == 1


def test_symptom_on_the_last_links_line_is_shown_once():
    symptom = FINDING.symptom
    link = Link("absorbed", "absorbs it", file=symptom.file, line=symptom.line, source=symptom.source)
    assert text_of(chain=(link,), symptom=replace(symptom, step=FINDING.origin.step)).count(symptom.source) == 1


def test_birth_on_the_symptoms_own_line_is_placed_in_the_library():
    origin = Origin(FINDING.symptom.file, FINDING.symptom.line)
    assert "born as Inf at transformers/models/t5/modeling_t5.py:312\n" in text_of(origin=origin)
    assert "born as Inf at train.py:11\n" in text_of(origin=origin, stack=(*FINDING.stack[:2], FINDING.stack[3]))


def test_line_that_wrote_a_misused_value_is_named():
    wrote = Link("wrote", "-Inf was written", file="mask.py", line=4, source="fill(-inf)")
    assert "mask.py:4   fill(-inf)" in text_of(chain=(wrote, *FINDING.chain))


def test_long_chain_keeps_its_start_and_its_end():
    chain = tuple(Link("changed", f"change {number}.") for number in range(12))
    short = text_of(chain=chain)
    assert [number for number in range(12) if f"change {number}." in short] == [0, 1, 2, 3, 11]
    assert "7 more links" in short
    assert text_of(verbose=True, chain=chain).count("change ") == 12


def test_paths_are_shown_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "born at src/a.py:1" in text_of(origin=Origin(f"{tmp_path}/src/a.py", 1), values=None)
    assert f"born at {tmp_path}2/a.py:1" in text_of(origin=Origin(f"{tmp_path}2/a.py", 1), values=None)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (Values("float32", (), nan=1, first_bad=()), "its one float32 value is NaN"),
        (Values("float32", (4,), neginf=1, first_bad=(2,)), "1 of 4 float32 values is -Inf, at [2]"),
        (
            Values("float32", (4,), nan=3, posinf=1, first_bad=(0,)),
            "4 of 4 float32 values are non-finite (3 NaN, 1 Inf)",
        ),
        (Values("float32", (4,)), ""),
    ],
)
def test_damage(values, words):
    assert damage(values) == words


def test_headline_reads_well_with_mixed_values_in_a_numbered_module():
    values = Values("float16", (9,), nan=1, posinf=2, neginf=3)
    assert "born as NaN and Inf in module 0\n" in text_of(values=values, origin=replace(FINDING.origin, module="0"))


def test_names_stay_text():
    text = text_of(origin=replace(FINDING.origin, module="\x1b[2J[red]层\nfix \u202e\udce9"))
    assert r"\x1b[2J[red]层\nfix \u202e\udce9" in text


def test_spaces_and_joiners_of_other_scripts_are_kept():
    name = "a\u00a0b\u3000c\u200cd"
    assert name in text_of(origin=replace(FINDING.origin, module=name))


def test_plain_text_needs_no_rich(tmp_path):
    probe = """
import sys
from tensorsan import Report
from tensorsan._render import terminal
terminal.print_report(Report(), sys.stderr)
print("rich" in sys.modules)
"""
    assert call(sys.executable, "-c", probe, cwd=tmp_path).stdout == "False\n"
    assert call(sys.executable, "-c", probe, cwd=tmp_path, FORCE_COLOR="1").stdout == "True\n"


def test_each_entry_that_matched_has_a_line_and_verbose_lists_its_places():
    births = tuple(replace(birth, entry="*.py") for birth in REPORT.ignored)
    assert plain_text(Report(ignored=births)).splitlines() == [
        "tensorsan: no finding.",
        '  suppressed  13 times by "*.py": train.py:4, full, and 1 more place',
    ]
    assert plain_text(Report(ignored=births), verbose=True).splitlines()[1:] == [
        '  suppressed  12 times by "*.py": train.py:4, full',
        '  suppressed  1 time by "*.py": train.py:6, log',
    ]


def test_api_is_told_of_arguments_and_not_of_flags():
    report = replace(REPORT, findings=(replace(FINDING, rerun="--sync"),))
    assert "with sync=True" in plain_text(report) and "--" not in plain_text(report)
    with as_command():
        assert "under tensorsan run --sync" in plain_text(report)
