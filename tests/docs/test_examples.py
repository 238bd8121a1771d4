"""Every example of the README and of docs/ runs, and prints what the page shows.

A `python` block is a program, or a doctest if it starts with >>>. An `sh` block has a command a line. A `text` block
after either is its output, where `...` stands for anything. `tensorsan` commands in running text are run too. A
comment above a block, `<!-- not run: REASON -->` or `<!-- needs a GPU -->`, makes an exception.
"""

import doctest
import functools
import glob
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import tensorsan as ts
from commands import TENSORSAN, call
from docs.pages import PAGES
from docs.stand_in_files import provide_files
from docs.stand_in_names import provide_names
from tensorsan._cli import main

COMMANDS_NOT_RUN = {
    r"(\S*python\S* -m )?(pip|venv|build|cibuildwheel)|pipx|git|cd|source": "tests/install installs the package",
    r"make|pytest|\.ci/run": "it would run these tests again",
    r"python benchmarks/\S+": "benchmarks take minutes, and many need a GPU",
    r"python scripts/format_tables\.py": "it rewrites a page; test_reference.py compares its result with that page",
    r"python scripts/status_tables\.py": "it rewrites the table of codes; tests/status walks the bindings",
}
BLOCKS = [block for page in PAGES.values() for block in page.blocks]
# A command with an operand. Without one, or with a placeholder, it is only being named.
INLINE_COMMANDS = [
    span
    for page in PAGES.values()
    for span in page.spans
    if re.match(r"tensorsan (doctor|\w+ (\S+ )*[^-\s])", span.code) and not re.search(r"\.\.\.| [A-Z]+\b", span.code)
]


def each(language):
    chosen = [block for block in BLOCKS if block.language == language and not block.note.startswith("not run: ")]
    marks = {"needs a GPU": pytest.mark.gpu}
    cases = [pytest.param(block, id=str(block), marks=marks.get(block.note, ())) for block in chosen]
    return pytest.mark.parametrize("block", cases)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def matches(shown, printed):
    """Lines may be wrapped anew. The last digits of an error in percent differ between processors."""
    percent = re.compile(r"\d+\.\d+(?=%)")
    numbers = [[float(each) for each in percent.findall(text)] for text in (shown, printed)]
    if numbers[0] == pytest.approx(numbers[1], rel=0.1):
        shown, printed = percent.sub("", shown), percent.sub("", printed)
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)


def compare(block, printed):
    if block.output is not None and not matches(block.output, printed):
        pytest.fail(f"{block} shows\n\n{block.output}\nbut it prints\n\n{printed}", pytrace=False)


@functools.cache
def in_a_shell(line):
    script = f'tensorsan() {{ {shlex.join(TENSORSAN)} "$@"; }}; {line}'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = call("sh", "-c", script, cwd=Path.cwd(), PATH=path)
    # Under `run` and `compare`, stdout is the program's own.
    return done.returncode, done.stderr if line.startswith(("tensorsan run", "tensorsan compare")) else done.stdout


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run(line):
        """Return the exit status and the output. Only a pipe or a traced program needs processes of its own."""
        provide_files(line)
        words = shlex.split(line, comments=True)
        if words[0] != "tensorsan" or "|" in words or (words[1] in ("run", "compare") and ".onnx" not in line):
            return in_a_shell(line.partition(" #")[0].strip())
        unquoted = [word for word in words if "*" in word and word in line.split()]
        expanded = [sorted(glob.glob(word)) if word in unquoted else [word] for word in words]
        monkeypatch.setattr(sys, "argv", [word for group in expanded for word in group])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


@each("sh")
def test_commands(block, run_command):
    lines = [line for line in block.code.replace("\\\n", " ").splitlines() if line and not line.startswith("#")]
    printed = ""
    for line in lines:
        if any(re.match(rf"(\w+=\S+ )*({start})(\s|$)", line) for start in COMMANDS_NOT_RUN):
            continue
        assert "tensorsan" in line, f"{block}: `{line}` is neither run nor listed in COMMANDS_NOT_RUN"
        status, printed = run_command(line)
        assert status in (0, 3) or block.output, f"{block}: `{line}` exits with {status}\n{printed}"
    compare(block, printed)


@pytest.mark.parametrize("span", INLINE_COMMANDS, ids=str)
def test_command_in_the_text(span, run_command):
    status, printed = run_command(span.code)
    assert status in (0, 3), f"{span}: `{span.code}` exits with {status}\n{printed}"


def run_session(block):
    session = doctest.DocTestParser().get_doctest(block.code, {}, str(block), block.page, block.line)
    session.globs.update(provide_names(block.page, "".join(example.source for example in session.examples)))
    return doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session)


@each("python")
def test_python(block, capsys, caplog):
    provide_files(" ".join(re.findall(r'"(.*?)"', block.code)))
    script = Path("example.py").absolute()
    script.write_text(block.code)
    if block.code.startswith(">>>"):
        assert not run_session(block).failed, capsys.readouterr().out
    elif block.note == "needs a GPU":
        # In a process of its own, since a GPU's error would outlive the test.
        done = call(sys.executable, script, cwd=script.parent)
        assert done.returncode == 0 or block.output, done.stderr
        compare(block, done.stdout + re.sub(r"(?s).*\ntensorsan\.[\w.]*?(?=\w+: )", "", done.stderr))
    else:
        try:
            runpy.run_path(str(script), provide_names(block.page, block.code))
        except ts.TensorsanError as error:
            if block.output is None:
                raise
            print(f"{type(error).__name__}: {error}")
        compare(block, capsys.readouterr().out or "".join(f"{message}\n" for message in caplog.messages))


def test_every_other_block_says_why_it_is_not_run():
    others = [block for block in BLOCKS if block.language not in ("python", "sh")]
    assert not [str(block) for block in others if not re.match(r"not run: \w", block.note)]


@pytest.mark.parametrize(
    ("shown", "same"),
    [
        ("line 24,\n  0.178% off", True),
        ("line 24, 0.181% off", True),
        ("...\n0.178% off", True),
        ("line 25, 0.178% off", False),
        ("line 24, 0.278% off", False),
        ("line 24,", False),
    ],
)
def test_what_counts_as_the_same_output(shown, same):
    assert matches(shown, "line 24, 0.178% off\n") is same
