"""What only a real GPU can show: streams, other libraries' arrays, and sizes past 32 bits."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import tensorsan as ts
from census.fixtures import use_portable_backend
from census.oracle import assert_census, sample
from checks.test_arrays import OnlyDlpack

pytestmark = pytest.mark.gpu
VALUES = sample("float32", 6000, edges=0.01).reshape(60, 100)


class OnlyCudaInterface:
    def __init__(self, source):
        self.source, self.__cuda_array_interface__ = source, source.__cuda_array_interface__


def test_more_than_2_to_the_32_values():
    size = (1 << 32) + 4096
    x = torch.zeros(size, dtype=torch.uint8, device="cuda")
    x[-2] = 0x7F
    x = x.view(torch.float8_e4m3fn)
    rows = size // 4096
    for each, first in [
        (x, (size - 2,)),
        (x.view(-1, 4096).T, (4094, rows - 1)),
        (x.view(-1, 4096)[:, 1:], (rows - 1, 4093)),
    ]:
        assert ts.census(each) == ts.Census(each.numel(), 1, 0, 0, each.numel() - 1, 0, 0, 0.0, first, False)
    x.view(torch.uint8).fill_(0x7F)
    assert ts.census(x).nan == size


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDlpack])
def test_a_side_stream_of_torch(wrap):
    x = ts.check(torch.zeros(1000, device="cuda"))
    ts.check(wrap(x))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(torch.nan)
        assert ts.census(wrap(x)).nan == 1000


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDlpack, OnlyCudaInterface])
def test_cupy_and_its_streams(wrap):
    import cupy

    assert_census(wrap(cupy.asarray(VALUES).T[::-1]), VALUES.T[::-1])
    x = cupy.zeros(1000, "float32")
    x.fill(1), ts.check(wrap(x))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)
        x.fill(np.inf)
        assert ts.census(wrap(x)).posinf == 1000
        assert "1,000 +Inf" in ts.describe(wrap(x))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float4_e2m1fn"])
def test_jax(name):
    import jax

    values = sample(name, 6000, edges=0.01).reshape(60, 100)
    x = jax.device_put(values, jax.devices("gpu")[0]).T
    assert_census(x, values.T)
    assert ts.describe(x).split(";")[1:] == ts.describe(values.T).split(";")[1:]


def test_a_deferred_jax_array_may_be_dropped_at_once():
    import jax.numpy as jnp

    for i in range(20):
        ts.check(jnp.full(5_000_000, jnp.nan if i == 7 else 1.0), f"step{i}", defer=True)
    with pytest.raises(ts.NumericsError) as caught:
        ts.flush()
    assert [(each.origin.tensor, each.values.nan) for each in caught.value.report.findings] == [("step7", 5_000_000)]


def test_a_raw_address_that_no_gpu_can_read_is_refused():
    x = torch.tensor(VALUES, device="cuda")
    assert_census(ts.View(x.data_ptr(), x.dtype, x.shape, device="cuda:0", stream=torch.cuda.current_stream()), VALUES)
    for address, size in [(VALUES.ctypes.data, 10), (x.data_ptr(), 1 << 44)]:
        with pytest.raises(ValueError, match="not memory that a GPU can read"):
            ts.check(ts.View(address, "float32", size, device="cuda", stream=0))


def test_the_portable_backend_takes_little_memory(monkeypatch):
    use_portable_backend(monkeypatch)
    x = torch.ones(1 << 28, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    ts.check(x)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 128 << 20


def test_the_portable_backend_refuses_a_graph_that_it_could_not_judge(monkeypatch):
    use_portable_backend(monkeypatch)
    x = torch.ones(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ts.TensorsanError, match="needs the CUDA kernel"):
        ts.check(x * 2, defer=True)


def test_doctor_finds_the_kernel():
    done = subprocess.run([sys.executable, "-m", "tensorsan", "doctor"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("CUDA kernel; self-test passed") >= 3, done.stdout
