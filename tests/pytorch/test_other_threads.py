"""Threads that were already running when a trace began."""

import contextlib
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorsan as ts
from tensorsan._frontends.torch import other_threads


@contextlib.contextmanager
def waiting_thread(name):
    """Gives a function that has the thread run a job, and waits for that."""
    jobs, answers = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        while job := jobs.get():
            answers.put(job())

    thread = threading.Thread(target=serve, name=name, daemon=True)
    thread.start()
    until_asleep(thread)
    try:
        yield lambda job: (jobs.put(job), answers.get(timeout=60))
    finally:
        jobs.put(None)
        thread.join()


def until_asleep(thread):
    before = object()
    while before != (before := other_threads._cpu_time(thread)):
        time.sleep(0.05)


def listed(trace):
    return [each.what for each in trace.report.unchecked]


@pytest.mark.parametrize("sync", [False, True])
def test_an_older_thread_is_listed_if_it_computes(sync):
    zeros = torch.zeros(2)
    with waiting_thread("busy") as run, waiting_thread("idle"), ts.trace(sync=sync) as trace:
        torch.ones(1)
        run(lambda: zeros / 0)
    assert listed(trace) == ["thread busy"]
    assert trace.report.verdict == "incomplete"


def test_an_older_thread_that_computes_and_ends():
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and torch.zeros(2) / 0, name="brief")
    thread.start()
    with ts.trace() as trace:
        torch.ones(1)
        go.set()
        thread.join()
    assert listed(trace) == ["thread brief"]


def test_an_older_pool_is_listed_only_for_a_job_from_before_the_trace():
    go = threading.Event()
    with ThreadPoolExecutor(1, thread_name_prefix="pool") as pool:
        until_asleep(pool.submit(threading.current_thread).result())
        with ts.trace() as trace:
            pool.submit(torch.ones, 2).result()
        assert listed(trace) == []
        earlier = pool.submit(lambda: go.wait() and torch.zeros(2) / 0)
        with ts.trace() as trace:
            torch.ones(1)
            go.set()
            earlier.result()
        assert listed(trace) == ["thread pool_0"]


def test_a_thread_that_an_outer_trace_watches_is_not_listed():
    with ts.trace() as outer, waiting_thread("busy") as run, ts.trace() as inner:
        torch.ones(1)
        run(lambda: torch.ones(2))
    assert listed(outer) == listed(inner) == []


def test_a_progress_bars_thread_is_not_listed():
    from tqdm import TMonitor, tqdm

    monitor = TMonitor(tqdm, 0.01)
    try:
        until_awake = time.monotonic() + 60
        while not monitor.woken and time.monotonic() < until_awake:
            time.sleep(0.01)
        with ts.trace() as trace:
            torch.ones(1)
            time.sleep(0.05)
    finally:
        monitor.exit()
    assert listed(trace) == []


FREES_A_LOCAL = """
import gc, threading
from tensorsan._saves import current_frames

def frames():
    gc.enable()
    return current_frames()

gc.collect()
gc.disable()
cycle = [threading.local()]
cycle.append(cycle)
spare = {}
del cycle, spare
gc.set_threshold(1)
assert threading.get_ident() in frames() and gc.isenabled()
"""


def test_listing_the_threads_does_not_hang_when_a_collection_is_due():
    assert not subprocess.run([sys.executable, "-c", FREES_A_LOCAL], timeout=60, check=False).returncode
