"""Tar archives, .nemo, and files that were compressed as a whole."""

import bz2
import gc
import gzip
import lzma
import os
import subprocess
import tarfile
import tempfile
import tracemalloc
import zipfile

import lz4.frame
import numpy as np
import psutil
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp
import zstandard

import tensorsan as ts
from files.stored import assert_holds, cut, faulty, healthy, refusal, rows, saved, write_tar
from tensorsan._files import limits
from tensorsan._files.readers import compressed, compression

GOOD, BAD = saved(np.save, healthy()), saved(np.save, faulty())
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": zstandard.compress,
    "lz4": lz4.frame.compress,
}


def pt(content):
    return saved(lambda file: torch.save(content, file))


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": str(target)}


@pytest.mark.parametrize("options", ["--format=gnu", "--format=posix -z", "--format=ustar"])
def test_a_folder_that_tar_packed(tmp_path, options):
    (folder := tmp_path / "checkpoint-5" / ("deep" * 20)).mkdir(parents=True)
    torch.save({"w": torch.from_numpy(faulty())}, folder / "модель.pt")
    safetensors.numpy.save_file({"w": healthy()}, folder.parent / "model.safetensors")
    (folder.parent / "config.json").write_text("{}")
    (folder.parent / "latest").symlink_to(folder.name)
    subprocess.run(["tar", *options.split(), "-cf", "packed", "./checkpoint-5"], cwd=tmp_path, check=True)
    assert_holds(tmp_path / "packed", {f"{folder.name}/модель.pt.w": faulty(), "model.safetensors.w": healthy()})


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_each_compression(tmp_path, ending):
    large, compress = np.tile(faulty(), (9000, 1)), COMPRESSORS[ending]
    data = write_tar(tmp_path / "plain", {"a": saved(np.save, large), "b": GOOD}).read_bytes()
    path = tmp_path / f"m.tar.{ending}"
    for packed in (compress(data[:700]) + compress(data[700:]) + bytes(4), compress(data)):
        path.write_bytes(packed)
        assert_holds(path, {"a": large, "b": healthy()})
    assert "cut short" in refusal(cut(path, 1))
    path.write_bytes(compress(BAD))
    assert rows(path).popitem()[1].nan == 1
    path.write_bytes(compress(b""))
    assert refusal(path).endswith("the file is empty")


def test_the_checksum_of_compressed_data_is_verified(tmp_path):
    data = bytearray(gzip.compress(saved(np.save, healthy((600, 600))), 0))
    data[-100] ^= 1
    (tmp_path / "m").write_bytes(data)
    assert "incorrect data check" in refusal(tmp_path / "m")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_nemo(tmp_path, mode):
    beside = {".": {"type": tarfile.DIRTYPE}, "./model_config.yaml": b"rate: 1", "./0a_tokenizer.model": bytes(99)}
    weights = pt({"encoder.weight": torch.from_numpy(faulty())})
    write_tar(path := tmp_path / "m.nemo", {**beside, "./model_weights.ckpt": weights}, mode)
    assert_holds(path, {"encoder.weight": faulty()})
    (tmp_path / "good").write_bytes(GOOD)
    write_tar(path, beside, mode)
    assert refusal(tmp_path) == f"{path}: it holds no tensors"


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_in_a_tar_is_reported(tmp_path):
    dcp.save({"a": torch.ones(2), "b": torch.ones(2)}, checkpoint_id=tmp_path / "weights", no_dist=True)
    with tarfile.open(tmp_path / "m.nemo", "w") as archive:
        archive.add(tmp_path / "weights", "model_weights")
    assert refusal(tmp_path / "m.nemo").endswith("which is read only from a folder; unpack it first")


def test_a_tar_that_is_not_whole(tmp_path):
    (tmp_path / "good").write_bytes(GOOD)
    whole = write_tar(path := tmp_path / "epoch_2.tar", {"a": GOOD, "b": GOOD}).read_bytes()
    causes = {
        b"": "the file is empty",
        bytes(10240): "it starts with zeros",
        whole[:1024]: "cut short",
        whole[:1600]: "cut short",
        whole[:2048]: "cut short",
        whole[:1024] + b"?" + whole[1025:]: "its tar makes no sense from byte 1,024",
        whole[:1024] + bytes(512) + whole[1536:]: "its tar makes no sense from byte 1,024",
        whole[:1024] + bytes(3 << 20): "it ends with zeros",
    }
    for content, why in causes.items():
        path.write_bytes(content)
        assert why in refusal(tmp_path)
    path.write_bytes(write_tar(path, {"a": BAD, "b": GOOD}).read_bytes()[:1600])
    assert [finding.origin.tensor for finding in ts.scan(path).findings] == ["a"]


def test_a_missing_shard_in_a_tar(tmp_path):
    shard, index = "m-00001-of-00002.safetensors", b'{"weight_map": {"w": "a", "v": "b"}}'
    assert "its shard m-00002-of-00002.safetensors is not" in refusal(write_tar(tmp_path / "t", {shard: GOOD}))
    assert "its shard b is not" in refusal(write_tar(tmp_path / "t", {"m.index.json": index, "a": GOOD}))
    assert len(rows(write_tar(tmp_path / "t", {"m.index.json": index, "a": GOOD, "b": GOOD}))) == 2


