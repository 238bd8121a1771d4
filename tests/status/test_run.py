"""GPU errors under `tensorsan run`, as far as a machine without a GPU can show them. test_gpu.py has the rest."""

import re
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from commands import run
from tensorsan._frontends.torch.indices import out_of_range
from tensorsan._launch.crash_errors import with_one_gap
from tensorsan._launch.process_report import Part
from tensorsan._report import Report, Unchecked

F = torch.nn.functional

NO_DRIVER = """
from cuda.bindings import runtime
import tensorsan as ts
try:
    ts.status.check(runtime.cudaMalloc(4))
except ts.status.CudaError as error:
    raise ValueError("no room for the cache") from error  # and not CUBLAS_STATUS_ALLOC_FAILED
"""
RAISING_OP = """
import sys, torch

@torch.library.custom_op("test::greedy", mutates_args=())
def greedy(x: torch.Tensor) -> torch.Tensor:
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 4.00 GiB.")

class Head(torch.nn.Module):
    def forward(self, x):
        return greedy(x)

try:
    torch.nn.Sequential(torch.nn.ReLU(), Head())(torch.ones(3))
except torch.OutOfMemoryError:
    if sys.argv[1] == "dies":
        raise
if sys.argv[1] == "recovers":
    raise KeyError("something else")
sys.exit(7)
"""


def test_a_program_without_pytorch_is_explained_too(tmp_path):
    (tmp_path / "program.py").write_text(NO_DRIVER)
    result = run("sh", "-c", f"{sys.executable} program.py", cwd=tmp_path, CUDA_VISIBLE_DEVICES="", RANK="3")
    (status,) = result.report.statuses
    assert status.name in ("cudaErrorInsufficientDriver", "cudaErrorNoDevice")
    assert (result.status, status.ranks, result.stdout) == (1, (3,), "")
    assert status.advice in result.stderr.rpartition("tensorsan: no finding")[2]


@pytest.mark.parametrize(("ending", "exit_status", "notes"), [("dies", 1, [0]), ("exits", 7, [1]), ("recovers", 1, [])])
def test_an_ops_error_counts_unless_the_program_died_of_another(tmp_path, ending, exit_status, notes):
    (tmp_path / "program.py").write_text(RAISING_OP)
    result = run("program.py", ending, cwd=tmp_path)
    assert (result.status, [len(status.notes) for status in result.report.statuses]) == (exit_status, notes)
    for status in result.report.statuses:
        assert (status.code, status.op, status.module, status.line) == (2, "test.greedy", "1", 10)
        assert re.search(r"from +program.py:10 +return greedy\(x\)\n +test.greedy, module 1, forward", result.stderr)


class Remarks(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.made.append(out_of_range(str(func.overloadpacket), args))
        return func(*args, **(kwargs or {}))


def grid():
    return torch.ones(3, 4)


# Each takes two integers, of which the first is always in range.
CALLS = {
    "embedding": lambda i: F.embedding(i.int(), grid()),
    "embedding_bag": lambda i: F.embedding_bag(i[None], grid()),
    "gather": lambda i: grid().gather(-1, i[None]),
    "scatter_": lambda i: grid().scatter_(0, i[None], 1.0),
    "scatter_add": lambda i: grid().scatter_add(1, i[None], grid()),
    "index_select": lambda i: grid().index_select(1, i),
    "index_add_": lambda i: grid().index_add_(0, i, torch.ones(2, 4)),
    "index_fill": lambda i: grid().index_fill(1, i, 0),
    "index": lambda i: grid()[:, i],
    "index after a mask": lambda i: torch.ones(1, 2, 4)[torch.ones(1, 2, dtype=torch.bool), i],
    "index_put_": lambda i: grid().index_put_((i,), torch.tensor(0.0)),
    "take": lambda i: torch.ones(2, 2).take(i),
    "cross_entropy": lambda i: F.cross_entropy(torch.ones(2, 4), i, ignore_index=-2),
    "cross_entropy of one": lambda i: F.cross_entropy(torch.ones(4), i[1]),
    "cross_entropy of images": lambda i: F.cross_entropy(torch.ones(1, 3, 1, 2), i[None, None]),
    "multi_margin_loss": lambda i: F.multi_margin_loss(torch.ones(2, 4), i),
    "binary_cross_entropy": lambda i: F.binary_cross_entropy(i / 2, torch.ones(2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_out_of_range_agrees_with_the_cpus_own_errors(name):
    for index in range(-6, 7):
        refused = False
        with Remarks() as remarks:
            try:
                CALLS[name](torch.tensor([0, index]))
            except (IndexError, RuntimeError):
                refused = True
        assert any(remarks.made) == refused, index


def test_the_remark_has_the_index_its_place_and_the_bound():
    remark = out_of_range("aten.embedding", (torch.ones(1000, 2), torch.tensor([[1, 1000], [-1, 2000]])))
    assert remark == "The index 1000 at [0, 1] is outside 0 to 999: the embedding has 1,000 rows. So are 2 more."


def test_a_dead_gpu_is_one_gap_and_not_the_tracers_fault():
    failed = [Unchecked(op, "the tracer failed on it: CUDA_ERROR_ASSERT") for op in ("aten.mm", "aten.add")]
    other = Unchecked("compiled code", "it is opaque")
    first, second = with_one_gap(Part(1, "train.py", Report(unchecked=(other, *failed)))).report.unchecked
    assert first == other and "a kernel died" in second.why
