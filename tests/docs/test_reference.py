"""The docs name every cause, flag, variable and field that the code has, and nothing that it lacks."""

import dataclasses
import inspect
import pkgutil
import re
import runpy
import typing

import pytest
import typer

import tensorsan as ts
from docs.pages import PAGES, ROOT, each_page
from tensorsan._analyses import health, spike_findings
from tensorsan._analyses.blame.advice import CAUSES
from tensorsan._analyses.compare import outcome

COMMAND_PAGES = {
    "run": ("run.md", "onnx.md"),
    "compare": ("compare.md",),
    "show": ("run.md",),
    "scan": ("scan.md",),
    "headroom": ("headroom.md",),
    "explain": ("status.md",),
    "doctor": ("install.md",),
}
SOURCE = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src/tensorsan").rglob("*.py"))


def flags_of(command):
    app = typer.Typer(add_completion=False)
    app.command()(pkgutil.resolve_name(f"tensorsan._cli.{command}:{command}"))
    return {flag for each in typer.main.get_command(app).params for flag in each.opts if flag.startswith("-")}


def words_in(*names):
    return {word for name in names for span in PAGES[name].spans for word in span.code.split()}


def dataclasses_in(annotation):
    if dataclasses.is_dataclass(annotation):
        yield annotation
    fields = typing.get_type_hints(annotation).values() if dataclasses.is_dataclass(annotation) else ()
    for inner in (*fields, *typing.get_args(annotation)):
        yield from dataclasses_in(inner)


def test_the_format_tables_have_not_drifted():
    text = PAGES["formats.md"].text
    regenerated = runpy.run_path(str(ROOT / "scripts/format_tables.py"))["regenerated"]
    assert text == regenerated(text), "run `python scripts/format_tables.py`"


def test_the_causes_are_those_of_the_code():
    assert PAGES["causes.md"].first_cells == {
        *CAUSES,
        *health.CAUSES,
        *spike_findings.CAUSES,
        *outcome.CAUSES,
        "outside_model",
    }


def test_every_command_has_a_page():
    assert set(COMMAND_PAGES) == set(pkgutil.resolve_name("tensorsan._cli.app:_COMMANDS"))


@pytest.mark.parametrize("command", COMMAND_PAGES)
def test_every_flag_is_documented(command):
    assert flags_of(command) <= words_in(*COMMAND_PAGES[command])


@pytest.mark.parametrize("name", ["run.md", "compare.md", "onnx.md", "scan.md", "headroom.md"])
def test_every_flag_in_a_table_exists(name):
    (command,) = [command for command, names in COMMAND_PAGES.items() if name in names and command != "show"]
    assert {cell.split()[0] for cell in PAGES[name].first_cells if cell.startswith("--")} <= flags_of(command)


@each_page
def test_commands_that_are_only_named_exist_with_their_flags(page):
    for span in page.spans:
        if named := re.match(r"tensorsan (\w+)((?: -\S+)*)", span.code):
            assert named[1] in COMMAND_PAGES and set(named[2].split()) <= flags_of(named[1]), span.code


def test_the_variables_are_those_of_the_code():
    def variables(text):
        return set(re.findall(r"\bTENSORSAN_(?!TEST_)[A-Z_]+", text))

    assert variables("".join(page.text for page in PAGES.values())) == variables(SOURCE)


@pytest.mark.parametrize("part", dict.fromkeys(dataclasses_in(ts.Report)), ids=lambda part: part.__name__)
def test_every_field_of_the_report_is_documented(part):
    assert {field.name for field in dataclasses.fields(part)} <= words_in("report.md")


@each_page
def test_names_and_their_keywords_exist(page):
    for span in page.spans:
        for path, arguments in re.findall(r"\b(?:ts|tensorsan)\.((?:\w+\.)*\w+)(?:\((.*)\))?", span.code):
            named = pkgutil.resolve_name(f"tensorsan.{path}")
            if keywords := set(re.findall(r"(\w+)=", arguments)):
                assert keywords <= set(inspect.signature(named).parameters), span.code
