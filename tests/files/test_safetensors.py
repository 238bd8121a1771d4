"""safetensors: every type, shards and their index, and quantized checkpoints."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.numpy import save_file

import tensorsan as ts
from files.stored import assert_holds, cut, faulty, healthy, raw_safetensors, refusal, rows

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]


def test_every_type(tmp_path):
    tensors = {name: torch.from_numpy(faulty()).to(getattr(torch, name)) for name in FLOATS}
    tensors |= {"ints": torch.arange(-5, 4), "flags": torch.tensor([True, False]), "empty": torch.ones(0, 3)}
    tensors["scalar"] = torch.tensor(2.5)
    safetensors.torch.save_file(tensors, tmp_path / "model.bin", metadata={"format": "pt"})
    assert_holds(tmp_path / "model.bin", {name: tensor.double().numpy() for name, tensor in tensors.items()})


@pytest.mark.parametrize("padding", [0, 3, 5])
def test_a_large_misaligned_tensor_is_put_together_from_its_pieces(tmp_path, padding):
    values = faulty((3, 700, 1001))
    entry = {"dtype": "F32", "shape": values.shape, "data_offsets": [0, values.nbytes]}
    path = raw_safetensors(tmp_path / "m", json.dumps({"w": entry}).encode() + b" " * padding, values.tobytes())
    assert_holds(path, {"w": values})


def test_packed_values_are_split_between_bytes(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, 3 * 400_001, np.uint8)
    entry = {"dtype": "F4", "shape": [800_002, 3], "data_offsets": [0, data.size]}
    values = np.stack([data & 15, data >> 4], 1).view(ml_dtypes.float4_e2m1fn).reshape(-1, 3)
    assert_holds(raw_safetensors(tmp_path / "m", {"w": entry}, data.tobytes()), {"w": values})


@pytest.mark.parametrize("length", [0x280, 0x4B50, 0x7B, 0x120808])
def test_a_header_length_that_looks_like_another_signature(tmp_path, length):
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    assert_holds(raw_safetensors(tmp_path / "m", header.ljust(length), b"\7"), {"w": np.array([7])})


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def index(request, tmp_path):
    tensors = {f"w{number}": torch.from_numpy(healthy()) for number in range(3)}
    save_torch_state_dict(tensors, tmp_path, max_shard_size=200, safe_serialization="safe" in request.param)
    return tmp_path / f"{request.param}.index.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(index, encoding):
    index.write_text(index.read_text(), encoding, newline="\r\n")
    for path in (index, index.parent):
        assert [row.name for row in ts.scan(path).tensors] == ["w0", "w1", "w2"]
        assert ts.scan(path).verdict == "clean"


def test_a_missing_shard_with_and_without_the_index(index):
    (shard,) = index.parent.glob("*00002-of*")
    shard.unlink()
    assert refusal(index) == f"{shard}: a missing shard of {index.name}"
    assert len(ts.scan(index.parent).tensors) == 2
    index.unlink()
    assert refusal(index.parent).startswith(f"{shard}: a missing shard")


def test_a_shard_that_lacks_what_the_index_promises(index):
    first, second, _ = sorted(index.parent.glob("*-of-*"))
    second.write_bytes(first.read_bytes())
    assert refusal(index) == f"{second}: it lacks w1, which {index.name} places in it"


@pytest.mark.parametrize("name", ["../outside", "..\\outside", "{tmp}/outside", "link/outside", "C:\\outside"])
def test_an_index_cannot_point_outside_its_folder(tmp_path, name):
    save_file({"w": healthy()}, tmp_path / "outside")
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path)
    (index := folder / "model.index.json").write_text(json.dumps({"weight_map": {"w": name.format(tmp=tmp_path)}}))
    assert "outside its folder" in refusal(index)
    assert ts.scan(index).tensors == ()


def test_what_is_left_of_a_truncated_file_is_still_scanned(tmp_path):
    save_file({"a": faulty(), "b": healthy()}, path := tmp_path / "m.safetensors")
    assert refusal(cut(path, 100)) == f"{path}: cut short: 100 bytes are missing"
    assert [finding.origin.tensor for finding in ts.scan(path).findings] == ["a"]


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        ({"shape": [3]}, "needs 12 bytes, but has 8"),
        ({"shape": [1]}, "has 8 bytes, but its shape and type take 4"),
        ({"shape": [-2, -1]}, "no length"),
        ({"shape": [1] * 65}, "limit of 64 axes"),
        ({"data_offsets": [-8, 0]}, "lies at bytes -8 to 0"),
        ({"data_offsets": [0, 2**70]}, "cut short"),
        ({"data_offsets": [0.0, 8]}, "not two integers"),
        ({"dtype": "Q9"}, "w: its type Q9 is unknown"),
    ],
)
def test_a_wrong_header(tmp_path, entry, why):
    header = {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **entry}}
    assert why in refusal(raw_safetensors(tmp_path / "m", header, bytes(8)))


@pytest.mark.parametrize(
    ("values", "scales", "bytes_per_scale", "nan", "format"),
    [
        ("experts.down_proj_blocks", "experts.down_proj_scales", 16, 0xFF, "float8_e8m0fnu"),
        ("mlp1_weight.blocks", "mlp1_weight.scales", 16, 0xFF, "float8_e8m0fnu"),
        ("up.weight_packed", "up.weight_scale", 16, 0xFF, "float8_e8m0fnu"),
        ("up.weight", "up.scales", 8, 0x7F, "float8_e4m3fn"),
    ],
)
def test_scales_stored_as_bytes_are_checked(tmp_path, values, scales, bytes_per_scale, nan, format):
    codes = np.full((4, 3), 0x7E, np.uint8)
    codes[2, 1] = nan
    save_file({values: np.full((4, 3, bytes_per_scale), 0xFF, np.uint8)}, tmp_path / "a.safetensors")
    save_file({scales: codes, "image.scales": codes}, tmp_path / "b.safetensors")
    (finding,) = ts.scan(tmp_path).findings
    assert (finding.origin.tensor, finding.values.dtype, finding.values.first_bad) == (scales, format, (2, 1))


def test_packed_integers_typed_as_floats_are_not(tmp_path):
    tensors = {
        "up.weight": np.full((8, 2), 0xFF, np.uint8).view(np.float16),
        "up.weight.absmax": faulty((4,)),
        "up.weight.quant_state.bitsandbytes__nf4": np.frombuffer(b'{"quant_type": "nf4"}', np.uint8),
    }
    save_file(tensors, tmp_path / "m.safetensors")
    assert [finding.origin.tensor for finding in ts.scan(tmp_path).findings] == ["up.weight.absmax"]
    assert rows(tmp_path)["up.weight"].dtype == "uint8"
