"""`[tool.tensorsan]` under `tensorsan run`, and what an exit status makes of a NaN that the program caught."""

import pytest

from commands import TENSORSAN, call, run
from onnx_source.graphs import saved

FAMILY = """
import subprocess
fault()
if len(sys.argv) == 1:
    os.chdir("/")
    subprocess.run([sys.executable, __file__, "child"], check=True)
"""
CAUGHT = """
y = (torch.rand(3) - 2).sqrt()
if y.isnan().any():
    {}
print(healthy())
"""


def test_the_table_reaches_every_process_and_an_idle_entry_is_named(tmp_path, write):
    (tmp_path / "pyproject.toml").write_text('[tool.tensorsan]\nignore = ["src/program.py:5", "program.py:5"]')
    write(FAMILY, "src/program.py")
    traced = run("--ignore", "encoder", "program.py", cwd=tmp_path / "src")
    assert (traced.status, traced.report.verdict) == (0, "clean")
    assert traced.stderr.splitlines()[1:] == [
        '  warning     --ignore "encoder" matched no NaN or Inf in this run',
        f'  warning     ignore "program.py:5" matched no NaN or Inf in this run, {tmp_path}/pyproject.toml',
        '  suppressed  2 times by "src/program.py:5": program.py:5, log',
    ]


def test_the_table_applies_to_a_model(tmp_path):
    model = saved(tmp_path, "g (float[4] x) => (float[4] y) { zero = Sub(x, x)  y = Div(zero, zero) }")
    (tmp_path / "pyproject.toml").write_text('[tool.tensorsan]\nignore = ["y", "zero"]')
    traced = run(model, cwd=tmp_path)
    assert traced.status == 0
    assert '1 time by "y": Div, y' in traced.stderr
    assert 'ignore "zero" matched no NaN or Inf' in traced.stderr


def test_a_malformed_table_is_refused_before_the_program_starts(tmp_path, write):
    (tmp_path / "pyproject.toml").write_text('[tool.tensorsan]\nignore = ["program.py:five"]')
    done = call(*TENSORSAN, "run", write("print('started')"), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"tensorsan: {tmp_path}/pyproject.toml: [tool.tensorsan] ignore: 'program.py:five'")


@pytest.mark.parametrize(("reaction", "status"), [("sys.exit(4)", 4), ("raise ValueError('diverged')", 1)])
def test_a_test_for_nan_that_ends_the_program_is_a_finding(tmp_path, write, reaction, status):
    traced = run(write(CAUGHT.format(reaction)), cwd=tmp_path)
    (finding,) = traced.report.findings
    assert (traced.status, traced.report.program_status) == (3, status)
    assert (finding.origin.op, finding.symptom.kind, finding.entry) == ("aten.sqrt", "test", "program.py:11")
    assert not traced.report.warnings


def test_a_test_for_nan_after_which_the_program_goes_on_is_a_warning(tmp_path, write):
    traced = run(write(CAUGHT.format("y = torch.zeros(3)")), cwd=tmp_path)
    assert (traced.status, traced.stdout, traced.report.verdict) == (0, "3.0\n", "clean")
    (note,) = traced.report.warnings
    assert (note.what, note.line) == ("NaN from sqrt was caught by the program's own test", 11)
