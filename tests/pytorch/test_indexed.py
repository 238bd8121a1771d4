"""A few rows of a large buffer, written or read by an index: the cost is that of the rows, and the blame is right."""

import ctypes
import math

import numpy as np
import pytest
import torch
from torch import nn

import tensorsan as ts
from tensorsan._census import cpu
from tensorsan._frontends.torch.pending import Pending
from tracing import blamed, clean

ROWS, WIDTH = 2048, 64
SIZE = ROWS * WIDTH


def spread(at):
    return at[:, None].expand(-1, WIDTH)


def flat(at):
    return at[:, None] * WIDTH + torch.arange(WIDTH)


OVERWRITES = {
    "setitem": lambda b, at, x: b.__setitem__(at, x),
    "two indices": lambda b, at, x: b.__setitem__((at[:, None], torch.arange(WIDTH)), x),
    "a view's columns": lambda b, at, x: b.T.__setitem__((slice(None), at), x.T),
    "index_copy_": lambda b, at, x: b.index_copy_(-2, at, x),
    "index_fill_": lambda b, at, x: b.index_fill_(0, at, x[0, 0]),
    "scatter_": lambda b, at, x: b.scatter_(0, spread(at), x),
    "put_": lambda b, at, x: b.put_(flat(at), x),
}
ADDS = {
    "index_put_": lambda b, at, x: b.index_put_((at,), x, accumulate=True),
    "index_add_": lambda b, at, x: b.index_add_(0, at, x),
    "scatter_add_": lambda b, at, x: b.scatter_add_(0, spread(at), x),
    "scatter_reduce_": lambda b, at, x: b.scatter_reduce_(0, spread(at), x, "sum"),
    "sparse add_": lambda b, at, x: b.add_(torch.sparse_coo_tensor(at[None], x, b.shape, check_invariants=False)),
}
WRITES = OVERWRITES | ADDS
READS = {
    "index": lambda b, at: b[at],
    "a view's rows": lambda b, at: b[:-1][at],
    "index_select": lambda b, at: b.index_select(0, at),
    "gather": lambda b, at: b.gather(0, spread(at)),
    "embedding": lambda b, at: nn.functional.embedding(at, b),
}
BUFFERS = {
    "zeros": lambda: torch.zeros(ROWS, WIDTH),
    "part of zeros": lambda: torch.zeros(2, ROWS, WIDTH)[1],
    "NaN-filled": lambda: torch.full((ROWS, WIDTH), math.nan),
    "NumPy": lambda: torch.from_numpy(np.ones((ROWS, WIDTH), np.float32)),
}


on_the_cpu = pytest.mark.parametrize("device", ["cpu", "late"], indirect=True)


def each(table):
    return pytest.mark.parametrize("op", table.values(), ids=table)


def row(number):
    return torch.tensor([number])


def ones():
    return torch.ones(1, WIDTH)


@pytest.fixture
def counted(device, monkeypatch):
    """The size of each census that Python asks for."""
    sizes, count = [], cpu.count

    def spy(address, code, shape, strides):
        sizes.append(math.prod(shape))
        return count(address, code, shape, strides)

    monkeypatch.setattr(cpu, "count", spy)
    return sizes


@pytest.mark.parametrize("make", BUFFERS.values(), ids=BUFFERS)
@on_the_cpu
def test_writing_and_sampling_a_row_counts_only_rows(counted, monkeypatch, make):
    waits, collect = [], Pending._collect
    monkeypatch.setattr(Pending, "_collect", lambda self, *, wait: (waits.append(wait), collect(self, wait=wait)))
    with clean():
        buffer = make()
        buffer[row(0)] = ones()
        buffer[row(0)].sum()
        counted.clear()
        for number, write in enumerate(WRITES.values()):
            buffer[number] = 1.0
            write(buffer, row(number), ones())
            for read in READS.values():
                read(buffer, row(number)).sum()
        assert max(counted) == WIDTH and not any(waits)


@on_the_cpu
def test_a_mask_of_rows_counts_only_those(counted):
    with clean():
        buffer = torch.rand(ROWS, WIDTH)
        counted.clear()
        buffer[torch.arange(ROWS) < 2] = ones()
        assert max(counted) == 2 * WIDTH


