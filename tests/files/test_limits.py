"""Files past a limit are refused under a memory cap, and no mutation of a good file breaks a parser."""

import gzip
import io
import json
import lzma
import pickle
import random
import struct
import sys
import tarfile
import zipfile

import gguf
import h5py
import joblib
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp

import tensorsan as ts
from commands import call
from files.stored import faulty, healthy, raw_safetensors, refusal, saved, write_gguf, write_onnx, write_tar
from tensorsan._files import counting, limits

CAPPED = """
import resource, sys, h5py, tensorsan
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
print(tensorsan.scan(sys.argv[1]).to_json())
"""
GGUF = b"GGUF" + struct.pack("<I", 3)
GGUF_KEY = GGUF + struct.pack("<QQQ", 0, 1, 1) + b"k"


def nested_onnx(depth):
    def field(tag, content):
        return tag + bytes([len(content) & 0x7F | 0x80, len(content) >> 7]) + content

    graph = b""
    for _ in range(depth):
        graph = field(b"\x0a", field(b"\x2a", field(b"\x32", graph)))
    return b"\x08\x08" + field(b"\x3a", graph)


def zipped(content, name="inner", claimed=None):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
        archive.filelist[0].file_size = claimed or len(content)
    return buffer.getvalue()


def tar_header(size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("w.npy")
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def gzipped(content, times):
    return gzipped(gzip.compress(content), times - 1) if times else content


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_limits(tmp_path):
    array = saved(np.save, healthy())
    doubling = b"\x80\x02]q\0" + b"h\0h\0\x86q\0" * 100
    contents = {
        "header": (struct.pack("<Q", 2**62) + b'{"a": {', "limit of 100,000,000 bytes in a header"),
        "gguf_tensors": (GGUF + struct.pack("<QQ", 2**60, 0), "limit of 500,000 tensors"),
        "gguf_strings": (GGUF_KEY + struct.pack("<IIQ", 9, 8, 2**60), "strings in a header"),
        "gguf_string": (GGUF_KEY + struct.pack("<IQ", 8, 2**60), "bytes in a header"),
        "gguf_deep": (GGUF_KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000, "limit of 200 levels"),
        "onnx_deep": (nested_onnx(1000), "limit of 200 levels"),
        "npy_header": (b"\x93NUMPY\2\0" + struct.pack("<I", 2**31), "bytes in a header"),
        "pickle_deep": (b"\x80\x02}N" + b"\x85" * 200_000 + b"Ns.", "limit of 200 levels"),
        "pickle_stack": (b"\x80\x02" + b"]" * 5_000_000, "values on a pickle's stack"),
        "pickle_bytes": (b"\x80\x04\x8e" + struct.pack("<Q", 2**50), "cut short"),
        "pickle_memo": (b"\x80\x02Nr\xff\xff\xff\x7f.", None),
        "pickle_doubling": (doubling + b"}h\0Ns.", None),
        "zip_size": (zipped(bytes(1000), "w.npy", 2**40), "bytes once unpacked"),
        "zip_deep": (zipped(zipped(zipped(zipped(zipped(zipped(b"")))))), "archives inside each other"),
        "gzip_deep": (gzipped(array, 6), "archives inside each other"),
        "lzma_window": (b"\x5d\0\0\0\x80" + lzma.compress(array, lzma.FORMAT_ALONE)[5:], "memory for a decoder"),
        "tar_name": (tar_header(2**40, tarfile.GNUTYPE_LONGNAME), "32,768 bytes in a tar header"),
        "tar_pax": (tar_header(2**40, tarfile.XHDTYPE), "32,768 bytes in a tar header"),
        "tar_chain": (tar_header(0, tarfile.XHDTYPE) * 5000, "32,768 bytes in a tar header"),
        "tar_size": (tar_header(2**60), "cut short"),
        "tar_negative": (tar_header(0, tarfile.DIRTYPE) + tar_header(-512) + bytes(1024), "negative"),
        "msgpack_deep": (b"\x81\xa1a" * 100_000, "limit of 200 levels"),
        "msgpack_wide": (b"\x81\xa1a\xdd\xff\xff\xff\xff", "values in a msgpack file"),
        "msgpack_size": (b"\x81\xa1a\xc9\xff\xff\xff\xff\x01", "cut short"),
        "equinox_line": (b'{"a": "' + b"a" * (1 << 20) + b'"}\n' + array, "not in a format that tensorsan reads"),
    }
    for name, (content, _) in contents.items():
        (tmp_path / name).write_bytes(content)
    raw_safetensors(tmp_path / "json_deep", b'{"a":' + b"[" * 100_000)
    raw_safetensors(tmp_path / "json_wide", b'{"a":[' + b"[]," * 20_000_000 + b"[]]}")
    with h5py.File(tmp_path / "hdf5_size", "w") as file:
        file.create_dataset("w", (2**25, 2**25), "f4", chunks=(64, 64))

    class Overlapping:
        def __reduce__(self):
            return torch._utils._rebuild_tensor, (torch.ones(2**16).storage(), 0, (2**14,) * 3, (1,) * 3)

    torch.save(Overlapping(), tmp_path / "overlap")
    causes = {name: why for name, (_, why) in contents.items() if why}
    causes |= {"json_deep": "limit on nesting", "json_wide": "500,000 tensors", "hdf5_size": "once unpacked"}
    causes["overlap"] = "a view that overlaps itself"

    done = call(sys.executable, "-c", CAPPED, ".", cwd=tmp_path, OPENBLAS_NUM_THREADS="1")
    refused = {part["what"].partition(",")[0]: part["why"] for part in json.loads(done.stdout)["unchecked"]}
    assert refused.keys() == causes.keys()
    assert {name: why for name, why in refused.items() if causes[name] not in why} == {}


@pytest.mark.parametrize(
    ("limit", "kind", "why"),
    [
        ("TAR_MEMBERS", "tar", "members in a tar"),
        ("HEADER_BYTES", "tar", "bytes in a header"),
        ("NAME_LENGTH", "tar", "characters in a name"),
        ("MSGPACK_VALUES", "msgpack", "values in a msgpack file"),
        ("MSGPACK_CHUNKS", "msgpack", "chunks in an array"),
        ("UNPACKED_BYTES", "tar.gz", "bytes once unpacked"),
        ("UNPACKED_BYTES", "joblib.z", "bytes once unpacked"),
        ("TENSORS", "equinox", "tensors in a file"),
    ],
)
def test_limits_that_only_a_large_file_reaches(tmp_path, monkeypatch, limit, kind, why):
    WRITERS[kind](path := tmp_path / "m")
    monkeypatch.setattr(limits, limit, 1)
    monkeypatch.setattr(limits, "UNPACKED_RATIO", 0)
    assert f"past the limit of 1 {why}" in refusal(path)


def tensors():
    base = torch.from_numpy(faulty())
    return {"a": base, "b": base.T[1:], "c": base.to(torch.float8_e5m2), "d": {"n": 1.5, "x": healthy((2, 2))}}


def write_index(path):
    safetensors.numpy.save_file({"a": faulty()}, path.with_name("shard"))
    path.write_text(json.dumps({"metadata": {}, "weight_map": {"a": "shard"}}))


def write_distributed(path):
    dcp.save({"a": tensors()["a"], "n": 1}, checkpoint_id=path.parent, no_dist=True)
    return path.with_name(".metadata")


def write_model(path):
    typed = onnx.helper.make_tensor("t", onnx.TensorProto.FLOAT16, [2, 2], healthy((4,)))
    body = onnx.helper.make_graph([onnx.helper.make_node("Constant", [], ["k"], value=typed)], "body", [], [])
    initializers = [onnx.numpy_helper.from_array(faulty((2, 3)), "a"), onnx.numpy_helper.from_array(faulty(), "b")]
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 100}
    write_onnx(path, initializers, [onnx.helper.make_node("Loop", [], [], body=body)], **options)


