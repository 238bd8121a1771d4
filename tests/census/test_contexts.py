"""Which context a census is launched in, and a flush beside a graph capture."""

import contextlib
import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsan as ts
from census.fixtures import Backend
from tensorsan._census import backends, contexts, cuda
from tensorsan._views import dlpack

OTHER_CONTEXT = 1 << 20
"""On GPU 1."""
STREAMS = {0x100: 0, 0x101: 1, 0x102: OTHER_CONTEXT}


@pytest.mark.parametrize(
    ("owner", "memory", "device", "stream", "reader"),
    [
        (1, "device", "cuda", 0, 1),
        (1, "device", "cuda:0", 0, 1),
        (1, "device", "cuda:0", 0x101, 1),
        (1, "device", "cuda:0", 0x100, None),
        (1, "peer", "cuda:0", 0x100, 0),
        (1, "pinned", "cuda:0", 0, 0),
        (OTHER_CONTEXT, "device", "cuda", 0, OTHER_CONTEXT),
        (OTHER_CONTEXT, "device", "cuda:1", 0x102, OTHER_CONTEXT),
        (OTHER_CONTEXT, "pinned", "cuda:1", 0, 1),
    ],
)
def test_where_a_view_is_counted_among_two_gpus(monkeypatch, owner, memory, device, stream, reader):
    monkeypatch.setattr(cuda, "unavailable", lambda: None)
    monkeypatch.setattr(contexts, "_other_contexts", {OTHER_CONTEXT: (1, None)})
    monkeypatch.setattr(contexts, "device_of", lambda address: owner)
    monkeypatch.setattr(contexts, "current", lambda: 1)
    monkeypatch.setattr(contexts, "device_of_stream", STREAMS.get)
    monkeypatch.setattr(contexts, "is_shared", lambda address: memory == "pinned")
    monkeypatch.setattr(contexts, "can_read", lambda number, address: memory != "device")
    view = ts.View(1 << 40, "float32", 8, device=device, stream=stream)._array
    if reader is None:
        with pytest.raises(ValueError, match="on cuda:1, and the stream 0x100 to one on cuda:0 that cannot read it"):
            backends.lane_of(view)
    else:
        assert backends.lane_of(view) == (reader, stream)


class RefusesStreams:
    """On a GPU, and exported as TensorFlow does it."""

    def __init__(self, source):
        self.source = source

    def __dlpack_device__(self):
        return dlpack.ON_CUDA[0], 0

    def __dlpack__(self, *, stream=None, max_version=None):
        if stream is not None:
            raise RuntimeError("no export with a stream")
        return self.source.__dlpack__()


def test_a_producer_that_refuses_streams(monkeypatch):
    Backend("emulated", monkeypatch)
    assert ts.census(RefusesStreams(np.float32([1, np.nan]))).first_bad == (1,)


OWN_CONTEXT = """
import threading
import cupy
import tensorsan as ts
from cuda.bindings import driver
from tensorsan._census import backends
from tensorsan.status import check

NAN, SIZE = 0x7FC00000, 100_000
SLOW = '''extern "C" __global__ void fill(unsigned* x) {
    for (long long start = clock64(); clock64() - start < 400000000;) {}
    x[0] = 0x7F800000;
}'''

class OnlyDlpack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__

def own_memory(stream):
    address = int(check(driver.cuMemAlloc(4 * SIZE)))
    check(driver.cuMemsetD32Async(address, NAN, SIZE, stream))
    return ts.View(address, "float32", SIZE, device="cuda", stream=stream)

check(driver.cuInit(0))
numbers = set()
for turn in range(2):
    context = check(driver.cuCtxCreate(None, 0, check(driver.cuDeviceGet(0))))
    for stream in (0, int(check(driver.cuStreamCreate(1)))):
        view = own_memory(stream)
        numbers.add(backends.lane_of(view._array)[0])
        assert ts.census(view).nan == SIZE
        ts.check(view, defer=True)
        try:
            ts.flush()
        except ts.NumericsError as error:
            print("deferred", error.report.findings[0].values.nan)
        thread = threading.Thread(target=lambda: print("thread", ts.describe(view).split("; ")[-1]))
        thread.start(), thread.join()
    assert int(check(driver.cuCtxGetCurrent())) == int(context)
    if turn == 0:
        check(driver.cuCtxDestroy(context))
assert len(numbers) == 2 and 0 not in numbers, numbers
ts.flush()
print("views", flush=True)

# A census in the primary context would not wait for this context's default stream.
fill = cupy.RawKernel(SLOW, "fill")
for wrap in (lambda x: x, OnlyDlpack):
    x = cupy.zeros(SIZE, "float32")
    ts.check(wrap(x))
    fill((1,), (1,), (x,))
    print("cupy", ts.census(wrap(x)).posinf)
"""


