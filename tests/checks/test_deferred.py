"""Deferred checks, and checks inside CUDA graphs."""

import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsan as ts
from tensorsan._checks import deferred

GOOD, BAD = np.float32([1, 2, 3]), np.float32([1, np.nan, 3])


def test_a_deferred_check_is_judged_once_at_the_flush(backend):
    ts.check(backend.place(GOOD), defer=True)
    ts.check({"w": backend.place(BAD)}, "late", defer=True)
    with pytest.raises(ts.NumericsError, match=r"(?s)late\['w'\] in test_a_deferred.*first   \[1\]"):
        ts.flush()
    ts.flush()


def test_it_judges_the_values_of_the_moment_and_holds_no_array():
    array = BAD.copy()
    ts.check(array, defer=True)
    array[1], alive = 0, weakref.ref(array)
    del array
    assert alive() is None
    with pytest.raises(ts.NumericsError):
        ts.flush()


def test_it_does_not_wait_for_the_gpu(gpu):
    bad = gpu.view(BAD)
    ts.check(gpu.view(GOOD), defer=True)
    ts.flush()
    with gpu.busy():
        ts.check(bad, defer=True)
        assert deferred._backlog.gpus[0].queue.take(False) == []
    with pytest.raises(ts.NumericsError):
        ts.flush()


@pytest.mark.gpu
def test_torch_tensors_are_judged_in_order_and_not_kept_alive():
    import torch

    before = torch.cuda.memory_allocated()
    for i in range(20_000):
        ts.check(torch.full((2, 3), torch.nan if i % 7000 == 1 else 0.0, device="cuda").T, f"step{i}", defer=True)
    assert torch.cuda.memory_allocated() <= before
    with pytest.raises(ts.NumericsError, match=r"6 NaN in 6 values\n  array   float32 \[3, 2\] on cuda") as caught:
        ts.flush()
    assert caught.value.report.findings[-1].origin.file == __file__
    assert [each.origin.tensor for each in caught.value.report.findings] == ["step1", "step7001", "step14001"]


def test_many_tensors_take_one_launch(gpu):
    arrays = {f"layer{i}": np.ones(1 + 37 * i, np.float32) for i in range(40)}
    arrays["layer31"][5] = np.inf
    views = {name: gpu.view(array) for name, array in arrays.items()}
    emulated = getattr(gpu, "device", None)
    before = emulated and emulated.launches
    ts.check(views, defer=True)
    assert not emulated or emulated.launches == before + 1
    with pytest.raises(ts.NumericsError, match=r"^x\['layer31'\]"):
        ts.flush()


def test_more_checks_than_the_queue_holds(gpu):
    empty = gpu.view(GOOD[:0])
    with gpu.busy():
        ts.check([gpu.view(BAD), *[empty] * 9000, gpu.view(BAD)], defer=True)
    with pytest.raises(ts.NumericsError) as caught:
        ts.flush()
    assert [finding.origin.tensor for finding in caught.value.report.findings] == ["x[0]", "x[9001]"]


def test_a_flood_of_warnings_loses_no_failure(monkeypatch, caplog):
    monkeypatch.setattr(deferred, "_MOST_OUTCOMES", 3)
    for mode in ["warn"] * 5 + ["fail"] * 3:
        ts.check(BAD, mode=mode, defer=True)
    with pytest.raises(ts.NumericsError, match="and 2 more that failed"):
        ts.flush()
    assert len(caplog.records) == 5


def test_threads(gpu):
    views = gpu.view(GOOD), gpu.view(BAD)

    def work(i):
        ts.check(views[i % 10 == 0], f"item{i}", defer=True)
        return ts.census(views[i % 2]).nan

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(100))) == [0, 1] * 50
    with pytest.raises(ts.NumericsError) as caught:
        ts.flush()
    assert {each.origin.tensor for each in caught.value.report.findings} == {f"item{i}" for i in range(0, 100, 10)}


def test_every_replay_of_a_graph_is_judged(gpu):
    values = np.ones(30_000, np.float32)
    address, owner = gpu.upload(values.view(np.uint8))

    def work(stream):
        view = ts.View(address, "float32", values.shape, device="cuda", stream=stream)
        ts.check(view, "logits")
        with pytest.raises(RuntimeError, match="captured"):
            ts.census(view)

    def replay_with(*places):
        changed = values.copy()
        changed[list(places)] = np.nan
        gpu.write(owner, changed)
        replay()

    replay = gpu.capture(work)
    ts.flush()
    replay_with(), replay_with(7), replay_with(8, 9), replay_with()
    with pytest.raises(ts.NumericsError, match=r"(?s)logits.*1 NaN.*\[7\].*abnormal in 2 of 4 replays"):
        ts.flush()
    replay_with()
    ts.flush()
    replay_with(29_999)
    with pytest.raises(ts.NumericsError, match=r"(?s)\[29999\].*1 of 1 replays"):
        ts.flush()


def test_a_failure_that_was_never_flushed_is_told_at_exit():
    program = "import tensorsan as ts; ts.check(float('nan'), 'loss', defer=True)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "without flush()" in done.stderr and "loss in <module>" in done.stderr
