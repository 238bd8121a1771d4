"""Unchanged JAX scripts under `tensorsan run` and pytest. sweep_programs.py runs them all."""

import sys

import pytest

from commands import call, run
from jax_source.program_runs import FOLDER, answer_of, named_by, output_of, traced


def test_run_stops_at_the_read_and_loads_no_pytorch(tmp_path):
    script = FOLDER / "fault_eager_constant_column.py"
    program = f"import runpy, sys\ntry: runpy.run_path({str(script)!r})\nfinally: print('torch' in sys.modules)"
    done = run(sys.executable, "-c", program, cwd=tmp_path)
    assert (done.status, done.stdout, done.report.unchecked) == (3, "False\n", ())
    assert named_by(done.report) == [answer_of(script)]


def test_pytest_needs_no_pytorch(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "sys.modules['torch'] = None\n"
        "def test_bad():\n"
        "    import jax.numpy as jnp\n"
        "    print(jnp.log(-1.0))\n"
        "def test_mask():\n"
        "    import jax.numpy as jnp\n"
        "    print(jnp.array(-jnp.inf))\n"
    )
    words = sys.executable, "-m", "pytest", "-p", "tensorsan._pytest_plugin", "--tensorsan"
    done = call(*words, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 failed, 1 passed in" in done.stdout and "born as NaN at test_it.py:5" in done.stdout


@pytest.mark.parametrize("name", ["fault_nnx_norm_at_zero", "fault_optax_where_gradient"])
def test_fault_is_named_at_its_line(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = FOLDER / f"{name}.py"
    assert named_by(traced(script)[0]) == [answer_of(script)]


@pytest.mark.parametrize("name", ["healthy_dynamic_loss_scale", "healthy_best_loss_sentinel"])
def test_healthy_script_is_clean_and_prints_the_same(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report, printed = traced(FOLDER / f"{name}.py")
    assert (report.verdict, printed) == ("clean", output_of(FOLDER / f"{name}.py"))