@on_the_cpu
def test_sampling_missing_labels_from_numpy_counts_only_rows(counted):
    labels = np.ones((ROWS, WIDTH), np.float32)
    labels[:, 0] = math.nan
    with clean():
        data = torch.from_numpy(labels)
        for number in range(3):
            counted.clear()
            assert data[row(number)].nan_to_num().sum().item() == WIDTH - 1
        assert max(counted) == WIDTH


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
@on_the_cpu
def test_a_sparse_step_counts_only_rows(counted, kind):
    with clean():
        table = nn.Embedding(ROWS, WIDTH, sparse=True, max_norm=1.0)
        optimizer = kind(table.parameters(), 0.1)
        for number in range(3):
            counted.clear()
            table(row(number)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert max(counted) == WIDTH


def test_a_sparse_step_that_spoils_a_weight_is_found(device):
    with blamed("overflow", phase="optimizer", symptom="weight"):
        table = nn.Embedding(ROWS, WIDTH, sparse=True)
        optimizer = torch.optim.SGD(table.parameters(), 1e30)
        for scale in (1e-30, 1e-30, 1e30):
            optimizer.zero_grad()
            table(row(1)).backward(ones() * scale)
            optimizer.step()  # origin


@each(WRITES)
@pytest.mark.parametrize("make", [BUFFERS["zeros"], BUFFERS["NaN-filled"]], ids=["zeros", "NaN-filled"])
def test_a_nan_that_is_written_outlasts_other_writes(device, op, make):
    with blamed("domain_error"):
        buffer = make()
        buffer[:8] = 0
        op(buffer, row(3), (-ones()).sqrt())  # origin
        for _ in range(12):
            op(buffer, row(4), ones())
        buffer[row(3)].sum().item()


@each(ADDS)
def test_a_sum_that_overflows_beside_a_mask_is_born_there(device, op):
    with ts.trace(on_fault="record") as trace:
        buffer = torch.full((ROWS, WIDTH), math.inf)
        buffer[row(1)] = ones() * 3e38
        op(buffer, row(1), ones() * 3e38)
        buffer[row(1)].mean().item()
    (finding,) = trace.report.findings
    assert finding.cause == "overflow" and finding.origin.line == op.__code__.co_firstlineno


@each(OVERWRITES)
def test_a_nan_that_was_overwritten_is_gone(device, op):
    with blamed("domain_error"):
        buffer = torch.zeros(ROWS, WIDTH)
        op(buffer, row(1), ones() * 0 / 0)
        op(buffer, row(1), ones())
        buffer.sign().sum().item()
        op(buffer, row(2), (-ones()).sqrt())  # origin
        buffer.sum().item()


@pytest.mark.parametrize("by_slice", [False, True])
@pytest.mark.parametrize("read", [lambda b: b, lambda b: b[row(1)]], ids=["all", "a row"])
def test_the_older_of_two_nans_is_blamed_when_the_newer_is_overwritten(device, by_slice, read):
    with blamed("domain_error"):
        buffer = torch.rand(ROWS, WIDTH)
        buffer[slice(1, 2) if by_slice else row(1)] = (-ones()).sqrt()  # origin
        buffer[slice(2, 3) if by_slice else row(2)] = ones() * 0 / 0
        buffer[row(2)] = ones()
        read(buffer).sum().item()


@each(READS)
def test_a_sample_is_blamed_on_the_origin_of_its_own_row(op):
    with blamed("domain_error"):
        buffer = torch.full((ROWS, WIDTH), math.nan)
        buffer[row(1)] = ones() * 0 / 0
        buffer[row(2)] = (-ones()).sqrt()  # origin
        buffer[row(3)] = ones()
        op(buffer, row(3)).sum().item()
        op(buffer, row(2)).sum().item()


@each(READS)
@on_the_cpu
def test_a_nan_that_numpy_writes_later_is_found_when_it_is_sampled(device, op):
    array = np.ones((ROWS, WIDTH), np.float32)
    with blamed("bad_input"):
        data = torch.from_numpy(array)  # origin
        op(data, row(1)).sum().item()
        array[1, 5] = math.nan
        op(data, row(2)).sum().item()
        (op(data, row(1)) * 2).sum().item()


def test_of_two_origins_a_sample_names_its_own_or_both(device):
    with ts.trace(on_fault="record") as trace:
        buffer = torch.rand(ROWS, WIDTH)
        buffer[row(1)] = ones() * 0 / 0
        buffer.index_add_(0, row(2), (-ones()).sqrt())
        buffer[row(2)].sum().item()
    (finding,) = trace.report.findings
    assert finding.cause == "domain_error" or f":{finding.origin.line + 1} " in finding.uncertain


def test_a_nan_that_an_extension_writes_is_not_blamed_on_the_op_that_samples_it():
    with ts.trace(on_fault="record") as trace:
        buffer = torch.rand(ROWS, WIDTH)
        buffer[row(1)] = ones()
        ctypes.c_float.from_address(buffer.data_ptr()).value = math.nan
        buffer[row(0)].sum().item()
    assert [finding.cause for finding in trace.report.findings] == ["unseen_kernel"]


def test_a_filled_buffer_that_was_overwritten_row_by_row_is_finite(device):
    with clean():
        buffer = torch.full((8, WIDTH), -1.0).sqrt()
        for number in range(8):
            buffer[number] = 1.0
        buffer.sign().sum().item()


@pytest.mark.parametrize("op", [WRITES["index_add_"], WRITES["setitem"]])
def test_an_index_out_of_range_raises_as_it_does_untraced(op):
    with clean(), pytest.raises((IndexError, RuntimeError), match="out of"):
        op(BUFFERS["NaN-filled"](), row(ROWS), ones())
