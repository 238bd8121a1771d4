"""What works with no extra."""

import json

import pytest

from install.environments import PYPROJECT
from install.samples import NEED_NO_EXTRA


@pytest.mark.parametrize("name", NEED_NO_EXTRA)
def test_scan_and_show(bare, files, tmp_path, name):
    scanned = bare.call("tensorsan", "scan", files / name, "--json", "report.json", cwd=tmp_path)
    assert (scanned.returncode, scanned.stderr) == (3, "")
    report = json.loads((tmp_path / "report.json").read_text())
    assert [(row["name"], row["nan"], row["first_bad"]) for row in report["tensors"]] == [("w", 1, [1, 0])]
    shown = bare.call("tensorsan", "show", "report.json", cwd=tmp_path)
    assert "[1, 0]" in shown.stdout and not shown.stderr


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [
        ("scan w.safetensors", 3, "[1, 0]"),
        ("explain cudaErrorIllegalAddress", 0, "700"),
        ("doctor", 0, "self-test passed"),
        ("--version", 0, PYPROJECT["project"]["version"]),
        ("--help", 0, "headroom"),
        ("scan --no-such-option", 2, "--no-such-option"),
        ("run", 2, "tensorsan run"),
        ("show", 2, "Missing argument"),
        *((f"{name} --help", 0, f"tensorsan {name}") for name in ("run", "scan", "headroom", "explain", "show")),
    ],
)
def test_command(bare, files, command, status, text):
    done = bare.call("tensorsan", *command.split(), cwd=files)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    assert text in (done.stderr if status == 2 else done.stdout)


CHECK = """
import sys, ml_dtypes, numpy as np, tensorsan as ts, tensorsan.integrations, tensorsan.tensorrt

assert ts.__file__.startswith(sys.prefix)
assert all(getattr(ts, name) for name in ts.__all__)
assert ts.scan("w.pt").verdict == "findings"
try:
    ts.check({"w": np.array([1, np.nan], ml_dtypes.bfloat16)})
except ts.NumericsError as error:
    print(error.report.findings[0].values.first_bad)
"""


def test_check_and_every_public_name(bare, files):
    done = bare.call("python", "-c", CHECK, cwd=files)
    assert (done.stdout, done.stderr) == ("(1,)\n", "")