@pytest.mark.gpu
def test_memory_of_a_context_that_the_program_made():
    done = subprocess.run([sys.executable, "-c", OWN_CONTEXT], capture_output=True, text=True, timeout=120)
    views = ["deferred 100000", "thread 100,000 NaN (first non-finite at [0])"] * 4
    assert done.stdout.splitlines() == [*views, "views", "cupy 1", "cupy 1"], done.stdout + done.stderr
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_memory_of_every_kind_is_counted_in_the_primary_context():
    import cupy
    import torch

    pooled, managed = cupy.cuda.malloc_async(32), cupy.cuda.malloc_managed(32)
    own, pinned = torch.zeros(8, device="cuda"), torch.zeros(8).pin_memory()
    addresses = own.data_ptr(), pooled.ptr, managed.ptr, pinned.data_ptr()
    assert [cuda.device_of(address) for address in addresses] == [0] * 4
    assert [contexts.is_shared(address) for address in addresses] == [False, False, True, True]
    assert all(contexts.can_read(0, address) for address in addresses)
    assert not contexts.can_read(0, ctypes.addressof(ctypes.c_int()))


@pytest.mark.gpu
def test_a_view_that_names_another_gpu_is_counted_where_its_memory_is():
    import torch

    x = torch.full((8,), torch.nan, device="cuda:0")
    torch.cuda.synchronize()
    for stream in (0, torch.cuda.Stream()):
        assert ts.census(ts.View(x.data_ptr(), x.dtype, 8, device="cuda:1", stream=stream)).nan == 8


@pytest.fixture
def watched():
    """A tensor, and a graph that sleeps and then checks it."""
    import torch

    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    x.add_(0)
    with torch.cuda.graph(graph):
        torch.cuda._sleep(200_000_000)
        ts.check(x, "watched")
    yield x, graph
    with contextlib.suppress(ts.NumericsError):
        ts.flush()


@pytest.mark.gpu
@pytest.mark.parametrize("thread", ["same", "other"])
@pytest.mark.parametrize("checks", [False, True])
def test_a_flush_spoils_no_capture(watched, thread, checks):
    import torch

    x, earlier = watched
    graph = torch.cuda.CUDAGraph()
    # Another thread can learn of a stream of the program's own only from a check on it.
    stream = torch.cuda.Stream() if checks or thread == "same" else None
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph, stream=stream):
        x.add_(1)
        if checks:
            ts.check(x)
        ts.flush() if thread == "same" else pool.submit(ts.flush).result()
    graph.replay()
    assert x.sum().item() == 2000
    x.fill_(torch.nan)
    torch.cuda.synchronize()
    # Once the capture has ended, a flush waits again, for any stream.
    with torch.cuda.stream(torch.cuda.Stream()):
        earlier.replay()
    with pytest.raises(ts.NumericsError, match="watched"):
        ts.flush()


@pytest.mark.gpu
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_flush_spoils_no_capture_by_the_driver(watched, non_blocking):
    import torch
    from cuda.bindings import driver

    check, (x, earlier) = ts.status.check, watched
    stream = int(check(driver.cuStreamCreate(int(non_blocking))))
    check(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    try:
        if non_blocking:
            ts.check(ts.View(x.data_ptr(), x.dtype, x.shape, device="cuda", stream=stream))
        ts.flush()
    finally:
        graph = check(driver.cuStreamEndCapture(stream))
    assert driver.cuGraphGetNodes(graph)[-1] == non_blocking
    check(driver.cuStreamDestroy(stream))
    x.fill_(torch.nan)
    earlier.replay()
    with pytest.raises(ts.NumericsError, match="watched"):
        ts.flush()