def write_blocks(path):
    blocks = gguf.quantize(healthy((8, 64)), gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0
    write_gguf(path, {"q": blocks, "a": faulty()}, vocabulary=["a", "bc"])


def with_file(save):
    def write(path):
        with path.open("wb") as file:
            save(file)

    return write


def write_archive(path, mode):
    members = {"run/" + "long" * 30: saved(np.save, faulty()), "run/link": {"type": tarfile.SYMTYPE, "linkname": "."}}
    write_tar(path, {**members, "run/config.yaml": b"rate: 0.1"}, mode)
    if mode == "w":  # Without the padding, in which most mutations would land.
        blocks = -(-len(path.read_bytes().rstrip(b"\0")) // 512)
        path.write_bytes(path.read_bytes()[: 512 * (blocks + 2)])


def write_flax(path):
    from flax import serialization

    tree = {"a": faulty((2, 3)), "big": faulty((3, 4)), "rest": [np.float16(1), 1.5, 2j, "text", None]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serialization, "MAX_CHUNK_SIZE", 28)
        path.write_bytes(serialization.msgpack_serialize(tree))


def write_joblib(path, compress):
    joblib.dump({"a": np.asfortranarray(faulty((2, 3))), "b": np.array([healthy((2,)), None], object)}, path, compress)


def write_equinox(path):
    import equinox

    with path.open("wb") as file:
        file.write(b'{"width": 2}\n')
        equinox.tree_serialise_leaves(file, [faulty((2, 3)), 1.5])


def write_exported(path):
    model = torch.nn.Linear(8, 6)
    model.weight.data = torch.from_numpy(faulty())
    with path.open("wb") as file:
        torch.export.save(torch.export.export(model, (torch.ones(8),)), file)


WRITERS = {
    "safetensors": lambda path: safetensors.numpy.save_file({"a": faulty(), "b": np.arange(3)}, path),
    "index": write_index,
    "torch": lambda path: torch.save(tensors(), path),
    "legacy": lambda path: torch.save(tensors(), path, _use_new_zipfile_serialization=False),
    "pickle": with_file(lambda file: pickle.dump({"a": faulty((2, 3)), "b": [np.float16(1), {2}]}, file, 5)),
    "distributed": write_distributed,
    "gguf": write_blocks,
    "npy": with_file(lambda file: np.save(file, np.asfortranarray(faulty()))),
    "npz": with_file(lambda file: np.savez_compressed(file, a=faulty(), b=np.zeros(2, "f4,i2"))),
    "onnx": write_model,
    "tar": lambda path: write_archive(path, "w"),
    "tar.gz": lambda path: write_archive(path, "w:gz"),
    "msgpack": write_flax,
    "joblib": lambda path: write_joblib(path, 0),
    "joblib.z": lambda path: write_joblib(path, 3),
    "joblib.xz": lambda path: write_joblib(path, ("xz", 1)),
    "equinox": write_equinox,
    "exported": write_exported,
}


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data))
        extreme = rng.choice([b"\xff" * 8, b"\xff\xff\xff\x7f", bytes(4), b"9", b"-", b"\x80"])
        change = rng.choice([bytes([data[at] ^ 1 << rng.randrange(8)]), rng.randbytes(1), extreme])
        data[at : at + rng.choice([len(change)] * 4 + [0, 3])] = change
    return data


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", WRITERS)
def test_mutations(tmp_path, monkeypatch, kind):
    """Whatever the bytes, there is a report, and a kernel is only shown what was read from the file."""
    strays, count = [], counting.cpu.count

    def census(buffer, piece, census=counting._Buffer.census):
        def checked(address, code, shape, strides, band, offset):
            last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
            if min((offset, *strides)) < 0 or last + piece.storage.value_bits > 8 * (buffer._end - buffer._begin):
                strays.append(piece)
            return count(address, code, shape, strides, band, offset)

        monkeypatch.setattr(counting.cpu, "count", checked)
        return census(buffer, piece)

    monkeypatch.setattr(counting._Buffer, "census", census)
    path = WRITERS[kind](tmp_path / "m") or tmp_path / "m"
    good, rng, verdicts = path.read_bytes(), random.Random(kind), set()
    assert (ts.scan(path).verdict, ts.scan(path).unchecked) == ("findings", ())
    for _ in range(200):
        path.write_bytes(mutate(good, rng))
        report = ts.scan(path)
        assert ts.Report.from_json(report.to_json()) == report
        verdicts.add(report.verdict)
    assert not strays
    assert "incomplete" in verdicts
    for length in rng.sample(range(len(good)), min(len(good), 40)):
        path.write_bytes(good[:length])
        # Nothing marks the last of Equinox's arrays, so a cut just before one cannot be seen.
        unseen = kind == "equinox" and good[length:].startswith(b"\x93NUMPY") and b"NUMPY" in good[:length]
        assert unseen or ts.scan(path).unchecked, f"cut to {length} bytes"


def test_mutations_of_hdf5(tmp_path):
    """Its parser is a C library, so the scan runs in a process of its own, under the memory cap."""
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["a"] = faulty()
        file.create_dataset("group/b", data=healthy((4, 4)), chunks=(2, 2), compression="gzip")
        file.attrs.update(name="text", scales=[1.0, 2.0])
    good, rng = buffer.getvalue(), random.Random("hdf5")
    cuts = {f"cut{length}.h5": good[:length] for length in rng.sample(range(len(good)), 20)}
    for name, content in ({f"{number}x.h5": mutate(good, rng) for number in range(150)} | cuts).items():
        (tmp_path / name).write_bytes(content)
    done = call(sys.executable, "-c", CAPPED, ".", cwd=tmp_path, OPENBLAS_NUM_THREADS="1")
    report = ts.Report.from_json(done.stdout)
    refused = {part.what.partition(",")[0] for part in report.unchecked}
    assert refused > cuts.keys()
    # None is passed over: each is refused, or its tensors are counted.
    assert refused | {row.file for row in report.tensors} == {path.name for path in tmp_path.iterdir()}
