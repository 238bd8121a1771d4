"""`tensorsan run` stops no process in the middle of a save."""

import pickle
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from commands import PATIENCE, TENSORSAN, Terminal, run

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
SLOW = """
class Slow:
    def __init__(self, seconds):
        self.seconds = seconds
    def __reduce__(self):
        open("saving", "w").close()
        time.sleep(self.seconds)
        return int, ()

def until_saving():
    while not os.path.exists("saving"):
        time.sleep(0.05)
"""
LOADERS = {
    "pt": torch.load,
    "pkl": lambda path: pickle.loads(path.read_bytes()),
    "safetensors": safetensors.torch.load_file,
    "npz": lambda path: dict(np.load(path)),
    "npy": lambda path: {str(index): row for index, row in enumerate(np.load(path))},
}


def test_finding_in_a_save_stops_the_program_right_after_it(tmp_path, write):
    program = write("""
        for epoch, seen in enumerate([2.0, 0.0, 1.0]):
            torch.save({"accuracy": torch.tensor([1.0, seen]) / seen, "epoch": epoch}, "last.pt")
            print(epoch)
        """)
    traced = run(program, cwd=tmp_path)
    assert (traced.status, traced.stdout, torch.load(tmp_path / "last.pt")["epoch"]) == (3, "0\n", 1)
    assert f"{tmp_path / 'last.pt'} now holds the NaN" in traced.stderr


@pytest.mark.parametrize("seed", range(3))
def test_stop_at_a_random_moment_leaves_every_file_loadable(tmp_path, write, seed):
    program = write(f"""
        import multiprocessing, pickle, random, threading
        import numpy as np, safetensors.torch

        def with_pickle(tensors, path):
            with open(path, "wb") as file:
                pickle.dump(tensors, file)

        SAVES = dict(
            pt=torch.save,
            pkl=with_pickle,
            safetensors=safetensors.torch.save_file,
            npz=lambda tensors, path: np.savez(path, **tensors),
            npy=lambda tensors, path: np.save(path, np.stack(list(tensors.values()))),
        )

        def again_and_again(kind, name, size):
            tensors = {{str(index): torch.ones(size) for index in range(20)}}
            while True:
                SAVES[kind](tensors, f"{{name}}.{{kind}}")

        random.seed({seed})
        start = multiprocessing.get_context("fork").Process
        for kind in SAVES:
            start(target=again_and_again, args=(kind, "child", random.randrange(1, 50_000))).start()

        def later():
            while len([name for name in os.listdir() if name.startswith(("child", "main"))]) < 6:
                time.sleep(0.05)
            time.sleep(random.random() / 2)
            fault()

        threading.Thread(target=later).start()
        again_and_again(random.choice(list(SAVES)), "main", 1000)
        """)
    traced = run(program, cwd=tmp_path)
    assert (traced.status, traced.report.program_status) == (3, 3), traced
    files = [*tmp_path.glob("child.*"), *tmp_path.glob("main.*")]
    assert len(files) == 6
    for file in files:
        assert [float(values.min()) for values in LOADERS[file.suffix[1:]](file).values()] == [1] * 20


def test_save_that_outlasts_the_time_to_clean_up_is_finished(tmp_path, write):
    """Under torchrun, which terminates every rank as soon as one has ended."""
    program = write(
        SLOW
        + """
import threading
if os.environ["RANK"] == "1":
    until_saving()
    fault()
else:
    threading.Thread(target=torch.save, args=([Slow(13)], "thread.pt"), daemon=True).start()
    torch.save([Slow(11)], "main.pt")
    print("went on")
"""
    )
    traced = run(*TORCHRUN, "--nproc-per-node=2", program, cwd=tmp_path)
    assert (traced.status, traced.stdout) == (3, "")
    assert "has finished its save" in traced.stderr
    assert [torch.load(tmp_path / name, weights_only=False) for name in ("main.pt", "thread.pt")] == [[0], [0]]


