"""`ts.trace` raises only once a save is done, and says which file holds the value."""

import json
import multiprocessing
import os
import pickle
import queue
import sqlite3
import sys
import threading
import time
from contextlib import closing

import h5py
import joblib
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorsan as ts
from tensorsan import _saves


def state():
    return {"first": torch.ones(2), "bad": torch.zeros(2) / 0, "last": torch.ones(3)}


def with_pickle(tensors, path):
    with open(path, "wb") as file:
        pickle.dump(tensors, file)


def with_several_pickles(tensors, path):
    with open(path, "wb") as file:
        for item in tensors.items():
            pickle.dump(item, file)


def several_pickles(path):
    with open(path, "rb") as file:
        return dict(pickle.load(file) for _ in range(3))


def with_json(tensors, path):
    with open(path, "w") as file:
        json.dump({name: tensor.tolist() for name, tensor in tensors.items()}, file)


def with_hdf5(tensors, path):
    with h5py.File(path, "w") as file:
        for name, tensor in tensors.items():
            file[name] = tensor.numpy()


def from_hdf5(path):
    with h5py.File(path) as file:
        return {name: file[name][:] for name in file}


SAVES = {
    "torch": (torch.save, torch.load),
    "legacy torch": (lambda *args: torch.save(*args, _use_new_zipfile_serialization=False), torch.load),
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
    "pickle": (with_pickle, lambda path: pickle.loads(path.read_bytes())),
    "several pickles": (with_several_pickles, several_pickles),
    "joblib": (joblib.dump, joblib.load),
    "numpy": (lambda tensors, path: np.savez(path, **tensors), lambda path: dict(np.load(path))),
    "json": (with_json, lambda path: json.loads(path.read_bytes())),
    "hdf5": (with_hdf5, from_hdf5),
}


@pytest.mark.parametrize("kind", SAVES)
def test_the_save_finishes_and_the_program_goes_no_further(tmp_path, kind):
    (save, load), path, reached = SAVES[kind], tmp_path / "last.npz", []
    with pytest.raises(ts.NumericsError) as raised, ts.trace():
        save(state(), path)
        reached.append("after the save")
    loaded = load(path)
    assert (sorted(loaded), list(loaded["last"]), reached) == (["bad", "first", "last"], [1, 1, 1], [])
    (note,) = raised.value.report.warnings
    assert note.what.startswith(f"{path} ")
    assert note.what in " ".join(str(raised.value).split())
    assert sys.getprofile() is None


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("threads", [1, 3])
def test_distributed_checkpoint(tmp_path, threads):
    with pytest.raises(ts.NumericsError, match=r"\.distcp"), ts.trace():
        dcp.save(state(), storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=threads))
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state().items()}
    dcp.load(loaded, checkpoint_id=tmp_path)
    torch.testing.assert_close(loaded, state(), equal_nan=True)


def test_the_programs_own_save_function_writes_all_of_its_files(tmp_path):
    def save_checkpoint():
        torch.save(state(), tmp_path / "model.pt")
        torch.save({"step": 1}, tmp_path / "optimizer.pt")

    with pytest.raises(ts.NumericsError, match=r"model\.pt now holds the NaN"), ts.trace():
        save_checkpoint()
        torch.save({}, tmp_path / "next.pt")
    assert sorted(os.listdir(tmp_path)) == ["model.pt", "optimizer.pt"]


def test_a_recording_trace_names_the_file_too(tmp_path):
    with ts.trace(on_fault="record") as trace:
        torch.save(state(), tmp_path / "last.pt")
    assert [note.what for note in trace.report.warnings] == [f"{tmp_path / 'last.pt'} now holds the NaN"]


def test_a_save_that_fails_keeps_its_own_error(tmp_path):
    with pytest.raises(TypeError, match="cannot pickle") as raised, ts.trace():
        torch.save([state(), threading.Lock()], tmp_path / "last.pt")
    assert "division_by_zero" in raised.value.__notes__[-1]


@pytest.mark.parametrize(("mode", "text"), [("w", "step 0"), ("a", ""), ("ab", b"")])
def test_an_open_log_does_not_put_off_the_error(tmp_path, mode, text):
    reached = []
    with open(tmp_path / "log", mode) as log, pytest.raises(ts.NumericsError), ts.trace():
        log.write(text)
        state()["bad"].tolist()
        reached.append("after the read")
    assert not reached


def test_a_file_that_stays_open_while_the_model_runs_is_a_log(tmp_path):
    model, steps = torch.nn.Linear(2, 2), []
    with open(tmp_path / "recording", "wb"), pytest.raises(ts.NumericsError), ts.trace():
        for step in range(3):
            (model(torch.ones(2)) / 0).tolist()
            steps.append(step)
    assert steps == [0]


def test_the_error_waits_for_a_save_in_a_daemon_thread(tmp_path):
    saving = threading.Event()

    class Slow:
        def __reduce__(self):
            saving.set()
            time.sleep(1)
            return int, ()

    with pytest.raises(ts.NumericsError), ts.trace():
        threading.Thread(target=torch.save, args=([Slow()], tmp_path / "last.pt"), daemon=True).start()
        saving.wait()
        (torch.zeros(1, requires_grad=True) / 0).sum().backward()
    assert torch.load(tmp_path / "last.pt", weights_only=False) == [0]


def test_the_error_waits_for_a_save_in_a_daemonic_process(tmp_path):
    fork = multiprocessing.get_context("fork")
    saving = fork.Event()

    def write():
        with open(tmp_path / "last", "wb") as file:
            saving.set()
            time.sleep(1)
            file.write(b"whole")

    with pytest.raises(ts.NumericsError), ts.trace():
        (writer := fork.Process(target=write, daemon=True)).start()
        saving.wait()
        (torch.zeros(1, requires_grad=True) / 0).sum().backward()
    writer.terminate()
    writer.join()
    assert (tmp_path / "last").read_bytes() == b"whole"


def test_an_open_database_does_not_put_off_the_error(tmp_path):
    reached = []
    with closing(sqlite3.connect(tmp_path / "runs.db")) as database, pytest.raises(ts.NumericsError), ts.trace():
        database.execute("pragma journal_mode=wal")
        database.execute("create table metrics (loss)")
        state()["bad"].tolist()
        reached.append("after the read")
    assert not reached


def test_a_save_that_only_waits_is_given_up(monkeypatch):
    jobs = queue.Queue()

    class Waiting:
        def __reduce__(self):
            return int, (jobs.get(),)

    monkeypatch.setattr(_saves, "STALLED_SECONDS", 0.2)
    (thread := threading.Thread(target=pickle.dumps, args=(Waiting(),), daemon=True)).start()
    watch = _saves.SaveWatch()
    while not watch.in_process():
        time.sleep(0.01)
    watch.wait_for_daemons()
    assert thread.is_alive()
    jobs.put(0)
    thread.join()
