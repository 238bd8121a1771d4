"""Each sketch kernel against NumPy, and what the sketch promises as an estimate and as a fingerprint."""

import ml_dtypes
import numpy as np
import pytest

import tensorsan as ts
from census.fixtures import use_portable_backend
from census.oracle import PARTS, dtype_of
from census.sketch_oracle import assert_close, reference
from tensorsan._census import cpu
from tensorsan._census.sketch import SKETCH, Sketcher, sketch

# Each costs a GPU, real or emulated, a compilation for each kind of layout.
FEW = ["float32", "bfloat16"]
MORE = ["float64", "float16", "float8_e4m3fnuz", "float8_e8m0fnu", "complex64", "int64", "int8", "int4", "bool"]

LAYOUTS = {
    "dense": lambda x: x,
    "scalar": lambda x: x[0, 0, 0, 0, ...],
    "empty": lambda x: x[:, :0],
    "misaligned": lambda x: x.reshape(-1)[3:-2],
    "heads": lambda x: x.transpose(0, 2, 1, 3),
    "padded rows": lambda x: x.reshape(-1, 1280)[:, :1048],
    "rows of eight": lambda x: x[:, ::-1, :37, 8:16],
    "ragged rows": lambda x: x[..., 1:38],
    "transposed": lambda x: x.reshape(-1, 40).T,
    "transposed, ragged": lambda x: x.reshape(-1, 40)[:333, :37].T,
    "channels last": lambda x: x.reshape(2, 40, 64, 5).transpose(0, 3, 1, 2),
    "short rows": lambda x: x[..., :3],
    "reversed": lambda x: x[::-1, :, ::-2, ::-1],
    "rows reversed": lambda x: x[:, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:, :1, :, :1], (3, 2, 4, 40, 9)),
    "broadcast rows": lambda x: np.broadcast_to(x[0, 0, 0], (150, 64)),
    "many axes": lambda x: x.reshape(-1)[: 1 << 12].reshape((2,) * 12 + (1,) * 40).T,
}


def normals(name, *shape):
    return (np.random.default_rng(0).standard_normal(shape) * 3).astype(dtype_of(name))


def any_bits(name, size):
    dtype = dtype_of(name)
    limit = 2 if name == "bool" else 1 << min(ts.formats.get(name).bits, 8)
    return np.random.default_rng(0).integers(limit, size=size * dtype.itemsize, dtype=np.uint8).view(dtype)


def check(kernel, array, floor=-np.inf):
    wide = array.dtype.name in ("float64", "complex128", "int64", "uint64", "int32", "uint32")
    accuracy = 2e-7 if kernel.gpu and not wide else 1e-13
    assert_close(sketch(kernel.place(array), floor), reference(array, floor), accuracy)


@pytest.mark.parametrize("share", range(6))
def test_every_format(kernel, share):
    for name in {"emulated": FEW + MORE}.get(kernel.name, kernel.names)[share::6]:
        check(kernel, any_bits(name, 9001))
        if name in ("int8", "float64") or not kernel.gpu:
            check(kernel, any_bits(name, 70 * 48).reshape(7, 10, 48).transpose(1, 0, 2))
        if name in PARTS or not kernel.gpu:
            check(kernel, any_bits(name, 70 * 9).reshape(70, 9).T)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_pattern_of_16_bits(kernel, name):
    # A few exponents at a time, or the large values would hide the small.
    for part in np.arange(1 << 16, dtype=np.uint16).view(dtype_of(name)).reshape(64, -1):
        check(kernel, part)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FEW)
def test_any_strides(kernel, name, layout):
    array = normals(name, 2, 5, 40, 64)
    array.reshape(-1)[[5, 777, 20001]] = np.nan, np.inf, -1e30
    check(kernel, LAYOUTS[layout](array))


@pytest.mark.parametrize("size", [1, 7, 8, 63, 64, 65, 8191, 8192, 8193, 3 * 8192, 7 * 8192 + 9])
def test_any_size(kernel, size):
    check(kernel, normals("bfloat16", size))


def test_odd_storage(kernel):
    array = normals("float32", 90, 11)
    check(kernel, array.astype(">f4").T)
    room = np.zeros(array.nbytes + 1, np.uint8)[1:].view(np.float32)
    room[:] = array.reshape(-1)
    check(kernel, room)
    nibbles = any_bits("float4_e2m1fn", 300)
    packed = nibbles.view(np.uint8)[::2] | nibbles.view(np.uint8)[1::2] << 4
    assert_close(sketch(kernel.packed(packed, "float4_e2m1fn", 300)), reference(nibbles), 2e-7)


@pytest.mark.parametrize("floor", [-np.inf, -1e300, -1e4, -1.1, 0.0, 0.1, 1e300, np.inf])
def test_what_is_skipped(kernel, floor):
    array = normals("float32", 301)
    edges = np.float32([2.0**60, -(2.0**60), -1e4, -1.1, 0, 0.1])
    array[:18] = [*edges, *np.nextafter(edges, np.float32(np.inf)), *np.nextafter(edges, np.float32(-np.inf))]
    array[100:104] = np.nan, np.inf, -np.inf, np.finfo(np.float32).min
    check(kernel, array, floor)
    check(kernel, array[20:].copy(), floor)


@pytest.mark.parametrize("scale", [1e-15, 1e-25, 1e-40, 1e16])
def test_squares_neither_vanish_nor_overflow(kernel, scale):
    check(kernel, normals("float32", 5000) * np.float32(scale))


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.T, lambda x: x[:, 1:], lambda x: x[::-1, ::2]])
def test_threads_change_no_bit(layout):
    array, limit = layout(normals("float32", 1203, 1100)), cpu.thread_limit()
    try:
        found = [(cpu.limit_threads(threads), sketch(array))[1] for threads in (1, 3)]
    finally:
        cpu.limit_threads(limit)
    assert found[0] == found[1]
    assert_close(found[0], reference(array), 1e-12)


