"""Numbers that a program computes outside its tensors, and gives only to a file."""

import collections
import contextlib
import json
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import time

import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
import torch
from PIL import Image

import tensorsan as ts
from commands import run
from compare.calls import assert_clean, refusal
from tensorsan._compare.file_contents import contents_of
from tensorsan._compare.written_files import read_written
from tensorsan._launch.opened_files import OpenedFiles


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(8, 16)


def write_atomically(path, values):
    path.with_suffix(".tmp").write_text(json.dumps(values.tolist()))
    os.replace(path.with_suffix(".tmp"), path)


def write_folder(path, values):
    shutil.rmtree(path, ignore_errors=True)
    (folder := path.with_suffix(".tmp")).mkdir()
    np.save(folder / "scores.npy", values)
    folder.rename(path)


def write_hdf5(file, values):
    with h5py.File(file, "w") as opened:
        opened["group/scores"] = values


def write_database(path, values):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table scores (row, score)")
        database.executemany("insert into scores values (?, ?)", enumerate(values.ravel().tolist()))
        path.write_bytes(database.serialize())


def write_flax(path, values):
    import flax.serialization

    path.write_bytes(flax.serialization.to_bytes({"scores": values}))


def to_open_file(write):
    def to_path(path, values):
        with open(path, "w+b") as file:
            write(file, values)

    return to_path


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("scores.csv", np.savetxt),
        ("scores.csv.gz", np.savetxt),
        ("scores.npy", np.save),
        ("scores.npz", np.savez_compressed),
        ("scores.pkl", lambda path, values: path.write_bytes(pickle.dumps({"scores": values}))),
        ("floats.pkl", lambda path, values: path.write_bytes(pickle.dumps([10**9, *values.ravel().tolist()]))),
        ("half.pkl", lambda path, values: path.write_bytes(pickle.dumps(values.astype(ml_dtypes.bfloat16)))),
        ("table.pkl", lambda path, values: pd.DataFrame(values).to_pickle(path)),
        ("text.pkl", lambda path, values: path.write_bytes(pickle.dumps([f"{x:.4f}" for x in values.ravel()]))),
        ("two.pkl", to_open_file(lambda file, values: [pickle.dump(each, file) for each in (np.ones(4), values)])),
        ("two.npy", to_open_file(lambda file, values: [np.save(file, each) for each in (np.ones(4), values)])),
        ("mixed.pkl", lambda path, values: path.write_bytes(pickle.dumps([torch.ones(4), values]))),
        ("array.pt", to_open_file(lambda file, values: torch.save([torch.ones(4), values], file))),
        ("floats.pt", to_open_file(lambda file, values: torch.save([torch.ones(4), values.tolist()], file))),
        ("scores.msgpack", write_flax),
        ("scores.json", write_atomically),
        ("folder", write_folder),
        ("scores.h5", to_open_file(write_hdf5)),
        ("scores.parquet", to_open_file(lambda file, x: pyarrow.parquet.write_table(pa.table({"a": list(x)}), file))),
        ("scores.feather", lambda path, values: pd.DataFrame(values).to_feather(path)),
        ("scores.db", write_database),
        ("scores.mat", lambda path, values: scipy.io.savemat(path, {"out": {"scores": values}})),
        ("scores.png", lambda path, values: Image.fromarray((128 + 60 * values).astype(np.uint8)).save(path)),
        ("scores.wav", lambda path, values: scipy.io.wavfile.write(path, 8000, (1e4 * values).astype(np.int16))),
    ],
)
def test_numbers_that_python_writes_to_a_file_are_compared(x, tmp_path, name, write):
    def saving(prefix, centre, dtype=torch.float32):
        def save(x):
            (tmp_path / "time.txt").write_text(f"finished at {time.time()}")
            write(tmp_path / f"{prefix}{name}", centre(x.to(dtype).sin().float().numpy()))

        return save

    reference = saving("reference_", lambda values: values - values.mean(0))
    assert_clean(ts.compare(saving("", lambda x: x - (x / 8).sum(0), torch.float16), (x,), against=reference))
    wrong = 6 if name in ("half.pkl", "scores.png") else 7.9
    report = ts.compare(saving("", lambda values: values - values.sum(0) / wrong), (x,), against=reference)
    assert "Python's own arithmetic" in refusal(report) and name in report.unchecked[0].what


def test_other_bytes_in_an_unknown_format_are_unchecked(x, tmp_path):
    def saving(gain, dtype=torch.float32):
        def save(x):
            (tmp_path / "sound.pcm").write_bytes((x.to(dtype).sin().float().numpy() * gain).astype(np.int32).tobytes())

        return save

    assert_clean(ts.compare(saving(32767), (x,), against=saving(32767)))
    assert "write other bytes" in refusal(ts.compare(saving(16384), (x,), against=saving(32767)))
    assert "write other bytes" in refusal(ts.compare(saving(16384, torch.float16), (x,), against=saving(32767)))


def test_pickle_gives_its_arrays_and_runs_none_of_its_code(tmp_path):
    import jax.numpy as jnp

    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    contents = contents_of(pickle.dumps(collections.OrderedDict(step=7, weights=jnp.arange(3.0), other=Maker())))
    assert ([each.tolist() for each in contents.arrays], contents.text) == ([[0, 1, 2]], "7")
    assert not (tmp_path / "made").exists()


def test_database_with_a_write_ahead_log_is_read(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "scores.db")) as database:
        database.executescript("pragma journal_mode=wal; create table scores (score); insert into scores values (42)")
    assert "VALUES(42)" in contents_of((tmp_path / "scores.db").read_bytes()).text


def test_safetensors_of_numpy_are_read_unless_the_run_saved_tensors(tmp_path):
    opened, path = OpenedFiles(str(tmp_path)), str(tmp_path / "scores.safetensors")
    code = f"import numpy, safetensors.numpy; safetensors.numpy.save_file(dict(a=numpy.ones(9)), {path!r})"
    subprocess.run([sys.executable, "-c", code], env=os.environ | opened.environment, check=True)
    (written,) = read_written(opened.written_parts(), has_saved_tensors=False)
    assert [each.counts for each in written.arrays] == [(9, 0)]
    assert not read_written(opened.written_parts(), has_saved_tensors=True)


def test_an_array_that_only_one_file_holds_is_unchecked(x, tmp_path):
    def saving(count):
        return lambda x: np.savez(tmp_path / "scores.npz", *[x.sin().numpy()] * count)

    assert "it holds 2 arrays, and the reference's 1" in refusal(ts.compare(saving(2), (x,), against=saving(1)))


def test_saved_tensors_may_differ_by_rounding_whatever_the_file_s_name(x, tmp_path):
    def saving(dtype):
        def save(x):
            print(x.sum().item())
            with (tmp_path / "model.out").open("wb") as file:
                torch.save(x.to(dtype).sin(), file)

        return save

    assert_clean(ts.compare(saving(torch.bfloat16), (x,), against=saving(torch.float32)))


FROM_C = """
import sys, h5py, torch
values = torch.arange(16.0).sin().numpy()
with h5py.File("scores.h5", "w") as file:
    file["scores"] = values / float(sys.argv[1])
"""


def test_a_file_that_c_code_writes_is_compared(tmp_path):
    (tmp_path / "program.py").write_text(FROM_C)
    compared = run("--against", "program.py 8", "program.py", "7.9", cwd=tmp_path, command="compare")
    assert (compared.status, [each.what for each in compared.report.unchecked]) == (2, ["an array in scores.h5"])
