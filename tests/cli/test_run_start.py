"""How `tensorsan run` starts a program, and what it refuses to start."""

import os
import sys

import pytest

from commands import TENSORSAN, call, run

SELF_PORTRAIT = """
import os, sys
print(sys.argv, sys.path, sys.flags, __name__, __file__, __spec__ and __spec__.name, input())
print(getattr(sys.modules.get("sitecustomize"), "__file__", None))
print([name for name in sys.modules if name.startswith(("tensorsan", "numpy", "torch"))])
"""


@pytest.mark.parametrize("words", [["app/__main__.py"], ["-m", "app"], ["app"]], ids=" ".join)
def test_program_starts_as_it_does_under_python(tmp_path, write, words):
    write(SELF_PORTRAIT, "app/__main__.py", prelude="")
    words = [*words, "--json", "two words", "--", "-m", "--help"]
    plain = call(sys.executable, *words, cwd=tmp_path, stdin="typed")
    assert "typed" in plain.stdout
    assert run(*words, cwd=tmp_path, stdin="typed").stdout == plain.stdout


def test_users_own_sitecustomize_still_runs(tmp_path, write):
    write("print('customized')", "site/sitecustomize.py", prelude="")
    program = write(SELF_PORTRAIT, prelude="")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    plain = call(sys.executable, program, cwd=tmp_path, stdin="x", PYTHONPATH=path)
    assert plain.stdout.startswith("customized")
    # The launcher is a Python process too.
    assert run(program, cwd=tmp_path, stdin="x", PYTHONPATH=path).stdout == "customized\n" + plain.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to run"),
        (["absent.py"], "cannot run absent.py: no such file"),
        (["absent-command"], "cannot run absent-command: no such file or command"),
        (["-m", "absent.train"], "has no module named 'absent'"),
        (["."], "a folder with no __main__.py"),
        (["report.json"], "neither a .py file nor a command"),
        (["SEED=1", "python", "program.py"], "set variables in front of `tensorsan`"),
        (["--json", "absent/report.json", "program.py"], "cannot write the report to absent/report.json: No such file"),
        (["--json", ".", "program.py"], "cannot write the report to .: Is a directory"),
        (["--json", "program.py", "true"], "will not write the report to program.py"),
        (["--ignore", "program.py:ten", "program.py"], "program.py:ten"),
    ],
)
def test_bad_call_gets_one_line_and_touches_nothing(tmp_path, write, arguments, message):
    write("print('started')", prelude="")
    (tmp_path / "report.json").write_text("earlier")
    done = call(*TENSORSAN, "run", "--json", "report.json", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert message in line
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files == {"program.py": "print('started')", "report.json": "earlier"}


@pytest.mark.parametrize(("source", "why"), [("pass", "never imported PyTorch"), ("import torch", "ran no op")])
def test_program_with_nothing_to_trace_is_not_clean(tmp_path, write, source, why):
    traced = run(write(source, prelude=""), cwd=tmp_path)
    assert (traced.status, traced.report.verdict, traced.report.program_status) == (2, "incomplete", 0)
    assert len(traced.report.unchecked) == 1
    assert why in traced.stderr


@pytest.mark.parametrize("prelude", ["", "import torch; torch.ones(2).sum()\n"], ids=["early", "late"])
def test_crash_keeps_its_traceback_and_status(tmp_path, write, prelude):
    program = write("{}['key']", prelude=prelude)
    plain, traced = call(sys.executable, program, cwd=tmp_path), run(program, cwd=tmp_path)
    assert traced.status == traced.report.program_status == 1
    assert traced.stderr.startswith(plain.stderr + "tensorsan: no finding before the program ended with its own status")


def test_report_that_cannot_be_saved_at_the_end_is_still_printed(tmp_path, write):
    (tmp_path / "out").mkdir()
    program = write("os.rename('out', 'moved'); fault()")
    done = call(*TENSORSAN, "run", "--json", "out/report.json", program, cwd=tmp_path)
    assert done.returncode == 3
    assert "program.py:5" in done.stderr
    assert "cannot write the report to out/report.json" in done.stderr


def test_program_may_load_the_tracer_before_pytorch(tmp_path, write):
    write("fault()", "rest.py")
    traced = run(write("import tensorsan._tracers.torch, rest", prelude=""), cwd=tmp_path)
    assert (traced.status, traced.report.unchecked) == (3, ())
