"""What only a real CUDA graph has: a pool of memory, streams, Triton, autocast and a loss scaler."""

import math
import subprocess
import sys

import pytest
import torch
from torch import nn

import tensorsan as ts
from pytorch.emulated_graphs import captured
from tracing import blamed, clean

pytestmark = pytest.mark.gpu

# PyTorch's generator stays broken after a failed capture, so this needs a process of its own.
SPOILS = """
import torch
x = torch.ones(4, device="cuda")
try:
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        y = x + 1
        torch.cuda.synchronize()
except RuntimeError:
    print("spoiled")
"""


@pytest.fixture(autouse=True)
def on_the_gpu():
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield


def chain(x, length):
    for _ in range(length):
        x = x.sin() + 1
    return x


def test_memory_that_a_long_graph_reuses_is_counted_in_time():
    def work():
        y = chain(x, 1100) - shift
        return chain(y.log(), 1100)  # origin

    with blamed("domain_error"):
        x, shift = torch.rand(10_000), torch.zeros(())
        graph, y = captured(work)
        graph.replay()
        y.sum().item()
        shift += 5
        graph.replay()
        y.sum().item()


@pytest.mark.parametrize("shared", [True, False], ids=["one pool", "a pool each"])
def test_many_graphs_take_little_more_memory(shared):
    def run():
        torch.cuda.empty_cache()
        before, pool = torch.cuda.memory_reserved(), torch.cuda.graph_pool_handle() if shared else None
        graphs = []
        with torch.cuda.stream(torch.cuda.Stream()):
            for size in range(100, 0, -1):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool)
                graphs.append((graph, chain(x[: 200 * size], 40)))
                graph.capture_end()
        sums = [(graph.replay(), y.sum().item())[1] for graph, y in graphs]
        return sums, torch.cuda.memory_reserved() - before

    x = torch.rand(20_000)
    plain, plain_bytes = run()
    with clean():
        traced, traced_bytes = run()
    assert traced == plain
    assert traced_bytes - plain_bytes < 32 << 20


def test_a_stream_that_forks_in_the_graph():
    def work():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            root = (x - 1).sqrt()  # origin
            other = x.exp()
        y = x.cos()
        torch.cuda.current_stream().wait_stream(side)
        return root.add_(y), other

    with blamed("domain_error"):
        x, side = torch.rand(1000) + 1, torch.cuda.Stream()
        graph, (y, _) = captured(work)
        for shift in (0, -1):
            x += shift
            graph.replay()
            y.tolist()


def test_a_copy_to_the_host_in_the_graph():
    with blamed("domain_error"):
        x, host = torch.rand(8) + 1, torch.zeros(8, device="cpu").pin_memory()
        graph, _ = captured(lambda: host.copy_((x - 1).sqrt(), non_blocking=True))  # origin
        for shift in (0, -1):
            x += shift
            graph.replay()
            torch.cuda.synchronize()
            host.tolist()


def test_compiled_code_in_a_graph():
    def root(x):
        return (x - 1).sqrt()

    compiled = torch.compile(root)
    with ts.trace(on_fault="record") as trace:
        x = torch.rand(8) + 1
        graph, y = captured(lambda: compiled(x) + 1)
        x -= 1
        graph.replay()
        y.tolist()
    origin = trace.report.findings[0].origin
    assert (origin.op, origin.line) == ("aten.sqrt", root.__code__.co_firstlineno + 1)
    assert not trace.report.unchecked


def test_a_capture_that_the_program_spoils_is_no_fault_of_the_tracer(tmp_path):
    program = tmp_path / "spoils.py"
    program.write_text(SPOILS)
    command = [sys.executable, "-m", "tensorsan", "run", "--json", tmp_path / "report.json", program]
    assert subprocess.run(command, capture_output=True, text=True, check=False).stdout == "spoiled\n"
    assert ts.Report.from_json((tmp_path / "report.json").read_text()).verdict == "clean"


def test_a_loss_scaler_in_the_graph_may_skip_steps():
    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    with clean():
        model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)), torch.randn(4, 8)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
        scaler = torch.amp.GradScaler(init_scale=2.0**22)
        graph, _ = captured(step)
        for _ in range(20):
            graph.replay()
        assert scaler.get_scale() < 2.0**20


def test_graphed_callables():
    class Root(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * x).abs().sqrt()  # origin

    with blamed("singular_derivative", phase="backward"):
        model = torch.cuda.make_graphed_callables(Root(4, 4), (torch.rand(2, 4),))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for scale in (1, 1, 0):
            optimizer.zero_grad()
            loss = model(torch.rand(2, 4) * scale).sum()
            loss.backward()
            optimizer.step()
            assert math.isfinite(loss.item())
