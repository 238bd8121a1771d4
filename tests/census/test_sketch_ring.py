"""Sketches on a GPU are launched at once, wait for nothing, and reach their slots through a ring of bounded size."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from census.sketch_oracle import EXACT, assert_close, reference
from tensorsan._census import CapturingError, cuda
from tensorsan._census import sketch as sketches
from tensorsan._census.sketch import Sketcher, sketch

NUMBERS = np.arange(256, dtype=np.float32)


def upload(gpu):
    return gpu.upload(NUMBERS.view(np.uint8))


def test_adding_does_not_wait(gpu):
    (address, _owner), sketcher = upload(gpu), Sketcher()
    sketcher.add_strided(address, "float32", (3,), (1,), 0, gpu.stream)
    with gpu.busy():
        assert sketcher.add_strided(address, "float32", (4,), (1,), 0, gpu.stream) == 1
        assert sketcher.add(NUMBERS[:5]) == 2
        assert sketcher.get(2)["total"] == 10
        Sketcher().add_strided(address, "float32", (9,), (1,), 0, gpu.stream)  # which is gone before its result
    assert sketcher.collect()["total"].tolist() == [3, 6, 10]


def test_a_full_ring_drains(gpu, monkeypatch):
    monkeypatch.setattr(sketches, "_rings", {})
    monkeypatch.setattr(sketches.SketchRing, "CAPACITY", 4)
    (address, _owner), sketchers = upload(gpu), [Sketcher(), Sketcher()]
    with gpu.busy():
        for i in range(14):
            # Several blocks each, so that a slot that was not left zeroed would show.
            sketchers[i % 2].add_strided(address + 4 * i, "float32", (5000,), (0,), 0, gpu.stream)
    for first, sketcher in enumerate(sketchers):
        assert (sketcher.collect()["total"] / 5000).tolist() == list(range(first, 14, 2))


def test_threads_share_a_sketcher(gpu):
    (address, _owner), sketcher = upload(gpu), Sketcher()

    def add(size):
        slot = sketcher.add_strided(address, "float32", (size,), (1,), 0, gpu.stream)
        return slot, sketcher.get(slot)["max_abs"] if size % 5 == 0 else size - 1

    add(1)
    with ThreadPoolExecutor(4) as pool:
        slots, peaks = zip(*pool.map(add, range(1, 41)), strict=True)
    assert sketcher.collect()["max_abs"][list(slots)].tolist() == list(peaks) == list(range(40))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_is_refused_and_left_whole(gpu):
    (address, _owner), sketcher = upload(gpu), Sketcher()

    def work(stream):
        with pytest.raises(CapturingError, match="CUDA graph"):
            sketcher.add_strided(address, "float32", (3,), (1,), 0, stream)

    gpu.capture(work)()
    assert not len(sketcher.collect())


def add(sketcher, tensor, stream=0):
    name = str(tensor.dtype).removeprefix("torch.")
    return sketcher.add_strided(tensor.data_ptr(), name, tensor.shape, tensor.stride(), 0, stream)


@pytest.mark.gpu
def test_the_next_op_may_overwrite_the_tensor():
    import torch

    sketcher, streams = Sketcher(), [torch.cuda.Stream() for _ in range(3)]
    tensors = [torch.zeros(1 << 22, device="cuda") for _ in streams]
    torch.cuda.synchronize()
    for _ in range(200):
        for stream, tensor in zip(streams, tensors, strict=True):
            add(sketcher, tensor, stream.cuda_stream)
            with torch.cuda.stream(stream):
                tensor += 1
    assert (sketcher.collect()["total"] == np.repeat(np.arange(200), 3) << 22).all()


@pytest.mark.gpu
def test_a_million_slots_take_little_of_the_gpu(monkeypatch):
    import torch

    monkeypatch.setattr(sketches, "_rings", {})
    numbers, sketcher = torch.arange(1000.0, device="cuda"), Sketcher()
    address, device, sizes = numbers.data_ptr(), cuda.device(0), []
    allocate = device.allocate
    monkeypatch.setattr(device, "allocate", lambda size, host: sizes.append(size) or allocate(size, host))
    for i in range(1_000_000):
        sketcher.add_strided(address + 4 * (i % 1000), "float32", (), (), 0, 0)
    assert (sketcher.collect()["total"].reshape(-1, 1000) == np.arange(1000)).all()
    assert sum(sizes) < 8 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["float64", "float32", "bfloat16"])
def test_large_tensors_agree_with_the_cpu(name):
    import torch

    torch.manual_seed(0)
    tensor = torch.randn(16, 1031, 32, 64, device="cuda", dtype=getattr(torch, name))
    for view in (tensor, tensor.transpose(1, 2), tensor.view(-1, 2048).T, tensor.permute(0, 3, 1, 2), tensor[..., 1:]):
        assert_close(sketch(view), sketch(view.cpu()), 1e-12 if name == "float64" else 2e-7)


@pytest.mark.gpu
def test_indices_beyond_32_bits():
    import torch

    tensor = torch.zeros((1 << 32) + 128, dtype=torch.int8, device="cuda")
    tensor[-100:] = 3
    dense, gathered = sketch(tensor), sketch(torch.cat([tensor[:1], tensor])[1:])
    assert (dense["total"], np.abs(dense["sums"]).max()) == (300, 6)
    assert dense == gathered
    rows = tensor.view(-1, 128)[:, 64:].expand(3, -1, -1)
    assert sketch(rows) == sketch(rows.contiguous())


@pytest.mark.gpu
def test_arrays_of_other_libraries_on_a_gpu():
    import cupy
    import jax

    for array in (cupy.asarray(NUMBERS), jax.device_put(NUMBERS)):
        assert sketch(array)[EXACT] == reference(NUMBERS)[EXACT]
