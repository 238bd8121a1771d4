"""The entry that a finding prints suppresses that finding, and no other."""

import json
import runpy
import textwrap
import tomllib

import numpy as np
import onnx
import pytest

import tensorsan as ts
from onnx_source.graphs import half, saved

PRELUDE = """\
import numpy as np, torch
w = torch.ones(3, requires_grad=True)
optimizer = torch.optim.Adam([w])
def train(loss):
    loss.backward()
    optimizer.step()
    print(loss.item(), w.tolist())
"""
FIRST = PRELUDE.count("\n") + 1
# Each with its cause, and its entry if that is not the first line.
PROGRAMS = {
    "a NaN that is read": ("y = (-w).log()\nprint((y * 2).sum().item())", "domain_error"),
    "a NaN in the loss": ("y = (-w).log()\ntrain((y * w).mean())", "domain_error"),
    "an Inf that becomes NaN": ("y = (w * 1000).exp()\ntrain((y - y).sum())", "overflow"),
    "a derivative": ("y = (w - 1).sqrt()\ntrain(y.sum())", "singular_derivative"),
    "a masked row": (
        "y = w.masked_fill(w > 0, -torch.inf)\np = y.softmax(0)\ntrain((p * w).sum())",
        "masked_row",
        f"src/program.py:{FIRST + 1}",
    ),
    "a mask that is summed": (
        "y = w.masked_fill(torch.arange(3) > 1, -torch.inf)\nloss = y.sum()\ntrain(loss)",
        "misused_sentinel",
        f"src/program.py:{FIRST + 1}",
    ),
    "an input": ("x = torch.from_numpy(np.float32([1, np.nan, 2]))\ntrain((x * w).sum())", "bad_input"),
    "a learning rate": (
        "torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float('nan'))\ntrain(w.sum())",
        "bad_input",
    ),
    "a module": (
        """
        model = torch.nn.Sequential()
        model.head = torch.nn.Linear(3, 1)
        torch.nn.init.constant_(model.head.weight, 3e38)
        train(model(w.detach()).sum())
        """,
        "overflow",
        "head",
    ),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    (tmp_path / "pyproject.toml").write_text("[tool.tensorsan]\n")
    monkeypatch.chdir(tmp_path / "src")
    return tmp_path


def traced(project, source, **options):
    program = project / "src" / "program.py"
    program.write_text(PRELUDE + textwrap.dedent(source))
    with ts.trace(on_fault="record", **options) as trace:
        runpy.run_path(str(program))
    return trace.report


def ignore(project, *entries):
    (project / "pyproject.toml").write_text(f"[tool.tensorsan]\nignore = {json.dumps(entries)}")


def follow(project, report):
    """Paste the line that the only finding prints, and return its entry."""
    (line,) = (line.removeprefix("  allow") for line in str(report).splitlines() if line.startswith("  allow "))
    (project / "pyproject.toml").write_text(f"[tool.tensorsan]\n{line}\n")
    return tomllib.loads(line)["ignore"][0]


def suppressed(report):
    return {birth.entry for birth in report.ignored if birth.entry}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_printed_entry_suppresses_its_finding(project, name):
    source, cause, expected, *_ = *PROGRAMS[name], f"src/program.py:{FIRST}"
    report = traced(project, source)
    assert [finding.cause for finding in report.findings] == [cause]
    assert follow(project, report) == expected
    report = traced(project, source)
    assert (report.verdict, report.warnings, suppressed(report)) == ("clean", (), {expected}), report
    assert f' by "{expected}": ' in str(report)
    assert ts.Report.from_json(report.to_json()) == report


@pytest.mark.parametrize("other", ["(w - 2).sqrt()", "(w * 1000).exp()"])
@pytest.mark.parametrize("both", ["torch.cat([y, z])", "y + z"])
def test_a_suppressed_value_hides_no_other(project, other, both):
    ignore(project, f"src/program.py:{FIRST}")
    report = traced(project, f"y = (w - torch.tensor([2, 0, 0])).log()\nz = {other}\ntrain(({both}).sum())")
    assert [finding.origin.line for finding in report.findings] == [FIRST + 1]


def test_the_line_that_writes_a_mask_does_not_suppress_its_misuse(project):
    ignore(project, f"src/program.py:{FIRST}")
    assert [each.cause for each in traced(project, PROGRAMS["a masked row"][0]).findings] == ["masked_row"]


def test_the_table_and_the_argument_add_up_and_each_is_counted(project):
    ignore(project, f"src/program.py:{FIRST + 1}")
    source = "for _ in range(3):\n    print((-w).log())\nprint((-w).sqrt())"
    report = traced(project, source, ignore=f"program.py:{FIRST + 2}")
    assert str(report).splitlines() == [
        "tensorsan: no finding.",
        f'  suppressed  3 times by "src/program.py:{FIRST + 1}": program.py:{FIRST + 1}, log',
        f'  suppressed  1 time by "program.py:{FIRST + 2}": program.py:{FIRST + 2}, sqrt',
    ]


@pytest.mark.parametrize(
    ("x", "expected"), [(half(1, 300), "dense/Mul[:]0"), (half(1, np.nan), "the input x")], ids=["node", "input"]
)
def test_an_onnx_model(project, x, expected):
    path = saved(project, "g (float16[n] x) => (float16[n] y) { square = Mul(x, x)  y = Div(square, square) }")
    model = onnx.load(path)
    model.graph.node[0].name = "dense/Mul:0"
    onnx.save(model, path)
    assert follow(project, ts.locate(path, (x,))) == expected
    report = ts.locate(path, (x,))
    assert (report.verdict, suppressed(report)) == ("clean", {expected})


@pytest.mark.parametrize("x", [-1.0, np.nan], ids=["birth", "input"])
def test_a_jax_function(project, x):
    import jax.numpy as jnp

    def program(x):
        return jnp.log(x).sum()

    arguments = (jnp.array([1.0, x]),)
    reports = []
    for _ in range(2):
        reports.append(ts.locate(program, arguments))
        if reports[-1].findings:
            follow(project, reports[-1])
    assert [report.verdict for report in reports] == ["findings", "clean"]
    assert suppressed(reports[1]) == {reports[0].findings[0].entry}
