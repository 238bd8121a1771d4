"""BLAS layouts against the index formulas, written out plainly."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tensorsan as ts
from census.oracle import assert_census, pack, sample

BUFFER = sample("float32", 30_000, edges=0.02)


def seeded(backend):
    examples = 2 if backend.name == "jax" else 60
    return settings(
        derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=examples
    )


def test_vectors(backend):
    buffer = backend.place(BUFFER)

    @seeded(backend)
    @given(st.integers(1, 900), st.integers(-3, 3), st.integers(0, 9), st.integers(-500, 500), st.integers(1, 3))
    def check(n, inc, offset, stride, batch):
        offset += 1000
        read = BUFFER[offset + np.arange(batch)[:, None] * stride + np.arange(n if inc else 1) * abs(inc)]
        operand = ts.blas.vector(buffer, n, inc, offset=offset, stride=stride, batch=batch)
        assert_census(operand, read if batch > 1 else read[0])

    check()


SIZES = st.integers(1, 5) | st.integers(30, 70)
TRIANGLES = st.sampled_from([(None, False), ("U", False), ("upper", True), ("L", False), ("lower", True)])


def matrix_indices(m, n, ld, order, uplo, unit):
    row, column = np.indices((m, n))
    keep = {"U": column - row >= unit, "L": row - column >= unit}[uplo[0].upper()] if uplo else None
    return (row + column * ld if order == "F" else row * ld + column), keep


def test_matrices(backend):
    buffer = backend.place(BUFFER)

    @seeded(backend)
    @given(SIZES, SIZES, st.integers(0, 5), st.sampled_from("FC"), TRIANGLES, st.integers(0, 9), st.integers(1, 3))
    def check(m, n, padding, order, triangle, offset, batch):
        ld = (m if order == "F" else n) + padding
        indices, keep = matrix_indices(m, n, ld, order, *triangle)
        read = BUFFER[offset + np.arange(batch)[:, None, None] * 6001 + indices]
        options = {"order": order, "uplo": triangle[0], "unit_diagonal": triangle[1]}
        operand = ts.blas.matrix(buffer, m, n, ld, offset=offset, stride=6001, batch=batch, **options)
        assert_census(operand, read if batch > 1 else read[0], keep)

    check()


@pytest.mark.parametrize(("uplo", "order"), [(None, "F"), ("U", "F"), ("U", "C")])
def test_batches_of_pointers(kernel, uplo, order):
    hosts = [BUFFER[start : start + 4000] for start in (9001, 2, 20_000)]
    buffers = [kernel.place(host) for host in hosts]
    indices, keep = matrix_indices(50, 60, 61, order, uplo, False)
    read = np.stack([host[3 + indices] for host in hosts])
    addresses = np.uint64([buffer._array.address if kernel.gpu else buffer.ctypes.data for buffer in buffers])
    options = {"offset": 3, "stride": 999, "order": order, "uplo": uplo}
    for x, extra in [(buffers, {}), (kernel.place(addresses), {"points_to": "float32"})]:
        assert_census(ts.blas.matrix(x, 50, 60, 61, **options, **extra), read, keep)
        assert_census(ts.blas.matrix(x, 50, 60, 61, batch=1, **options, **extra), read[:1], keep)
        with pytest.raises(ValueError, match="only 3 pointers"):
            ts.blas.matrix(x, 50, 60, 61, batch=4, **extra)


def test_a_failure_names_the_batch(kernel):
    hosts = np.ones((3, 12), np.float32)
    hosts[2, 1::4] = np.nan
    whole = kernel.place(hosts)
    addresses = (whole._array.address if kernel.gpu else hosts.ctypes.data) + np.uint64([0, 48, 96])
    for x, options in [
        (whole, {"stride": 12, "batch": 3}),
        ([kernel.place(host) for host in hosts], {}),
        (kernel.place(addresses), {"points_to": "float32"}),
    ]:
        operand = ts.blas.matrix(x, 3, 3, 4, uplo="U", **options)
        with pytest.raises(ts.NumericsError) as caught:
            ts.check(operand)
        assert str(caught.value).splitlines()[2:] == [
            "  first   [2, 1, 1], in batch 2",
            "  around  [2, 1, 0:3] = [--, nan, nan]",
            "  damage  all of [2, 1, :], one row",
        ]
        assert "1 to 1, mean 1, deviation 0; 2 NaN" in ts.describe(operand)


def test_a_null_among_the_pointers_is_refused(kernel):
    good = kernel.place(BUFFER[:8])
    table = kernel.place(np.uint64([good._array.address if kernel.gpu else good.ctypes.data, 0]))
    operand = ts.blas.vector(table, 8, points_to="float32")
    with pytest.raises(ValueError, match="null"):
        ts.check(operand)
    ts.check(operand, defer=True)
    with pytest.raises(ValueError, match="null"):
        ts.flush()


def test_packed_values_may_start_inside_a_byte(kernel):
    for name in ("float4_e2m1fn", "float6_e2m3fn"):
        values = sample(name, 4000)
        operand = ts.blas.matrix(kernel.packed(pack(values), name, 4000), 99, 30, 101, offset=3)
        assert_census(operand, values[3 + matrix_indices(99, 30, 101, "F", None, False)[0]])


def test_padding_is_never_touched():
    page = mmap.PAGESIZE
    buffer = np.frombuffer(mmap.mmap(-1, 8 * page), np.float32)
    for gap in range(0, 8, 2):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(buffer.ctypes.data + gap * page), page, 0) == 0
    for m in (page // 4, 7):
        assert ts.census(ts.blas.matrix(buffer, m, 4, page // 2, offset=page // 2 - m)).zero == 4 * m


def test_quick_returns():
    bad = np.float32([np.nan])
    for operand in (ts.blas.vector(bad, 0), ts.blas.vector(bad, 1, batch=-1), ts.blas.matrix(None, 2, 2, 2)):
        assert ts.census(ts.check(operand)).size == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ts.blas.vector(x, 7, 2), ValueError, "elements 0 to 12 of a buffer that holds 12"),
        (lambda x: ts.blas.vector(x, 2, offset=-1), ValueError, "elements -1 to 0"),
        (lambda x: ts.blas.vector(x, 2, stride=6, batch=3), ValueError, "0 to 13"),
        (lambda x: ts.blas.vector([x, x[:3]], 4), ValueError, "holds 3"),
        (lambda x: ts.blas.vector(x, 2, 1 << 63), ValueError, "overflows"),
        (lambda x: ts.blas.vector(x[::2], 2), ValueError, "dense"),
        (lambda x: ts.blas.vector(x, 2.0), TypeError, "n must be an integer"),
        (lambda x: ts.blas.vector([1.0, 2.0], 2), TypeError, "not the number"),
        (lambda x: ts.blas.vector(x, 2, points_to="float32"), TypeError, "64-bit integers"),
        (lambda x: ts.blas.matrix(x, 3, 4, 4), ValueError, "0 to 14"),
        (lambda x: ts.blas.matrix(x, 3, 2, 2), ValueError, "ld is 2"),
        (lambda x: ts.blas.matrix(x, 2, 2, 2, order="T"), ValueError, "order"),
        (lambda x: ts.blas.matrix(x, 2, 2, 2, uplo="both"), ValueError, "uplo"),
        (lambda x: ts.blas.matrix(x, 2, 2, 2, unit_diagonal=True), ValueError, "triangular"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(np.ones(12))