def test_the_distance_is_exact_for_up_to_64_values():
    a, b = normals("float64", 2, 64)
    assert np.linalg.norm(sketch(a)["sums"] - sketch(b)["sums"]) == pytest.approx(np.linalg.norm(a - b), rel=1e-14)


def test_the_distance_between_formats_is_estimated():
    wide = normals("float32", 300, 200)
    narrow = np.asfortranarray(wide.astype(ml_dtypes.bfloat16))
    estimate = np.linalg.norm(sketch(wide.reshape(-1))["sums"] - sketch(narrow)["sums"])
    assert estimate == pytest.approx(np.linalg.norm(wide - narrow.astype("f4")), rel=0.25)


@pytest.mark.parametrize("width", [64, 128, 1024, 4096])
def test_the_estimate_is_fair_wherever_the_energy_is(width):
    def ratio(place):
        array = np.zeros((128, width), np.int8)
        array[place] = 1
        found = sketch(array)
        return found["sums"] @ found["sums"] / found["squares"]

    assert np.mean([ratio(np.s_[:, column]) for column in range(0, width, width // 64)]) == pytest.approx(1, abs=0.2)
    assert np.mean([ratio(row) for row in range(32)]) == pytest.approx(1, abs=0.1)
    assert ratio(...) == pytest.approx(1, abs=0.5)
    one_column = np.zeros((128, width))
    one_column[:, 5] = normals("float64", 128)
    assert np.count_nonzero(sketch(one_column)["sums"]) >= 8


@pytest.mark.parametrize("name", ["float64", "float32", "bfloat16", "uint8"])
def test_every_flip_and_swap_changes_the_fingerprint(name):
    array, sketcher = np.arange(75).astype(dtype_of(name)), Sketcher()
    sketcher.add(array)
    for bit in range(8 * array.nbytes):
        flipped = array.copy()
        flipped.view(np.uint8)[bit // 8] ^= 1 << bit % 8
        sketcher.add(flipped)
    for pair in zip(*np.triu_indices(array.size, 1), strict=True):
        swapped = array.copy()
        swapped[list(pair)] = array[list(pair[::-1])]
        sketcher.add(swapped)
    first, *others = sketcher.collect()["fingerprint"]
    assert first not in others
    assert sketch(np.zeros(5))["fingerprint"] != sketch(np.zeros(6))["fingerprint"]


def test_slots():
    array, sketcher = normals("float32", 4, 6), Sketcher()
    assert (sketcher.collect().dtype, len(sketcher.collect())) == (SKETCH, 0)
    assert sketcher.add(array.T) == 0
    assert sketcher.add_strided(array.ctypes.data, "float32", [6, np.int64(4)], (1, 6), -1, 0) == 1
    early = sketcher.collect()
    assert sketcher.add_strided(array.ctypes.data, "float32", (), (), device=-1, stream=0, floor=100) == 2
    assert sketcher.add_strided(0, "int64", (0, 3), (3, 1), -1, 0) == 3
    assert early[0] == early[1] == sketcher.get(1)
    assert sketcher.collect()["skipped"].tolist() == [0, 0, 1, 0]
    for slot in (-1, 4):
        with pytest.raises(IndexError, match=f"no slot {slot}"):
            sketcher.get(slot)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((64, "qint8", (1,), (1,), -1, 0), ts.TensorsanError, "'qint8' cannot be sketched"),
        ((64, "float4_e2m1fn_x2", (1,), (1,), -1, 0), ts.TensorsanError, "may be packed"),
        ((0, "float32", (1,), (1,), -1, 0), ValueError, "null"),
        ((64, "float32", (1, 2), (1,), -1, 0), ValueError, "differ in length"),
        ((64, "float32", (-1,), (1,), -1, 0), ValueError, "negative"),
        ((64, "complex64", (2,) * 64, (0,) * 64, -1, 0), ValueError, "overflow"),
        ((64, "float32", (1,), (1,), -2, 0), ValueError, "-1 for the CPU"),
        ((64, "float32", (1,), (1,), -1, 0, np.nan), ValueError, "floor is NaN"),
    ],
)
def test_bad_arguments_take_no_slot(arguments, error, words):
    sketcher = Sketcher()
    with pytest.raises(error, match=words):
        sketcher.add_strided(*arguments)
    assert sketcher.add(1.0) == 0


@pytest.mark.parametrize("portable", [False, True])
def test_arrays_of_other_libraries(portable, monkeypatch):
    import jax
    import torch

    if portable:
        use_portable_backend(monkeypatch)
    real = normals("float32", 70, 6)
    pairs = real.view(np.complex64)
    cases = [
        (real.T, real.T),
        (torch.tensor(real).bfloat16().T, real.astype(ml_dtypes.bfloat16).T),
        (torch.tensor(pairs).conj().T, pairs.conj().T),
        (torch.tensor(pairs).conj().imag, -pairs.imag),
        (torch.tensor(real) > 0, real > 0),
        (torch.tensor(2.5), np.float32(2.5)),
    ]
    cases += [(jax.device_put(same, jax.devices("cpu")[0]), same) for same in (real, any_bits("int4", 99))]
    for array, same in cases:
        assert_close(sketch(array), reference(same), 1e-13)
    for array in (torch.eye(3).to_sparse(), np.ma.masked_less(real, 0), np.zeros(3, "f4,f4")):
        with pytest.raises(ts.TensorsanError, match="not one dense array"):
            sketch(array)
