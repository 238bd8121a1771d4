"""Finding and reading `[tool.tensorsan]`, and the entry that names an origin."""

import tomllib

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tensorsan as ts
from tensorsan._analyses.blame.entries import with_entry
from tensorsan._render import plain_text
from tensorsan._report import Finding, Frame, Origin, Report
from tensorsan._trace import patterns
from tensorsan._trace.places import SavedPlace
from tensorsan._trace.project import Project, find

TABLE = '[tool.tensorsan]\nignore = [\n  "a.py:3",  # café\n]\n'
PROJECT = Project("/home/a [b]/project")


@pytest.mark.parametrize(
    "text", [TABLE, "\ufeff" + TABLE, TABLE.replace("\n", "\r\n"), "tool.tensorsan.ignore = ['a.py:3']"]
)
def test_the_table_is_read_as_editors_save_it(tmp_path, text):
    (tmp_path / "pyproject.toml").write_bytes(text.encode())
    assert find(tmp_path) == Project(str(tmp_path), ("a.py:3",))


def test_the_nearest_file_with_the_table_wins(tmp_path):
    start = tmp_path / "package" / "template" / "tests"
    start.mkdir(parents=True)
    assert find(start) == Project(str(start))
    (tmp_path / "package" / "pyproject.toml").write_text("[project]\ndependencies = ['tensorsan']")
    assert find(start) == Project(str(tmp_path / "package"))
    (start.parent / "pyproject.toml").write_text("{% not TOML %}")
    (tmp_path / "pyproject.toml").write_text(TABLE)
    assert find(start) == Project(str(tmp_path), ("a.py:3",))
    (start / "pyproject.toml").write_text("[tool.tensorsan]")
    assert find(start) == Project(str(start))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"[tool.tensorsan]\nignore = [a.py]", "not valid TOML.*line 2"),
        (TABLE.encode("utf-16"), "save it as UTF-8"),
        (TABLE.encode("cp1252"), "save it as UTF-8"),
        (b"[tool]\ntensorsan = 3", "write a table"),
        (b"[tensorsan]\nignore = []", r"name the table \[tool.tensorsan\]"),
        (b"[tools.tensorsan]\nignore = []", "name the table"),
        (b"[tool.TensorSan]\nignore = []", "name the table"),
        (b"[tool.tensorsan]\nignores = []", "unknown key 'ignores'"),
        (b"[tool.tensorsan]\nignore = 'a.py'", "list of strings"),
        (b"[tool.tensorsan]\nignore = [21]", "list of strings"),
        (b"[tool.tensorsan]\nignore = ['a.py:3-5']", "'a.py:3-5' is no ignore pattern"),
        (b"[tool.tensorsan]\nignore = ['']", "'' is no ignore pattern"),
    ],
)
def test_a_malformed_table_is_refused_with_its_file(tmp_path, monkeypatch, content, words):
    (tmp_path / "pyproject.toml").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    for call in (ts.trace, lambda: ts.locate(print)):
        with pytest.raises(ts.TensorsanError, match=words) as raised:
            call()
        assert str(tmp_path / "pyproject.toml") in str(raised.value)


def at(file, line=7):
    return SavedPlace((Frame(file, line),))


def printed_entry(origin, *stack):
    """The entry as a user would copy it from the terminal."""
    finding = with_entry(Finding(origin, "overflow", "", "", stack=stack), PROJECT)
    line = plain_text(Report(findings=(finding,))).partition("\n  allow ")[2]
    (entry,) = tomllib.loads(line.encode().decode())["ignore"]
    return entry


def test_a_file_pattern_starts_at_the_project(tmp_path):
    pattern = patterns.parse("src/model.py:7", PROJECT.folder)
    assert pattern.matches(at(f"{PROJECT.folder}/src/model.py"))
    assert not pattern.matches(at(f"{PROJECT.folder}/old/src/model.py"))
    assert not pattern.matches(at("/elsewhere/src/model.py"))
    assert patterns.parse("*/model.py", PROJECT.folder).matches(at(f"{PROJECT.folder}/old/src/model.py"))
    assert patterns.parse("../lib/a.py", PROJECT.folder).matches(at("/home/a [b]/lib/a.py"))
    (tmp_path / "project").mkdir()
    (tmp_path / "link").symlink_to("project")
    assert patterns.parse("a.py", str(tmp_path / "project")).matches(at(f"{tmp_path}/link/a.py"))


def test_an_installed_file_is_named_from_its_package_on():
    installed = f"{PROJECT.folder}/.venv/lib/python3.11/site-packages"
    entry = printed_entry(
        Origin(),
        Frame(f"{PROJECT.folder}/train.py", 90),
        Frame(f"{installed}/transformers/loss.py", 7, user=False),
        Frame(f"{installed}/torch/nn/functional.py", 3000, user=False),
    )
    assert entry == "transformers/loss.py:7"
    assert patterns.parse(entry, "/ci").matches(at("/usr/lib/python3/dist-packages/transformers/loss.py"))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.text(" \t\n\"'\\[]!*?:.#-py1é\x7f\u202e\udcff😀", min_size=1, max_size=8))
@example("dense/BiasAdd:0")
@example("onnx::Add_3")
@example("a:b.py")
def test_any_name_gives_valid_toml_that_matches_it(name):
    file = f"{PROJECT.folder}/{name}x/{name}x"
    pattern = patterns.parse(printed_entry(Origin(), Frame(file, 7)), PROJECT.folder)
    assert pattern.matches(at(file))
    assert not pattern.matches(at(file, 8))
    assert not pattern.matches(at(f"{PROJECT.folder}/other/other"))
    node = at("model.py")
    node.node = name
    assert patterns.parse(printed_entry(Origin(node=name)), PROJECT.folder).matches(node)
