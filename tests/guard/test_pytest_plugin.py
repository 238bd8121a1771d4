"""The installed plugin, in a pytest of its own."""

import re
import sys

from commands import call

TESTS = """
import pytest, torch

def bad():
    return torch.zeros(2).div(0).sum().item()

def test_plain():
    bad()

def test_masked():
    assert torch.zeros(2).masked_fill(torch.tensor([True, False]), -torch.inf).softmax(0).tolist() == [0, 1]

def test_without_tensors():
    pass

def test_failing_by_itself():
    assert bad() == 0

@pytest.mark.tensorsan
def test_marked():
    bad()

@pytest.mark.tensorsan(False)
def test_left_out():
    bad()

@pytest.mark.tensorsan(ignore=["test_them.py:5"])
def test_ignored():
    bad()
"""


def pytest_on(source, folder, *options):
    (folder / "test_them.py").write_text(source)
    # Without TorchScript too, whose classes then lack the methods that a trace wraps.
    done = call(sys.executable, "-m", "pytest", "--strict-markers", *options, cwd=folder, PYTORCH_JIT="0")
    return set(re.findall(r"^FAILED test_them.py::test_(\w+)", done.stdout, re.MULTILINE)), done


def test_flag_traces_every_test(tmp_path):
    failed, done = pytest_on(TESTS, tmp_path, "--tensorsan")
    assert failed == {"plain", "failing_by_itself", "marked"}
    assert len(re.findall(r"^  born +test_them.py:5", done.stdout, re.MULTILINE)) >= 3
    assert "did not check" not in done.stdout


def test_a_nan_of_jaxs_that_nothing_uses_gets_a_warning(tmp_path):
    source = "import jax\ndef test_jax(): jax.numpy.log(-1.0)\ndef test_idle(): pass\n"
    _, done = pytest_on(source, tmp_path, "--tensorsan")
    assert "2 passed" in done.stdout and done.stdout.count("PytestWarning: tensorsan") == 1
    assert "a NaN or Inf from log" in done.stdout and "did not check" not in done.stdout


def test_marker_traces_one(tmp_path):
    assert pytest_on(TESTS, tmp_path)[0] == {"failing_by_itself", "marked"}


def test_unused_plugin_loads_nothing(tmp_path):
    source = """import sys
def test_modules():
    loaded = {name for name in sys.modules if name.startswith(("tensorsan", "torch"))}
    assert loaded == {"tensorsan", "tensorsan._pytest_plugin"}
"""
    _, done = pytest_on(source, tmp_path)
    assert done.returncode == 0, done.stdout


WARNED = """
import pytest, torch

def embed(x):
    return x / x.norm(dim=-1, keepdim=True)

def test_shape():
    assert embed(torch.zeros(2, 4)).shape == (2, 4)

def test_caught():
    assert (-torch.ones(2)).sqrt().isnan().any()

@pytest.fixture
def elsewhere(monkeypatch):
    monkeypatch.chdir("/")

@pytest.mark.parametrize("again", range(2))
def test_suppressed(elsewhere, again):
    (-torch.ones(2)).log().tolist()
"""


def test_warnings_and_what_the_project_suppresses_are_shown(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.tensorsan]\nignore = ["test_them.py:19"]')
    _, done = pytest_on(WARNED, tmp_path, "--tensorsan", "-n", "1")
    assert "4 passed" in done.stdout and done.stdout.count("PytestWarning: tensorsan") == 2
    assert "a NaN or Inf from the division, test_them.py:5: division by zero, but it reached no symptom" in done.stdout
    assert "NaN from sqrt was caught by the program's own test, test_them.py:11" in done.stdout
    assert '2 times by "test_them.py:19": test_them.py:19, log' in done.stdout


def test_a_malformed_table_is_a_usage_error(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.tensorsan]\nignores = []")
    _, done = pytest_on("", tmp_path, "--tensorsan")
    assert done.returncode == 4
    assert f"{tmp_path}/pyproject.toml: [tool.tensorsan] has the unknown key 'ignores'" in done.stderr


HARMLESS = """
import torch

def test_unused():
    torch.zeros(2) / 0

def test_that_learns_nothing():
    model = torch.nn.Linear(64, 64).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    for _ in range(5):
        model(torch.randn(8, 64).bfloat16()).square().mean().backward()
        optimizer.step()
"""


def test_a_blanket_filter_does_not_make_its_warnings_errors(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings =\n    error\n    ignore:Module already imported\n")
    failed, done = pytest_on(HARMLESS, tmp_path, "--tensorsan")
    assert "tensorsan: Most of the update is lost to rounding" in done.stdout
    assert (failed, done.returncode) == (set(), 0) and "tensorsan: a NaN or Inf from the division" in done.stdout