@pytest.mark.parametrize(("content", "why"), [(b"", "the file is empty"), (b'{"a": {}', "its JSON is cut short")])
def test_a_broken_state_file_in_a_tar(tmp_path, content, why):
    write_tar(tmp_path / "code.tar", {"config.json": content})
    write_tar(tmp_path / "step.tar", {"w": GOOD, "trainer_state.json": content})
    assert why in refusal(tmp_path).partition("step.tar, trainer_state.json: ")[2]


def test_no_name_and_no_link_leads_out_of_a_tar(tmp_path):
    (outside := tmp_path / "outside.npy").write_bytes(BAD)
    (tmp_path / "in").mkdir()
    members = {
        "../outside.npy": GOOD,
        "../made.npy": GOOD,
        str(outside): GOOD,
        "absolute": link(outside),
        "relative": link("../../outside.npy"),
        "hard": link("in/../../../outside.npy", tarfile.LNKTYPE),
        "loop": link("loop"),
        "device": {"type": tarfile.CHRTYPE},
    }
    report = ts.scan(write_tar(tmp_path / "in" / "t", members))
    assert [row.finite for row in report.tensors] == [True] * 3
    assert [part.what.rpartition(" ")[2] for part in report.unchecked] == ["absolute", "relative", "hard", "loop"]
    assert all(part.why.endswith("which is not in the archive") for part in report.unchecked)
    assert (sorted(each.name for each in tmp_path.rglob("*")), outside.read_bytes()) == (
        ["in", "outside.npy", "t"],
        BAD,
    )


def test_links_inside_a_tar(tmp_path):
    members = {"snapshot/m.bin": link("../blobs/0a"), "blobs/0a": BAD, "same": link("blobs/0a", tarfile.LNKTYPE)}
    assert_holds(write_tar(tmp_path / "t", members), {"blobs/0a": faulty()})
    assert refusal(write_tar(tmp_path / "t", {**members, "blobs/0a": b""})).endswith("m.bin: the file is empty")


def test_a_sparse_member_is_reported(tmp_path):
    (tmp_path / "w.npy").write_bytes(GOOD)
    os.truncate(tmp_path / "w.npy", 1 << 20)
    subprocess.run(["tar", "--sparse", "--hole-detection=raw", "-cf", "t", "w.npy"], cwd=tmp_path, check=True)
    assert "w.npy: " in refusal(tmp_path / "t")


def test_the_steps_of_a_run_of_tars(tmp_path):
    for step, content in {1: GOOD, 2: GOOD, 3: BAD}.items():
        write_tar(tmp_path / f"step_{step}.tar.gz", {f"step_{step}/w": content}, "w:gz")
    report = ts.scan(tmp_path)
    assert [(row.name, row.nan) for row in report.tensors] == [("w", 0), ("w", 0), ("w", 1)]
    assert report.scan.resume_from == str(tmp_path / "step_2.tar.gz")


def spy_on(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_an_archive_is_unpacked_a_few_times_however_many_members_it_has(tmp_path, monkeypatch):
    inner = write_tar(tmp_path / "a", {"w": BAD}, "w:gz").read_bytes()
    kinds = [pt(torch.from_numpy(faulty())), saved(np.savez_compressed, w=faulty()), inner]
    members = {str(number): kinds[number % 3] for number in range(60)}
    for name in "abc":
        write_tar(tmp_path / name, members, "w:gz")
    with zipfile.ZipFile(tmp_path / "d", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(write_tar(tmp_path / "plain", dict.fromkeys(members, BAD)), "inner")
    unpacked, inflated = spy_on(monkeypatch, compressed, "_decoded"), spy_on(monkeypatch, compression, "inflate")
    assert [row.nan for row in rows(*(tmp_path / name for name in "abcd")).values()] == [1] * 120
    assert sum(getattr(region.source, "path", "").endswith("b") for region, _ in unpacked) <= 4
    assert sum(getattr(region.source, "path", "").endswith("d") for region, *_ in inflated) <= 6


def test_memory_and_the_disk_hold_one_archive_at_most(tmp_path, monkeypatch):
    def temporary_files():
        return len(os.listdir("/proc/self/fd")) - usual

    packed = gzip.compress(saved(np.save, np.ones(4 << 20, "f4")), 1)
    for number in range(4):
        (tmp_path / f"{number}.gz").write_bytes(packed)
    rows(tmp_path / "0.gz")
    gc.collect()
    usual, most, make = psutil.Process().num_fds() + 1, [], tempfile.TemporaryFile
    monkeypatch.setenv("TENSORSAN_THREADS", "1")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: most.append(temporary_files()) or make(**options))
    tracemalloc.start()
    try:
        assert len(rows(tmp_path)) == 4
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()
    assert max(most) <= 2
    assert temporary_files() <= 0


def test_unpacking_never_fills_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 1 << 62)
    assert "set TMPDIR to a larger disk" in refusal(write_tar(tmp_path / "t", {"w": GOOD}, "w:gz"))
