"""GGUF, checked against what the gguf package dequantizes."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import tensorsan as ts
from files.stored import assert_holds, cut, faulty, healthy, refusal, rows, write_gguf
from tensorsan._files.readers.ggml import TYPES

DEQUANTIZED = sorted(set(gguf.quants._type_traits) - {Kind.BF16})


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_plain_types_in_either_byte_order(tmp_path, order):
    tensors = {"a": faulty(), "b": faulty((2, 3, 4), "float16"), "c": np.arange(7, dtype=np.int32)}
    vocabulary = [f"token {number}" * (number % 5) + "!" for number in range(5000)]
    assert_holds(write_gguf(tmp_path / "m", tensors, endianess=order, vocabulary=vocabulary), tensors)


def test_the_table_of_types_is_that_of_the_gguf_package():
    # Q8_1 has 36 bytes in GGML itself.
    for kind in set(Kind) - {Kind.Q8_1}:
        assert TYPES[kind][1:3] == gguf.GGML_QUANT_SIZES[kind]


@pytest.mark.parametrize("kind", DEQUANTIZED, ids=lambda kind: kind.name)
def test_a_block_is_bad_just_when_it_dequantizes_to_something_non_finite(tmp_path, kind):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (300, 2, size), np.uint8)
    if kind is Kind.MXFP4:  # the largest finite scales overflow float32 too
        blocks[..., 0] = np.where(blocks[..., 0] > 240, 255, blocks[..., 0])
    tensors = {f"row{number}": (row.reshape(1, -1), kind) for number, row in enumerate(blocks)}
    found = rows(write_gguf(tmp_path / "m", tensors))
    with np.errstate(all="ignore"):
        bad = ~np.isfinite(gguf.dequantize(blocks, kind)).all(axis=2)
    assert bad.any() or kind is Kind.NVFP4
    firsts = [(0, int(row.argmax()) * values) if row.any() else None for row in bad]
    assert [found[name].first_bad for name in tensors] == firsts
    assert (found["row0"].dtype, found["row0"].shape) == (kind.name, (1, 2 * values))


def test_big_endian_scales_across_many_pieces(tmp_path):
    blocks = gguf.quantize(healthy((2000, 1024)), Kind.Q8_0).reshape(2000, 32, 34)
    blocks[1900, 3, :2] = np.array([np.nan], "<f2").view(np.uint8)
    blocks[..., :2] = blocks[..., 1::-1].copy()
    path = write_gguf(tmp_path / "m", {"w": (blocks.reshape(2000, -1), Kind.Q8_0)}, endianess=gguf.GGUFEndian.BIG)
    row = rows(path)["w"]
    assert (row.size, row.nan, row.first_bad) == (64_000, 1, (1900, 96))


def test_one_split_leads_to_the_others(tmp_path):
    tensors = {"a": healthy(), "b": healthy(), "c": faulty()}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    first, second, _ = sorted(tmp_path.iterdir())
    assert_holds(first, tensors)
    second.unlink()
    for path in (first, tmp_path):
        assert refusal(path).startswith(f"{second}: a missing shard")


def test_an_unknown_type_leaves_the_other_tensors_scanned(tmp_path):
    path = write_gguf(tmp_path / "m", {"odd": healthy(), "plain": faulty()})
    data = bytearray(path.read_bytes())
    data[data.index(b"odd") + 3 + 4 + 16] = 99
    path.write_bytes(data)
    assert refusal(path) == f"{path}, odd: its quantized type, 99, is unknown to tensorsan"
    assert [row.name for row in ts.scan(path).tensors] == ["plain"]


def test_truncated(tmp_path):
    assert refusal(cut(write_gguf(tmp_path / "m", {"w": healthy()}), 50)).endswith("cut short: 50 bytes are missing")
