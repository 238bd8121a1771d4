"""The queue that the tracer uses: tickets, batches and proofs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from census.oracle import expected_counts, sample
from tensorsan import formats
from tensorsan._census import Counts, cuda, kernel_code


class Uploads:
    def __init__(self, gpu):
        self.gpu, self.owners = gpu, []

    def __call__(self, values, transposed=False):
        array = np.asarray(values, getattr(values, "dtype", np.float32))
        address, owner = self.gpu.upload(array.reshape(-1).view(np.uint8))
        self.owners.append(owner)
        array = array.T if transposed else array
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return address, kernel_code(formats.get(array.dtype)), array.shape, strides


@pytest.fixture
def upload(gpu):
    return Uploads(gpu)


@pytest.fixture
def queue(gpu, upload):
    """A queue whose float32 kernel is loaded already, so that no launch waits for the compiler."""
    warm = cuda.Queue(0)
    warm.put(*upload([1.0]), gpu.stream)
    warm.take(True)
    return cuda.Queue(0)


def proved(bound):
    return 0, 0, 0, -1, -1, -1, bound, -1


def test_results_come_in_ticket_order_and_only_when_finished(gpu, upload, queue):
    arrays = [sample("float32", size, size) for size in (1, 70_000, 0, 33)]
    requests = [upload(array) for array in arrays]
    with gpu.busy():
        assert [queue.put(*request, gpu.stream) for request in requests] == [0, 1, 2, 3]
        assert queue.take(False) == []
    assert queue.take(True) == [expected_counts(array) for array in arrays]
    assert queue.take(True) == []


def test_many_tensors_of_mixed_formats_and_layouts(gpu, upload, queue):
    arrays = [sample(("float32", "bfloat16")[i % 2], 6 * i**2, i, 0.01).reshape(2 * i, 3 * i) for i in range(50)]
    queue.put(*upload(arrays[1]), gpu.stream)
    assert queue.put_many([upload(array, i % 3 == 0) for i, array in enumerate(arrays)], gpu.stream) == 1
    assert queue.take(True)[1:] == [expected_counts(a.T if i % 3 == 0 else a) for i, a in enumerate(arrays)]


def test_more_tensors_than_one_table_holds(gpu, upload, queue):
    address, code, *_ = upload(np.arange(700, dtype=np.float32))
    queue.put_many([(address + 4 * i, code, (), ()) for i in range(700)], gpu.stream)
    assert [counts.max_abs for counts in queue.take(True)] == list(range(700))


def test_slots_are_clean_when_their_turn_comes_again(gpu, upload, queue):
    array = sample("float32", 20_000)
    request, empty = upload(array), upload([])
    for _ in range(5):
        queue.put(*request, gpu.stream)
        queue.put_many([empty] * (queue.capacity - 1), gpu.stream)
        with pytest.raises(OverflowError, match="full"):
            queue.put(*request, gpu.stream)
        assert queue.take(True)[0] == expected_counts(array)


def test_a_dropped_queue_is_reused_only_once_its_work_is_done(gpu, upload, queue):
    nan, one = upload([np.nan]), upload([1.0])
    with gpu.busy():
        cuda.Queue(0).put(*nan, gpu.stream)
        later = cuda.Queue(0)
        assert later.put(*one, gpu.stream) == 0
    assert later.take(True) == [expected_counts(np.float32([1]))]


@pytest.mark.parametrize("sources", ["pending", "finished", "taken", "mixed"])
@pytest.mark.parametrize(
    ("a", "b", "terms", "bound"),
    [
        (2.0, -3.0, (1, 10, 100, 1000), 6321.0),
        (2.0**63, 2.0**62, (0, 0, 0, 1), 2.0**125),
        (2.0**63, 2.0**63, (0, 0, 0, 1), None),
        (np.nan, 1.0, (1, 0, 0, 0), None),
        (0.0, -np.inf, (0, 0, 0, 1), None),
        (1.0, 1.0, (np.nan, 0, 0, 0), None),
    ],
)
def test_a_proof_spares_the_read_only_when_it_holds(gpu, upload, queue, sources, a, b, terms, bound):
    # The output contradicts the proof, which shows whether it was read.
    output = np.full(9000, np.nan, np.float32)
    first, second, third = upload([0.0, a]), upload([b] * 5000), upload(output)
    early = {"pending": [], "mixed": [first]}.get(sources, [first, second])
    for request in early:
        queue.put(*request, gpu.stream)
    if sources == "taken":
        queue.take(True)
    queue._native.wait(10)
    with gpu.busy():
        for request in [first, second][len(early) :]:
            queue.put(*request, gpu.stream)
        queue.put(*third, gpu.stream, (0, 1, *terms))
        queue.put(*third, gpu.stream, proof=(2, -1, 0, 0.5, 7, 7))
    results = [expected_counts(output)] * 2 if bound is None else [proved(bound), proved(bound / 2)]
    assert queue.take(True)[-2:] == results


def test_a_proof_from_a_ticket_that_was_never_given_is_not_trusted(gpu, upload, queue):
    queue.put(*upload([np.inf]), gpu.stream, (5, -1, 0, 1, 0, 0))
    assert queue.take(True)[0].posinf == 1


@pytest.mark.gpu
def test_threads_without_a_context_share_a_queue_across_streams():
    import torch

    queue, code = cuda.Queue(0), kernel_code(formats.get("float32"))
    tensors = [torch.full((100_000 + i,), float(i), device="cuda") for i in range(8)]
    streams = [torch.cuda.Stream() for _ in tensors]
    torch.cuda.synchronize()

    def work(i):
        request = tensors[i].data_ptr(), code, tensors[i].shape, (1,), streams[i].cuda_stream if i else 0
        return {queue.put(*request): i for _ in range(500)}

    with ThreadPoolExecutor(8) as pool:
        wanted = {ticket: i for tickets in pool.map(work, range(8)) for ticket, i in tickets.items()}
    assert [counts.max_abs for counts in queue.take(True)] == [wanted[ticket] for ticket in range(4000)]


@pytest.mark.gpu
def test_a_census_sees_all_that_the_kernel_before_it_wrote():
    import torch

    queue, code = cuda.Queue(0), kernel_code(formats.get("float32"))
    for size in (1000, 3_000_000, 50_000_000):
        x = torch.empty(size, device="cuda")
        for i in range(300):
            x.fill_(float("nan") if i % 2 else 0.0)
            queue.put(x.data_ptr(), code, x.shape, x.stride(), 0)
        assert [(counts.nan, counts.zero) for counts in queue.take(True)] == [(0, size), (size, 0)] * 150


DEAD_CONTEXT = """
import torch, tensorsan as ts
from tensorsan._census import Counts, cuda, kernel_code

