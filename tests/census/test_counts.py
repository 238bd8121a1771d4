"""Exact counts against NumPy and ml_dtypes: one suite, for every backend."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tensorsan as ts
from census.oracle import PARTS, assert_census, dtype_of, edge_patterns, from_patterns, pack, sample
from tensorsan._census import portable

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def test_every_bit_pattern(backend):
    for name in backend.names:
        format = ts.formats.get(name)
        if format.bits <= 16 and name != "bool":
            # Unequal repeats, so that two errors cannot cancel out.
            patterns = np.arange(1 << format.bits)
            array = from_patterns(name, np.repeat(patterns, 1 + patterns * patterns % 7 % 3))
            assert_census(backend.place(array), array)


def test_each_edge_pattern_by_itself(backend):
    for name in backend.names:
        edges = edge_patterns(name)
        for index, pattern in enumerate(edges):
            patterns = np.zeros(70, np.uint64)
            patterns[index * 11 % 70] = pattern
            array = from_patterns(name, patterns)
            assert_census(backend.place(array), array)


def test_every_pair_of_edges_in_a_complex_value(backend):
    for name in PARTS.keys() & set(backend.names):
        edges = np.array(edge_patterns(name), np.uint64)
        array = from_patterns(name, np.stack(np.meshgrid(edges, edges[:-3]), -1).reshape(-1))
        assert_census(backend.place(array), array)


@st.composite
def layouts(draw):
    """A shape, strides in elements, and an offset in bytes: sliced, permuted, reversed, broadcast or overlapping."""
    shape = draw(st.lists(st.integers(1, 3), max_size=4) | st.lists(st.integers(1, 2), min_size=10, max_size=11))
    if len(shape) < 10 and draw(st.integers(0, 9)):
        shape.insert(draw(st.integers(0, len(shape))), draw(st.sampled_from([0, 5, 16, 63, 130, 1029])))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis] = step * draw(st.sampled_from([1, 1, 1, 1, -1, 0]))
        step = max(step * shape[axis] + draw(st.sampled_from([0, 0, 0, 1, 8, -1])), 1)
    return shape, strides, draw(st.integers(0, 40)) * draw(st.sampled_from([1, 16, 16]))


def test_any_shape_strides_and_offset(backend, monkeypatch):
    monkeypatch.setattr(portable, "CHUNK_VALUES", 4096 if backend.name == "jax" else 512)

    @settings(seeded, max_examples={"jax": 4}.get(backend.name, 150))
    @given(st.sampled_from(backend.names), layouts(), st.sampled_from([0, 0.002, 0.05, 1]), st.integers(0, 99))
    def check(name, layout, edges, seed):
        shape, strides, offset = layout
        spans = [max(length - 1, 0) * stride for length, stride in zip(shape, strides, strict=True)]
        values = sample(name, sum(map(abs, spans)) + 1, seed, edges)
        memory = np.zeros(offset + values.nbytes + 256, np.uint8)
        start = offset + -memory.ctypes.data % 256
        memory[start : start + values.nbytes] = values.view(np.uint8)
        start -= values.itemsize * sum(span for span in spans if span < 0)
        array = np.ndarray(shape, values.dtype, memory, start, [stride * values.itemsize for stride in strides])
        assert_census(backend.place(array), array)

    check()


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fnuz", "complex128"])
def test_one_bad_value_is_found_wherever_it_is(kernel, name):
    values = sample(name, 50_003, edges=0)[3:]
    for place in (0, 1, 4095, 4096, 16_381, 33_333, 49_999):
        array = values.copy() if place % 2 else values
        kept, array[place] = array[place].copy(), np.nan
        for each in (array, array.reshape(250, 200).T, array.reshape(10, 5000)[:, :-1], array[::-1]):
            assert_census(kernel.place(each), each)
        array[place] = kept


@pytest.mark.parametrize("name", ["float32", "float8_e4m3fnuz"])
def test_every_value_is_bad(kernel, name):
    array = np.full((70, 1001), np.nan, dtype_of(name))
    for each in (array, array.T, array[::-1, 1:]):
        assert_census(kernel.place(each), each)


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e2m3fn", "int4"])
def test_packed_formats(kernel, name):
    for count, skipped in [(1, 0), (7, 1), (33, 0), (40_001, 0), (40_002, 3), (3000, 4)]:
        array = sample(name, count, count)
        raw = np.concatenate([np.full(skipped, 255, np.uint8), pack(array)])[skipped:]
        assert_census(kernel.packed(raw, name, count), array)
    rows = sample(name, 9 * 101).reshape(9, 101)
    assert_census(kernel.packed(pack(rows), name, rows.shape), rows)
    padded = np.full((9, 85), 255, np.uint8)
    for row, values in zip(padded, rows, strict=True):
        packed = pack(np.concatenate([values, values[:3]]))
        row[: len(packed)] = packed
    assert_census(kernel.packed(padded.reshape(-1), name, rows.shape, byte_strides=[85]), rows)


def test_big_endian(kernel):
    for name in ["float32"] if kernel.name == "emulated" else ["float16", "float32", "float64", "complex64", "int32"]:
        array = sample(name, 9000, edges=0.01).reshape(90, 100)
        swapped = array.byteswap().view(array.dtype.newbyteorder(">"))
        assert_census(kernel.place(swapped), array)
        assert_census(kernel.place(swapped.T[::2]), array.T[::2])
