"""What computes beside a trace is listed as unchecked, and what its child processes find reaches it."""

import contextlib
import multiprocessing
import os
import sys
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import tensorsan as ts
from commands import call

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def unchecked_in(compute):
    with ts.trace() as trace:
        torch.ones(1)
        compute()
    return [part.what for part in trace.report.unchecked]


def test_jax_is_listed_only_in_a_thread_that_used_it_before_the_trace():
    import jax

    double, x = jax.jit(lambda x: 2 * x), jax.numpy.ones(2)
    assert unchecked_in(lambda: double(x)) == []
    assert unchecked_in(lambda: ts.check(x)) == unchecked_in(lambda: ts.locate(double, (x,))) == []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(jax.numpy.arange, 2).result()
        # The first call compiles, and later ones do not leave C++.
        for _ in range(3):
            assert "some of what JAX computed" in unchecked_in(lambda: pool.submit(double, x).result())


def test_onnx_runtime_is_listed_when_it_runs_a_model(tmp_path):
    import onnx
    import onnxruntime

    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y) { y = Sqrt(x) }'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    session, feed, run = onnxruntime.InferenceSession(path), {"x": np.ones(2, "f")}, onnxruntime.InferenceSession.run
    assert unchecked_in(lambda: session.run(None, feed)) == ["what ONNX Runtime computed"]
    assert unchecked_in(lambda: ts.locate(path, kwargs=feed)) == []
    assert onnxruntime.InferenceSession.run is run


@pytest.mark.gpu
def test_cupy_is_listed_whenever_it_computes():
    import cupy

    x, allocator = cupy.ones(2), cupy.cuda.get_allocator()
    assert unchecked_in(lambda: None) == []
    for _ in range(2):
        assert unchecked_in(lambda: x + x) == ["what CuPy computed"]
    # A kernel of its own, since CuPy reruns a loaded one in place without a sign.
    in_place = cupy.ElementwiseKernel("", "float64 x", "x += 1", f"add_{uuid.uuid4().hex}")
    assert unchecked_in(lambda: in_place(x)) == ["what CuPy computed"]
    assert unchecked_in(lambda: ts.check(x)) == []
    assert cupy.cuda.get_allocator() == allocator


def fault(*_):
    return (torch.zeros(1) / 0).item()


def in_fork():
    if not (child := os.fork()):
        with contextlib.suppress(ts.NumericsError):
            fault()
        os._exit(0)
    os.waitpid(child, 0)


def in_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool, contextlib.suppress(ts.NumericsError):
        pool.apply(fault)


def in_loader():
    with contextlib.suppress(ts.NumericsError):
        list(DataLoader(range(2), collate_fn=fault, num_workers=2, multiprocessing_context="fork"))


@pytest.mark.parametrize("start", [in_fork, in_pool, in_loader])
def test_a_childs_finding_reaches_the_trace(start):
    with ts.trace(on_fault="record") as trace:
        start()
    assert [(finding.cause, finding.origin.line) for finding in trace.report.findings] == [
        ("division_by_zero", fault.__code__.co_firstlineno + 1)
    ]
    with pytest.raises(ts.NumericsError, match="division_by_zero"), ts.trace():
        start()


def test_a_spawned_workers_finding_reaches_the_trace(tmp_path):
    (tmp_path / "program.py").write_text("""
import torch, tensorsan as ts
def fault(batch):
    return (torch.zeros(1) / 0).item()
if __name__ == "__main__":
    with ts.trace(on_fault="record") as trace:
        list(torch.utils.data.DataLoader([0], collate_fn=fault, num_workers=1, multiprocessing_context="spawn"))
    print([finding.origin.line for finding in trace.report.findings], trace.report.unchecked)
""")
    (temporary := tmp_path / "tmp").mkdir()
    done = call(sys.executable, "program.py", cwd=tmp_path, TMPDIR=str(temporary))
    assert (done.stdout, done.stderr) == ("[4] ()\n", "")
    assert not list(temporary.glob("tensorsan*"))


def test_workers_from_outside_the_trace_are_listed_when_they_are_used():
    fork = multiprocessing.get_context("fork")
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True, multiprocessing_context=fork)
    assert unchecked_in(lambda: list(loader)) == []
    assert unchecked_in(lambda: list(loader)) == ["the worker processes of a DataLoader"]
    with fork.Pool(1) as pool, ProcessPoolExecutor(1, fork) as executor:
        assert unchecked_in(lambda: executor.submit(int).result()) == []
        assert unchecked_in(lambda: executor.submit(int).result()) == ["the worker processes of a ProcessPoolExecutor"]
        assert unchecked_in(lambda: pool.apply(int)) == ["the worker processes of a Pool"]


def test_a_worker_that_outlives_the_trace_raises_no_more():
    with ts.trace():
        pool = multiprocessing.get_context("fork").Pool(1)
    with pool:
        assert np.isnan(pool.apply(fault))