x = torch.ones(4, device="cuda")
queue, request = cuda.Queue(0), (x.data_ptr(), kernel_code(ts.formats.get(x.dtype)), (4,), (1,), 0)
outside = torch.tensor([99], device="cuda")
x[outside * 0]
queue.put(*request)
torch.cuda._sleep(200_000_000)
x[outside]
queue.put(*request)
try:
    queue.take(True)
except ts.TensorsanError as error:
    print(error, queue.take(False))
"""


@pytest.mark.gpu
def test_a_dead_context_raises_and_earlier_results_stay():
    done = subprocess.run([sys.executable, "-c", DEAD_CONTEXT], capture_output=True, text=True, timeout=60)
    assert "CUDA_ERROR_ASSERT" in done.stdout, done.stderr
    assert str([Counts(max_abs=1.0)]) in done.stdout


@pytest.mark.parametrize("others", [0, 40])
@pytest.mark.parametrize("last", [1.0, np.nan, -np.inf, -3.5])
def test_alarm_is_set_on_the_device(gpu, upload, queue, last, others):
    alarm = upload([0.0])
    requests = [upload([2.0] * 9) for _ in range(others)] + [upload([3.0] * 70_000 + [last])]
    queue.put_many(requests, gpu.stream, alarm[0], 3.0)
    queue.put(*alarm, gpu.stream)
    assert queue.take(True)[-1].max_abs == (last != 1)
