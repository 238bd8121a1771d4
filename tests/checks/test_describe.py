"""One line about an array."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorsan as ts
from tensorsan._census import portable, values


def test_a_few_values(backend):
    array = np.float32([[1, np.nan], [3, -np.inf]]).astype("float32" if backend.name == "cupy" else ml_dtypes.bfloat16)
    outline, *facts = ts.describe(backend.place(array)).split("; ")
    assert outline.startswith(f"{array.dtype} [2, 2] on ")
    assert facts == ["1 to 3, mean 2, deviation 1", "1 NaN, 1 -Inf (first non-finite at [0, 1])", "[1, nan, 3, -inf]"]


@pytest.mark.parametrize("scale", [1, 1e37, 1e-30])
def test_statistics_span_chunks_and_never_overflow(backend, scale, monkeypatch):
    monkeypatch.setattr(values, "CHUNK_VALUES", 1024)
    monkeypatch.setattr(portable, "CHUNK_VALUES", 1024)
    array = (np.random.default_rng(0).normal(np.linspace(-1, 5, 64), 1, (64, 64)) * scale).astype(np.float32).T
    wide = array.astype(np.float64)
    found = re.fullmatch(r".*; (\S+) to (\S+), mean (\S+), deviation (\S+)", ts.describe(backend.place(array)))
    wanted = [wide.min(), wide.max(), wide.mean(), wide.std()]
    assert list(map(float, found.groups())) == pytest.approx(wanted, rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("x", "line"),
    [
        (2.5, "float64 [] on cpu; 2.5"),
        (np.zeros((0, 3), "f2"), "float16 [0, 3] on cpu"),
        (np.zeros(9, "i1"), "int8 [9] on cpu; 0 to 0, mean 0, deviation 0; all zero"),
        (np.array([True, False]), "bool [2] on cpu; 0 to 1, mean 0.5, deviation 0.5; [True, False]"),
        (np.array([-1.7e308, 1.7e308] * 5), "float64 [10] on cpu; -1.7e+308 to 1.7e+308, mean 0, deviation 1.7e+308"),
        (np.complex64([3 + 4j, 1]), "complex64 [2] on cpu; modulus 1 to 5, mean 3, deviation 2; [3+4j, 1+0j]"),
        (
            np.array([1.5e308 + 1.5e308j, 1] * 5),
            "complex128 [10] on cpu; modulus 1 to over 1.7977e+308, mean 1.0607e+308, deviation 1.0607e+308",
        ),
        (
            np.array([3 + 4j] * 8 + [complex(np.inf, 1)]),
            "complex128 [9] on cpu; modulus 5 to 5, mean 5, deviation 0; 1 +Inf (first non-finite at [8])",
        ),
        (
            np.array([3 + 4j, 1] * 4 + [complex(np.nan, 1e308)]),
            "complex128 [9] on cpu; modulus 1 to 5, mean 3, deviation 2; 1 NaN (first non-finite at [8])",
        ),
        pytest.param(
            np.uint32([0x7FA00000, 0]).view("c8"),
            "complex64 [1] on cpu; 1 NaN (first non-finite at [0]); [nan+0j]",
            marks=pytest.mark.filterwarnings("error"),
        ),
        (np.ma.masked_invalid([1, np.nan]), "float64 [2] on cpu; [1, --]"),
        (np.full(9, np.nan), "float64 [9] on cpu; 9 NaN (first non-finite at [0])"),
        (
            torch.tensor([448, 0.0]).to(torch.float8_e4m3fn),
            "float8_e4m3fn [2] on cpu; 0 to 448, mean 224, deviation 224; 1 at the maximum; [448, 0]",
        ),
    ],
)
def test_lines(x, line):
    assert ts.describe(x) == line


def test_containers_get_a_line_for_each_array():
    lines = ts.describe({"a": [torch.ones(1), None], "b": np.int32(7)}, values=0).splitlines()
    assert lines == ["['a'][0]: float32 [1] on cpu", "['b']: int32 [] on cpu"]
