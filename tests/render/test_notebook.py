"""Cells in a real Jupyter kernel."""

import re
import sys

import pytest
from jupyter_client import KernelManager

from commands import PATIENCE


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.start_kernel(cwd=folder)
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(PATIENCE)

    def run(code):
        """The cell's number, whether it succeeded, and all that it showed."""
        shown = []

        def collect(message):
            content = message["content"]
            shown.extend([content.get("text", ""), *content.get("traceback", ()), *content.get("data", {}).values()])

        reply = client.execute_interactive(code, output_hook=collect, timeout=PATIENCE)["content"]
        return reply["execution_count"], reply["status"] == "ok", "\n".join(filter(None, shown))

    assert run("import torch, tensorsan as ts")[1]
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_finding_has_cell_numbers_and_stops_the_cell(cell):
    earlier, _, _ = cell("def spread(x):\n    return x.log()")
    number, succeeded, shown = cell("%%tensorsan\n\nx = spread(-torch.ones(2))\nprint(x.sum().item())\nprint('after')")
    assert not succeeded and "after" not in shown
    assert (
        shown.splitlines()[0]
        == f"NaN read as a Python number (Cell In[{number}]:4), born as NaN at Cell In[{earlier}]:2"
    )
    assert "return x.log()" in shown and not re.search(r"ipykernel_|\s--\w|pyproject|Traceback", shown)


def test_healthy_cell_keeps_its_variables_and_shows_its_value(cell):
    _, succeeded, shown = cell(
        "%%tensorsan sync=True\ny = torch.ones(3).masked_fill(torch.arange(3) > 1, -torch.inf)\n1 + 1"
    )
    assert succeeded and "tensorsan: no finding." in shown and shown.endswith("2") and "--" not in shown
    assert cell("y.softmax(0).tolist()")[2] == "[0.5, 0.5, 0.0]"


def test_annotations_of_a_cell_are_evaluated(cell):
    assert cell("%%tensorsan\ndef f(x: int): ...\nassert f.__annotations__['x'] is int")[1]


def test_page_and_guard_speak_of_cells_too(cell):
    number, _, shown = cell("ts.locate(lambda: torch.zeros(1).log())")
    assert f"Cell In[{number}]" in shown and "a notebook" in shown and "ipykernel_" not in shown
    number, _, shown = cell(
        "model = torch.nn.Linear(1, 1); optimizer = torch.optim.SGD(model.parameters()); ts.guard(model, optimizer)\n"
        "y = model(torch.ones(1))\n"
        "(y / 0).backward()\n"
        "try: optimizer.step()\n"
        "except ts.NumericsError as error: print(error)"
    )
    assert f"between Cell In[{number}]:2 and Cell In[{number}]:3" in shown
    assert "run the cell under `%%tensorsan`." in shown and " --" not in shown


def test_cell_may_await(cell):
    cell("import asyncio\nasync def fetch(x):\n    await asyncio.sleep(0.01)\n    return x.sqrt()")
    _, succeeded, shown = cell("%%tensorsan\nz = await fetch(torch.ones(2))\nawait fetch(z * 4)")
    assert succeeded and "tensorsan: no finding." in shown and shown.endswith("tensor([2., 2.])")
    number, succeeded, shown = cell(
        "%%tensorsan\na, b = await asyncio.gather(fetch(z), fetch(-z))\nb.sum().item()\nprint('after')"
    )
    assert not succeeded and "after" not in shown
    assert f"(Cell In[{number}]:3), born as NaN at Cell In[{number - 2}]:4" in shown
    # The trace has ended with its cell.
    assert cell("(await fetch(-z)).sum().item()")[1:] == (True, "nan")


def test_cell_can_be_named_in_a_pattern(cell):
    number, _, _ = cell("def root(x):\n    return x.sqrt()")
    _, succeeded, shown = cell(f"%%tensorsan ignore='Cell In[{number}]:2'\nroot(-torch.ones(1)).item()")
    assert succeeded and "suppressed" in shown


def test_checks_and_statuses_advise_the_magic(cell):
    number, _, shown = cell(
        "try: ts.check(torch.zeros(1).log())\n"
        "except ts.NumericsError as error: print(error.report, ts.status.explain('cudaErrorAssert')[0].advice)"
    )
    assert f"Cell In[{number}]:1" in shown and "Run the cell under `%%tensorsan`" in shown
    assert "`%%tensorsan sync=True`" in shown and "tensorsan run" not in shown


def test_wrong_option_is_explained(cell):
    _, succeeded, shown = cell("%%tensorsan --sync\n1")
    assert not succeeded and "takes the arguments of ts.trace" in shown