def test_saves_that_begin_during_the_clean_up_are_finished(tmp_path, write):
    """The pool terminates its worker, and Python ends a daemon thread, as soon as the main thread is done."""
    program = write(
        SLOW
        + """
import multiprocessing, threading

def later(name, seconds):
    while not os.path.exists(f"{name}.go"):
        time.sleep(0.05)
    torch.save([Slow(seconds)], name)

def begin(name):
    open(f"{name}.go", "w").close()
    until_saving()
    os.remove("saving")

with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply_async(later, ("worker.pt", 1))
    threading.Thread(target=later, args=("thread.pt", 3), daemon=True).start()
    try:
        fault()
    finally:
        begin("worker.pt")
        begin("thread.pt")
"""
    )
    assert run(program, cwd=tmp_path).status == 3
    assert [torch.load(tmp_path / name, weights_only=False) for name in ("worker.pt", "thread.pt")] == [[0], [0]]


def test_the_stop_waits_for_no_endless_writer_and_holds_no_lock_that_a_save_needs(tmp_path, write):
    program = write("""
        import itertools, multiprocessing, sqlite3, threading

        def again_and_again():
            while True:
                torch.save(torch.ones(100_000), "again.pt")

        def monitor():
            database = sqlite3.connect("runs.db")
            with open("monitor.log", "wb", buffering=0) as log:
                for count in itertools.count():
                    database.execute(f"create table t{count} (x)")
                    log.write(b".")
                    time.sleep(0.2)

        class NeedsLock:
            def __reduce__(self):
                time.sleep(0.1)
                with lock:
                    return int, ()

        fork, lock = multiprocessing.get_context("fork"), threading.Lock()
        fork.Process(target=again_and_again, daemon=True).start()
        fork.Process(target=lambda: (time.sleep(0.3), fault())).start()
        threading.Thread(target=monitor, daemon=True).start()
        threading.Thread(target=torch.save, args=([NeedsLock() for _ in range(20)], "thread.pt")).start()
        while True:
            with lock:
                time.sleep(0.02)
            healthy()
            time.sleep(0.001)
        """)
    assert run(program, cwd=tmp_path).status == 3
    assert torch.load(tmp_path / "thread.pt", weights_only=False) == [0] * 20
    assert torch.load(tmp_path / "again.pt").sum() == 100_000


def test_finding_in_a_thread_that_ends_during_another_threads_save(tmp_path, write):
    program = write("""
        import threading
        with open("last", "wb") as file:
            (thread := threading.Thread(target=fault)).start()
            thread.join()
            file.write(b"whole")
        time.sleep(20)
        print("went on")
        """)
    traced = run(program, cwd=tmp_path)
    assert (traced.status, traced.stdout, (tmp_path / "last").read_bytes()) == (3, "", b"whole")


def test_ctrl_c_ends_the_wait_for_a_save(tmp_path, write):
    program = write(
        SLOW
        + """
import threading
threading.Thread(target=torch.save, args=([Slow(600)], "last.pt"), daemon=True).start()
until_saving()
fault()
"""
    )
    with Terminal(*TENSORSAN, "run", program, cwd=tmp_path) as terminal:
        terminal.read("has finished its save")
        terminal.type("\x03")
        assert "last.pt" not in terminal.read().partition("born")[2]
        assert terminal.process.wait(PATIENCE) == 3


def test_program_that_ends_with_a_file_still_open(tmp_path, write):
    traced = run(write("file = open('last', 'wb')\nfault()"), cwd=tmp_path)
    assert traced.status == 3 and "Traceback" not in traced.stderr


def test_copy_by_another_program_is_finished(tmp_path, write):
    program = write("""
        import subprocess, threading
        threading.Timer(1, fault).start()
        subprocess.run("exec 3> copy; for i in 1 2 3 4 5 6 7 8; do echo $i >&3; sleep 0.5; done", shell=True)
        """)
    assert run(program, cwd=tmp_path).status == 3
    assert (tmp_path / "copy").read_text().split() == list("12345678")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_is_finished_on_all_ranks(tmp_path, write):
    program = write("""
        import torch.distributed as dist, torch.distributed.checkpoint as dcp
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        dcp.save({f"rank{rank}": torch.full((2,), 1.0 - rank) / (1 - rank)}, checkpoint_id="last")
        time.sleep(600)
        """)
    traced = run(*TORCHRUN, "--nproc-per-node=2", program, cwd=tmp_path)
    assert (traced.status, traced.report.findings[0].origin.rank) == (3, 1)
    assert "__1_0.distcp now holds the NaN" in traced.stderr
    dcp.load(loaded := {"rank0": torch.zeros(2), "rank1": torch.zeros(2)}, checkpoint_id=tmp_path / "last")
    assert (loaded["rank0"].tolist(), loaded["rank1"].isnan().all()) == ([1, 1], True)
