"""The table of formats against the libraries themselves, and size arithmetic."""

import pickle

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from census.oracle import NAMES, PARTS, dtype_of, from_patterns
from tensorsan import formats, layout
from tensorsan._views import decode


@pytest.mark.parametrize("name", NAMES)
def test_limits_and_values_are_those_of_ml_dtypes(name):
    format, part = formats.get(dtype_of(name)), dtype_of(PARTS.get(name, name))
    assert format.name == name
    if format.is_float:
        limits = ml_dtypes.finfo(part)
        assert (format._part_bits, format.max, format.eps) == (limits.bits, float(limits.max), float(limits.eps))
        assert format.smallest_normal == float(limits.smallest_normal)
        assert format.smallest_subnormal == float(limits.smallest_subnormal)
    elif name != "bool":
        assert format.max == float(ml_dtypes.iinfo(part).max)
    if format.bits <= 16 and name != "bool":
        patterns = np.arange(1 << format.bits)
        with np.errstate(invalid="ignore"):
            numbers = from_patterns(name, patterns).astype(np.float64)
        np.testing.assert_array_equal(decode(format, [patterns]), numbers)
        assert (format.has_nan, format.has_inf) == (np.isnan(numbers).any(), np.isinf(numbers).any())


def counterparts(library):
    for format in formats.FORMATS:
        try:
            yield format, format.name_in(library)
        except ValueError:
            continue


@pytest.mark.parametrize("library", formats.LIBRARIES)
def test_names_and_codes_lead_back(library):
    for format, name in counterparts(library):
        if library != "dlpack":
            assert formats.get(name, library) is formats.get(name.lower(), library.upper()) is format
        if library not in ("numpy", "torch", "safetensors"):
            assert formats.get(format.code_in(library), library) is format


def test_torch_and_safetensors_agree():
    stored = dict(counterparts("safetensors"))
    for format, name in counterparts("torch"):
        if name == "bcomplex32" and torch.__version__ < "2.14":
            continue
        assert formats.get(getattr(torch, name)) is format
        if format in stored and format.bits >= 8:
            file = safetensors.torch.save({"x": torch.empty(2, dtype=getattr(torch, name))})
            assert f'"dtype":"{stored[format]}"'.encode() in file


def test_every_float_dtype_of_torch_is_a_format():
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    floats = {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
    assert floats == {getattr(torch, formats.get(dtype).name_in("torch")) for dtype in floats} != set()


def test_cuda_agrees():
    from cuda.bindings.runtime import cudaDataType

    for format, name in counterparts("cuda"):
        assert getattr(cudaDataType, name) == format.code_in("cuda")


def test_conversions():
    assert formats.get(6, "tensorrt").name_in("safetensors") == "F8_E4M3"
    assert formats.get("F8_E4M3").name == "float8_e4m3fn"
    assert formats.get("kHALF").code_in("rocblas") == 150
    assert formats.get("torch.bfloat16").code_in("dlpack") == (4, 16)
    assert formats.get(jnp.bfloat16) is formats.get("CUDA_R_16BF") is pickle.loads(pickle.dumps(formats.get("bf16")))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: formats.get("float64").code_in("tensorrt"), ValueError, "no counterpart in tensorrt"),
        (lambda: formats.get("float32").code_in("safetensors"), ValueError, "no numbers.*'F32'"),
        (lambda: formats.get(1), ValueError, "pass library="),
        (lambda: formats.get(99, "onnx"), ValueError, "99 is not a format of onnx.*FLOAT16 10"),
        (lambda: formats.get("float7"), ValueError, "'float7' is not a format"),
        (lambda: formats.get("float32", "caffe"), ValueError, "unknown library 'caffe'"),
        (lambda: formats.get(np.dtype("U3")), ValueError, "not a format"),
        (lambda: formats.get(None), TypeError, "not by None"),
        (lambda: layout.align_up(5, 0), ValueError, "positive"),
        (lambda: layout.div_up(5.5, 2), TypeError, "float"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_size_arithmetic():
    assert [layout.element_size(name) for name in ("complex64", "bool", "float4_e2m1fn")] == [8, 1, 0.5]
    assert layout.element_size(7, "tensorrt") == 2
    assert [layout.align_up(size) for size in (0, 1, 16, 17)] == [0, 16, 16, 32]
    assert (layout.align_up(7, 3), layout.div_up(7, 2), layout.div_up(2**70 + 1, 2)) == (9, 4, 2**69 + 1)


def test_short_names_mean_what_their_library_says():
    for name in formats._SHORT_NAMES["numpy"]:
        assert formats.get(name, "numpy").name == np.dtype(name).name
    for name in formats._SHORT_NAMES["torch"]:
        assert formats.get(name, "torch") is formats.get(f"torch.{name}") is formats.get(getattr(torch, name))
    assert [formats.get(name).bits for name in ("F4", "<f4", "I8", "<i8", "FLOAT")] == [4, 32, 8, 64, 32]


@pytest.mark.parametrize("name", ["f4", "i8", "u8", "float", "int"])
def test_a_name_that_libraries_disagree_on_is_not_guessed(name):
    with pytest.raises(ValueError, match=r"in numpy.*pass library="):
        formats.get(name)
