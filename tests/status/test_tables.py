"""The tables, against the vendors' own bindings."""

import importlib
import runpy
from pathlib import Path

import pytest

from tensorsan import status
from tensorsan.status._libraries import LIBRARIES
from tensorsan.status._table import advice, tables

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "status_tables.py"))
ENUMS = {
    "cuda": "cuda.bindings.runtime:cudaError_t",
    "cuda_driver": "cuda.bindings.driver:CUresult",
    "nvrtc": "cuda.bindings.nvrtc:nvrtcResult",
    "cublas": "nvmath.bindings.cublas:Status",
    "cufft": "nvmath.bindings.cufft:Result",
    "curand": "nvmath.bindings.curand:Status",
    "cusolver": "nvmath.bindings.cusolver:Status",
    "cusparse": "nvmath.bindings.cusparse:Status",
    "tensorrt": "tensorrt_dispatch_bindings:ErrorCodeTRT",
}


def every_status():
    return [each for table in tables().values() for each in table.by_code.values()]


@pytest.mark.parametrize("library", ENUMS)
def test_every_code_of_the_bindings(library):
    module, _, enum = ENUMS[library].partition(":")
    members = getattr(importlib.import_module(module), enum).__members__
    assert len(members) >= 10
    for name, member in members.items():
        found = status.lookup(library, int(member))
        assert found.name.endswith(name) and (found.library, found.code) == (library, int(member))
        assert found is status.lookup(library, name) is status.lookup(library, member)
        if not found.failure:
            assert status.check((member, "value")) == "value"
            continue
        with pytest.raises(LIBRARIES[library].error) as caught:
            status.check(member)
        assert caught.value.status is found


def test_the_script_finds_nothing_new():
    text = SCRIPT["TABLE"].read_text()
    table = SCRIPT["read"](text)
    SCRIPT["update"](table, [])
    assert SCRIPT["write"](table) == text


def test_the_script_reads_a_header():
    header = """typedef enum { OTHER = 7 } other_t;
        typedef enum result_ { /* X_NO = 9, */ X_OK = 0, X_BAD // = 5
            = 0x1B, X_OLD DEPRECATED = X_BAD } result_t;"""
    assert list(SCRIPT["from_header"](header, "X_OK")) == [("X_OK", 0), ("X_BAD", 27), ("X_OLD", 27)]


def test_every_name_leads_back_to_its_code():
    for each in every_status():
        assert status.lookup(each.library, each.name.swapcase()) is each
        assert bool(each.advice) or not each.failure


def test_advice_is_for_statuses_that_exist():
    assert advice().keys() <= {each.name for each in every_status()}
    assert len({entry["meaning"] for entry in advice().values() if entry.get("causes") and entry["advice"]}) >= 50


@pytest.mark.parametrize("library", ["cuda", "cuda_driver"])
def test_which_codes_need_a_restart(library):
    documented = {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
    assert {code for code, each in tables()[library].by_code.items() if each.sticky} == documented | {214, 220}


@pytest.mark.parametrize(
    ("library", "key", "expected"),
    [
        ("CUDA", "0x2bc", ("cuda", "cudaErrorIllegalAddress", 700)),
        ("cuda", "illegal_address", ("cuda", "cudaErrorIllegalAddress", 700)),
        ("cuda_driver", "CUresult.CUDA_ERROR_ASSERT", ("cuda_driver", "CUDA_ERROR_ASSERT", 710)),
        ("cudnn", 2000, ("cudnn", "CUDNN_STATUS_BAD_PARAM", 2000)),
        ("cudnn", 3, ("cudnn8", "CUDNN_STATUS_BAD_PARAM", 3)),
        ("cudnn8", "bad_param", ("cudnn8", "CUDNN_STATUS_BAD_PARAM", 3)),
        ("cudnn", "CUDNN_STATUS_ARCH_MISMATCH", ("cudnn", "CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH", 3007)),
        ("nccl", 8, ("nccl", "ncclTimeout", 8)),
        ("trt", "ErrorCode::kINVALID_CONFIG", ("tensorrt", "INVALID_CONFIG", 4)),
        ("plugin", 4, ("plugin", "STATUS_NOT_INITIALIZED", 4)),
        ("hip", 911, ("hip", "hipErrorInvalidChannelDescriptor", 911)),
        ("rocblas", 13, ("rocblas", "rocblas_status_check_numerics_fail", 13)),
    ],
)
def test_lookup(library, key, expected):
    found = status.lookup(library, key)
    assert (found.library, found.name, found.code) == expected


def test_a_code_of_cudnn_takes_its_categorys_advice():
    assert status.lookup("cudnn", 2008).advice == status.lookup("cudnn", 2000).advice
    assert status.lookup("cudnn", 4004).out_of_memory and not status.lookup("cudnn", 4000).out_of_memory


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("cuda", 12345), "CUDA has no status 12345"),
        (("cuda", ""), "no status ''"),
        (("opencl", 1), "choices are cuda,"),
    ],
)
def test_lookup_names_what_it_does_not_know(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        status.lookup(*arguments)
