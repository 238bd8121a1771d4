"""Which files that no reader takes are reported, and which are passed over."""

import gzip
import os
import py_compile
import sqlite3
import struct
import wave
import zipfile
import zlib
from contextlib import closing

import numpy as np
import pytest
import sentencepiece

import tensorsan as ts
from files.stored import faulty, healthy, refusal, saved, write_tar

RAW = healthy((40, 40)).tobytes()
LOG = "".join(f"\x1b[32m{step}%|████▏ | 损失 0.{step}\x1b[0m\r" for step in range(900)) + "\n"


def png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", len(RAW), 1, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0" + RAW)) + chunk(b"IEND", b"")


def write_companions(folder):
    files = {
        "slurm-7.out": LOG.encode(),
        "stdout": LOG.encode(),
        "output_step_5": LOG.encode(),
        "windows": LOG.encode("utf-16"),
        "chinese": "损失 下降\n".encode("gbk") * 900,
        "two_writers.log": bytes(9000) + LOG.encode(),
        "old.log.1.gz": gzip.compress(LOG.encode()),
        "being_written.gz": gzip.compress(LOG.encode() * 9)[:-20],
        "trace.json.gz": gzip.compress(b"{}"),
        "formula": b"x^2 + y^2 is the loss that we use\n",
        "sample_step_5": png(),
        "events.out.tfevents.1700000000.host.1.0": RAW,
        "tokenizer.bin": RAW,
        "done": b"",
        ".DS_Store": b"\0\0\0\1Bud1" + RAW,
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with wave.open(str(folder / "speech"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(RAW)
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        database.execute("create table runs (loss real)")
    with (folder / "en.model").open("wb") as file:
        text = iter(["a tensor of finite numbers"])
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=text, model_writer=file, model_type="char", minloglevel=2
        )
    py_compile.compile(__file__, str(folder / "compiled"))
    (folder / ".git" / "objects").mkdir(parents=True)
    (folder / ".git" / "objects" / "0a").write_bytes(RAW)


def test_companions_leave_a_folder_healthy(tmp_path):
    (folder := tmp_path / "run").mkdir()
    write_companions(folder)
    np.save(folder / "w.npy", healthy())
    report = ts.scan(folder)
    assert (report.verdict, report.unchecked, report.warnings) == ("clean", (), ())
    assert set(map(os.path.basename, report.scan.passed_over)) == set(os.listdir(folder)) - {"w.npy", ".DS_Store"}
    members = {str(path.relative_to(tmp_path)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    report = ts.scan(write_tar(tmp_path / "run.tar", members))
    assert (report.verdict, report.unchecked, len(report.tensors)) == ("clean", (), 1)


UNREAD = {
    "raw": RAW,
    "small": RAW[:64],
    "constant": np.full(99, 0.1, "f4").tobytes(),
    "reserved": bytes(5000) + RAW,
    "after a header in text": b"layer dense 40 40\n" * 900 + RAW,
    "compressed": gzip.compress(RAW),
}


@pytest.mark.parametrize("name", ["net", "net.dat", "net.txt", "net.png", "latest", ".net", ".old/net"])
@pytest.mark.parametrize("content", UNREAD)
def test_numbers_that_are_not_read_are_unchecked_under_any_name(tmp_path, name, content):
    (path := tmp_path / "run" / name).parent.mkdir(parents=True)
    path.write_bytes(UNREAD[content])
    np.save(good := tmp_path / "run" / "w.npy", healthy())
    assert refusal(tmp_path).startswith(f"{path}: ")
    assert refusal(good, path).startswith(f"{path}: ")


def test_numbers_that_are_not_read_are_unchecked_in_an_archive(tmp_path):
    members = {"w.npy": saved(np.save, healthy()), "net": RAW}
    with zipfile.ZipFile(tmp_path / "z", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    for path in (tmp_path / "z", write_tar(tmp_path / "t", members)):
        assert refusal(path).startswith(f"{path}, net: not in a format")


@pytest.mark.parametrize("name", [".w.npy", ".checkpoints/w.npy", "notes.txt"])
def test_weights_are_read_under_any_name(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(saved(np.save, faulty()))
    assert [finding.origin.file for finding in ts.scan(tmp_path).findings] == [str(tmp_path / name)]


@pytest.mark.parametrize("layout", ["net_{}.sav", "step_{}/net"])
def test_an_empty_file_that_is_named_like_a_checkpoint(tmp_path, layout):
    for step, content in {1: saved(np.save, healthy()), 2: b""}.items():
        (path := tmp_path / layout.format(step)).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        (tmp_path / f"step_{step}.done").touch()
    report = ts.scan(tmp_path)
    assert (str(path), "the file is empty") in [(part.what, part.why) for part in report.unchecked]
    assert [os.path.basename(each) for each in report.scan.passed_over] == ["step_1.done", "step_2.done"]


def test_what_else_a_project_holds(tmp_path):
    np.save(tmp_path / "w.npy", np.ones(2))
    (tmp_path / "GGUF.md").write_text("GGUF files are made by the converter.")
    with zipfile.ZipFile(tmp_path / "scores.xlsx", "w") as sheet:
        sheet.writestr("xl/printerSettings/printerSettings1.bin", bytes(range(130, 250)))
    for name in ("env/pyvenv.cfg", "env/lib/python3/site-packages/a.pth", "node_modules/a/a.bin"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("import os")
    assert ts.scan(tmp_path).verdict == "clean"
    np.save(tmp_path / "env" / "w.npy", [np.nan])
    assert ts.scan(tmp_path).verdict == "findings"
