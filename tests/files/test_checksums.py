"""A zip's checksums: every flipped bit of a member is noticed, and no tensor is read twice for it."""

import io
import random
import zipfile
import zlib

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorsan as ts
from files.stored import healthy, refusal
from tensorsan._census import cpu
from tensorsan._files import counting
from tensorsan._files.scanning import Plan

MISMATCH = "damaged: it fails its zip checksum"


def members(path):
    """Where the data of each lies."""
    data, places = path.read_bytes(), {}
    for info in zipfile.ZipFile(path).infolist():
        at = info.header_offset
        start = at + 30 + sum(int.from_bytes(data[at + offset : at + offset + 2], "little") for offset in (26, 28))
        places[info.filename] = range(start, start + info.compress_size)
    return places


def flip(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("widest", [0, 128, 256])
def test_the_native_crc_is_zlibs(widest):
    generator = random.Random(widest)
    data = np.frombuffer(generator.randbytes(400_000), np.uint8)
    for size in (*range(700), 300_001):
        start, before = generator.randrange(64), generator.getrandbits(32)
        piece = data[start : start + size].tobytes()
        assert cpu.crc32(data.ctypes.data + start, size, before, widest) == zlib.crc32(piece, before)
        assert cpu.crc32_combine(before, zlib.crc32(piece), size) == zlib.crc32(piece, before)


def test_a_crc_combines_across_more_than_four_gibibytes():
    half = 3 << 30
    assert cpu.crc32_combine(7, 0, 2 * half) == cpu.crc32_combine(cpu.crc32_combine(7, 0, half), 0, half) != 7


def views(path):
    base = torch.from_numpy(healthy((900, 700)))
    tensors = {"whole": base, "tied": base, "turned": base.T, "columns": base[:, 5:9], "rows": base[100:800]}
    torch.save({**tensors, "corner": base.clone()[3:5], "none": torch.ones(0), "step": 3}, path)


def npz(path, save=np.savez):
    with path.open("wb") as file:
        save(file, a=healthy((600, 600)), b=np.asfortranarray(healthy()), c=np.arange(3))


def nested(path, method=zipfile.ZIP_STORED):
    torch.save({"w": torch.from_numpy(healthy())}, inner := io.BytesIO())
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("model.pt", inner.getvalue())
        archive.writestr("notes.txt", "a member that no reader takes\n" * 1000)


@pytest.mark.parametrize("write", [views, npz, nested])
def test_no_flipped_bit_of_any_member_goes_unnoticed(tmp_path, write):
    write(path := tmp_path / "m")
    assert ts.scan(path).verdict == "clean"
    choose = random.Random(0).choice
    for name, place in members(path).items():
        for at in {place[0], place[-1], choose(place), choose(place)} if place else ():
            flip(path, at)
            assert ts.scan(path).unchecked, (name, at)
            flip(path, at)


def test_a_compressed_member_is_read_to_its_end(tmp_path):
    torch.save({"w": torch.zeros(600_000)[:4]}, inner := io.BytesIO())
    with (
        zipfile.ZipFile(inner) as source,
        zipfile.ZipFile(path := tmp_path / "m", "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in source.namelist():
            archive.writestr(name, source.read(name))
        archive.getinfo("archive/data/0").CRC ^= 1
    assert refusal(path) == f"{path}, w: damaged: its compressed data fails its checksum"


def test_the_damaged_tensor_is_named_and_a_filter_may_leave_it_out(tmp_path):
    torch.save({"a": torch.ones(9, 9), "b": torch.ones(9, 9)}, path := tmp_path / "m.pt")
    flip(path, members(path)["m/data/1"][8])
    assert refusal(path) == f"{path}, b: {MISMATCH}"
    assert ts.scan(path, include="b").verdict == "incomplete"
    assert ts.scan(path, include="a").verdict == "clean"


def test_a_file_that_pytorch_wrote_without_checksums(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        views(path := tmp_path / "m")
    assert {info.CRC for info in zipfile.ZipFile(path).infolist()} == {0}
    assert ts.scan(path).verdict == "clean"


def test_no_other_zip_may_leave_its_checksum_out(tmp_path):
    np.save(array := io.BytesIO(), healthy())
    with zipfile.ZipFile(path := tmp_path / "m.npz", "w") as archive:
        archive.writestr("w.npy", array.getvalue())
        archive.getinfo("w.npy").CRC = 0
    assert refusal(path).endswith(MISMATCH)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_chunks_of_a_distributed_checkpoint(tmp_path):
    dcp.save({"w": torch.ones(600, 600)}, checkpoint_id=tmp_path, no_dist=True)
    flip(shard := tmp_path / "__0_0.distcp", members(shard)["archive/data/0"][-4])
    assert refusal(tmp_path) == f"{tmp_path}, w: {MISMATCH}"


def test_ranks_verify_one_tensor_together_and_read_it_once(tmp_path, monkeypatch):
    torch.save({"w": torch.from_numpy(healthy((2000, 1000)))}, path := tmp_path / "m.pt")
    again, crc = [], counting._Buffer.crc
    monkeypatch.setattr(counting._Buffer, "crc", lambda *given: again.append(given[3] - given[2]) or crc(*given))
    for verdict in ("clean", "incomplete"):
        plan, together = Plan([str(path)]), counting.Results({}, {})
        for rank in (2, 0, 1):
            together.absorb(counting.count(plan.tensors, None, rank, 3))
        assert plan.report(together).verdict == verdict
        flip(path, members(path)["m/data/0"][4_000_000])
    assert 0 < sum(again) < 1000


def test_members_that_overlap_are_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "m.npz", "w") as archive:
        archive.writestr("a.npy", b"")
        archive.writestr("b.npy", bytes(5000))
        archive.getinfo("a.npy").compress_size = 5000
    assert "more bytes than the file has" in refusal(path)
