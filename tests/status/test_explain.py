"""`explain`, on real logs and on each library's wording. logs/ has the output of failing.py on an H100."""

import bz2
import gzip
import io
import json
import lzma
import random
import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from nvmath.bindings import cublas

from commands import TENSORSAN, call
from tensorsan import status
from tensorsan.status import _lines
from tensorsan.status._phrases import PHRASES
from tensorsan.status._table import tables

LOGS = Path(__file__).with_name("logs")
# The root cause, and then its echoes.
IN_LOGS = {
    "bindings_assert": "cudaErrorAssert CUDA_ERROR_ASSERT",
    "bindings_illegal_address": "CUDA_ERROR_ILLEGAL_ADDRESS",
    "bindings_out_of_memory": "cudaErrorMemoryAllocation",
    "ctypes_cublas": "CUBLAS_STATUS_INVALID_VALUE",
    "ctypes_cudnn": "CUDNN_STATUS_BAD_PARAM",
    "cupy_illegal_address": "cudaErrorIllegalAddress CUDA_ERROR_ILLEGAL_ADDRESS",
    "cupy_out_of_memory": "cudaErrorMemoryAllocation",
    "jax_illegal_address": "CUDA_ERROR_ILLEGAL_ADDRESS",
    "jax_out_of_memory": "cudaErrorMemoryAllocation",
    "nccl_two_ranks_on_one_gpu": "ncclInvalidUsage",
    "tensorrt_no_driver": "cudaErrorInsufficientDriver FAILED_INITIALIZATION UNSPECIFIED_ERROR",
    "torch_capture": "cudaErrorStreamCaptureUnsupported cudaErrorStreamCaptureInvalidated",
    "torch_compiled": "cudaErrorAssert",
    "torch_device_number": "cudaErrorInvalidDevice",
    "torch_embedding": "cudaErrorAssert CUBLAS_STATUS_INTERNAL_ERROR",
    "torch_gather": "cudaErrorAssert",
    "torch_illegal_address": "cudaErrorIllegalAddress",
    "torch_indexing": "cudaErrorAssert",
    "torch_label": "cudaErrorAssert",
    "torch_out_of_memory": "cudaErrorMemoryAllocation",
    "torch_probability": "cudaErrorAssert",
}
ORT = (
    "[ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Gemm node. Name:'fc1' Status Message: "
)
NUMERICS = "Function name:\trocblas_sgemm :- {} :\t has_NaN {} has_zero 1 has_Inf {} has_denorm {}"
WATCHDOG = (
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8, OpType=ALLREDUCE) ran for 6 ms before timing out."
)
WORDINGS = {
    "RuntimeError: CUDA error: unspecified launch failure": "cuda 719",
    "RuntimeError: CUDA error: unspecified launch failure in prior launch": "cuda 53",
    "RuntimeError: cuda runtime error (59) : device-side assert triggered at x.cu:1": "cuda 710",
    "RuntimeError: CUDA error: invalid value when calling `cusparseSpMM(handle)`": "cusparse 3",
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`": "cublas 3",
    "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if": "cudnn 3000",
    "RuntimeError: cuDNN error: CUDNN_STATUS_MAPPING_ERROR": "cudnn8 7",
    "cusolver error: CUSOLVER_STATUS_EXECUTION_FAILED, when calling `cusolverDnXsyevd()`": "cusolver 6",
    "RuntimeError: cuFFT error: CUFFT_INVALID_SIZE": "cufft 8",
    "RuntimeError: CUDA driver error: out of memory": "cuda_driver 2",
    "RuntimeError: CUDA driver error: 209": "cuda_driver 209",
    "RuntimeError: CUDA NVRTC error: NVRTC_ERROR_COMPILATION": "nvrtc 6",
    "RuntimeError: Triton Error [CUDA]: device kernel image is invalid": "cuda_driver 200",
    "Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized": "cuda 802",
    "RuntimeError: Found no NVIDIA driver on your system.": "cuda 35",
    "The NVIDIA driver on your system is too old (found version 11040).": "cuda 35",
    "RuntimeError: No CUDA GPUs are available": "cuda 100",
    "UserWarning: CUDA initialization: CUDA unknown error - this may be due to": "cuda 999",
    "RuntimeError: Cannot re-initialize CUDA in forked subprocess.": "cuda 3",
    "launch: no kernel image is available for execution on the device": "cuda 209",
    "RuntimeError: HIP error: invalid device function": "hip 98",
    "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.": "hip 2",
    "rocBLAS error from hip error code: 'hipErrorInvalidDeviceFunction':98": "hip 98",
    "rocBLAS error: rocblas_status_invalid_size": "rocblas 4",
    NUMERICS.format("Output", 0, 1, 0): "rocblas 13",
    NUMERICS.format("Input", 0, 0, 1): "rocblas 13",
    "NCCL error in: x.cpp:1, unhandled cuda error (run with NCCL_DEBUG=INFO for details), NCCL version 2.2": "nccl 1",
    "NCCL error in: x.cpp:1, unhandled system error, NCCL version 2.7.8": "nccl 2",
    "RuntimeError: NCCL Error 3: internal error": "nccl 3",
    "host:1:2 [0] alloc.h:9 NCCL WARN Cuda failure 1 'invalid argument'": "cuda 1",
    "host:1:2 [0] alloc.h:9 NCCL WARN Cuda failure 'out of memory'": "cuda 2",
    WATCHDOG: "nccl 8",
    "nvmath.bindings.cublas.cuBLASError: NOT_SUPPORTED (15)": "cublas 15",
    "CUDA error 700 after an invalid argument": "cuda 700",
    "it said CUBLAS failure 13": "cublas 13",
    ORT + "CUBLAS failure 13: CUBLAS_STATUS_EXECUTION_FAILED ; GPU=0 ; line=7 ; expr=cublasGemm()": "cublas 13",
    ORT + "CUDNN failure 8: CUDNN_STATUS_EXECUTION_FAILED ; GPU=0": "cudnn8 8",
    ORT + "CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED ; GPU=0": "cudnn 5000",
    ORT + "CUDA failure 77: an illegal memory access was encountered ; GPU=0": "cuda 700",
    ORT + "CUDA failure 4242: something new": "cuda 4242",
    ORT + "Failed to allocate memory for requested buffer of size 1024": "cuda 2",
    "[TRT] [E] Error Code 1: Cuda Runtime (an illegal memory access was encountered)": "cuda 700, tensorrt 1",
    "[TRT] [E] Error Code 1: Cuda Driver (invalid device context)": "cuda_driver 201, tensorrt 1",
    "[TRT] [E] Error Code 1: Myelin (CUDA error 700 launching __myl_Add kernel.)": "cuda 700, tensorrt 1",
    "[TRT] [E] Error Code 2: OutOfMemory (Requested size was 8 bytes.)": "cuda 2, tensorrt 2",
    "[TRT] [E] IExecutionContext::setInputShape: Error Code 3: API Usage Error (Parameter check failed)": "tensorrt 3",
    "engine.cpp (9) - Cudnn Error in execute: 8 (CUDNN_STATUS_EXECUTION_FAILED)": "cudnn8 8",
    "[TRT] [E] 3: [executionContext.cpp::setBindingDimensions::9] Parameter check failed": "tensorrt 3",
    "[E] [TRT] 4: no profile": "tensorrt 4",
    "[E] Error[10]: no implementation": "tensorrt 10",
    "[TensorRT] ERROR: INVALID_ARGUMENT: no such binding": "tensorrt 3",
    "The engine plan file is generated on an incompatible device": "tensorrt 6",
    "getPluginCreator could not find plugin: Mine version: 1": "tensorrt 3",
    "x.cu:1: f: block: [1,0,0], thread: [0,0,31] Assertion false failed.": "cuda 710",
    "Assertion `srcIndex < srcSelectDimSize` failed.": "cuda 710",
    "x.hip:1: f: Device-side assertion `t >= 0' failed.": "hip 710",
    "=== CUDA error: out of memory ===": "cuda 2",
    "CUDA out of memory. To avoid this, use less.": "cuda 2",
    "torch.OutOfMemoryError: Allocation on device": "cuda 2",
    "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2GiB": "cuda 2",
    "RuntimeError: CUDA failed with error out of memory": "cuda 2",
    "RuntimeError: CUDA error: all CUDA-capable devices are busy or unavailable": "cuda 46",
    "RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.": "cuda 3",
    "LogicError: cuMemcpyHtoDAsync failed: invalid argument": "cuda_driver 1",
    "operation gpuGetLastError() failed: out of memory": "cuda 2",
    "NCCL operation ncclGroupEnd() failed: unhandled system error": "nccl 2",
    "failed to create cublas handle: the library was not initialized": "cublas 1",
    "operation gpusolverDnCreate(&handle) failed: cuSolver internal error": "cusolver 7",
    "cuSolver has not been initialized": "cusolver 1",
    "cuSolver allocation failed": "cusolver 2",
    "cuSolver invalid value error": "cusolver 3",
    "cuSolver execution failed": "cusolver 6",
    "FAILED_PRECONDITION: DNN library initialization failed.": "cudnn 1001",
    "Loaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.8.0.": "cudnn 1002",
    "RuntimeError: cuDNN version incompatibility: PyTorch was compiled against": "cudnn 1002",
    "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution": "cudnn 3000",
    "RuntimeError: GET was unable to find an engine to execute this computation": "cudnn 3000",
    "cuDNN Frontend error: No execution plans support the graph.": "cudnn 3000",
    "cupy.cuda.compiler.CompileException: k.cu(3): error": "nvrtc 6",
    "nvrtc: error: invalid value for --gpu-architecture (-arch)": "nvrtc 5",
    "nvrtc: error: failed to open libnvrtc-builtins.so.13.0.": "nvrtc 7",
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4, OpTy": "nccl 8",
    "WorkNCCL(OpType=BROADCAST, Timeout(ms)=9) ran for 10 milliseconds before timing out.": "nccl 8",
    "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000": "nccl 5",
    "host:1:2 [0] shm.cc:7 NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9 bytes": "nccl 2",
    "host:1:2 [0] socket.cc:5 NCCL WARN socketProgress: Connection closed by remote peer": "nccl 6",
    "ROCm error: invalid device function": "hip 98",
    "RuntimeError: No HIP GPUs are available": "hip 100",
    "Memory access fault by GPU node-1 (Agent handle: 0x55) on address 0x7f.": "hip 700",
    "rocBLAS error: Cannot read library/TensileLibrary.dat: No such file or directory": "rocblas 15",
    NUMERICS.format("Input", 1, 0, 0): "rocblas 13",
    "CUDA error: HIPBLAS_STATUS_NOT_INITIALIZED when calling `hipblasSgemm()`": "rocblas 1",
    "CUDA error: HIPBLAS_STATUS_NOT_SUPPORTED when calling `hipblasSgemm()`": "rocblas 2",
    "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasSgemm()`": "rocblas 5",
    "CUDA error: HIPBLAS_STATUS_INTERNAL_ERROR when calling `hipblasSgemm()`": "rocblas 6",
    "CUDA error: HIPBLAS_STATUS_INVALID_VALUE when calling `hipblasSgemm()`": "rocblas 11",
    # None of these is a GPU library's failure.
    "hip error 12 mm, Hip error: 45, cuda error 12%, cuda error 3/100": "",
    "test_memory.py::test_retry[CUDA_ERROR_OUT_OF_MEMORY] PASSED": "",
    "    if status == runtime.cudaError_t.cudaErrorMemoryAllocation:": "",
    '    if "CUDA out of memory" in str(error):': "",
    "If you see CUDA out of memory, lower the batch size": "",
    "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2GiB. The caller says this is not a failure": "",
    "UserWarning: Plan failed with a cudnnException: cudnn_status: CUDNN_STATUS_NOT_SUPPORTED": "",
    "[12:00:01] Assertion `x > 0` holds": "",
    "Error Code 5: Access is denied": "",
    "job ended with STATUS_FAILURE; cuda error checking is on": "",
    "has_NaN 10 columns; Duplicate GPU detected: False": "",
    "open() failed: invalid argument": "",
    NUMERICS.format("Input", 0, 0, 0): "",
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.": "",
    "cudaStreamQuery returned cudaErrorNotReady, and cublasCreate CUBLAS_STATUS_SUCCESS": "",
    "cuda error 0.35, relationship error 2": "",
    "server error 500: out of memory": "",
    "openai.RateLimitError: Error code: 429, and Error Code: 1064": "",
    "MIOPEN_STATUS_NOT_INITIALIZED and hip error code 0": "",
    "AssertionError: invalid argument": "",
}


def in_log(data):
    return status.explain(io.BytesIO(data if isinstance(data, bytes) else data.encode()))


def codes(found):
    return ", ".join(f"{each.library} {each.code}" for each in found)


@pytest.mark.parametrize("name", IN_LOGS)
def test_real_logs(name):
    root, *echoes = found = status.explain(LOGS / f"{name}.log")
    assert " ".join(each.name for each in found) == IN_LOGS[name]
    assert not root.echo and all(each.echo for each in echoes) and root.quotes and root.meaning
    assert bool(root.notes) == (root.code == 710 and name.startswith("torch"))


@pytest.mark.parametrize("line", WORDINGS, ids=lambda line: line[-40:])
def test_wordings_at_every_alignment(line):
    for shift in range(4):
        assert codes(in_log(f"start\n{' ' * shift}{line}\nend")) == WORDINGS[line]


def test_every_phrase_has_a_wording_above():
    assert not [phrase for phrase in PHRASES if not any(re.search(phrase.pattern, line) for line in WORDINGS)]


def test_a_long_message_needs_no_library_before_it():
    long = [each for each in tables()["cuda"].by_code.values() if each.meaning and len(each.message) > 28]
    found = in_log("\n".join(f"launch: {each.message}" for each in long))
    assert {each.message for each in found} == {each.message for each in long if each.failure}


@pytest.mark.parametrize(
    ("cause", "sequel", "expected"),
    [
        (
            "[TRT] [E] 6: The engine plan file is not compatible with this version of TensorRT",
            "[TRT] [E] 4: [runtime.cpp::load::5] Error Code 4: Internal Error (Engine deserialization failed.)",
            "tensorrt 6, tensorrt 4",
        ),
        (
            "Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR",
            "DNN library initialization failed.",
            "cudnn 4000, cudnn 1001",
        ),
    ],
)
def test_a_line_that_sums_up_is_an_echo(cause, sequel, expected):
    found = in_log(f"{cause}\n{sequel}")
    assert (codes(found), [each.echo for each in found]) == (expected, [False, True])
    assert not in_log(sequel)[0].echo


def test_every_name_and_every_errors_own_text_is_found():
    for library, table in tables().items():
        for each in filter(lambda each: each.failure, table.by_code.values()):
            with pytest.raises(status.StatusError) as caught:
                status.check(each.code, library)
            assert codes(status.explain(caught.value)) == f"{library} {each.code}"
        if library not in ("tensorrt", "plugin"):
            names = {each.name for each in table.by_code.values() if each.failure}
            assert {each.name for each in in_log("\n".join(f"got {name}." for name in names))} == names


def test_ranks_fold_and_the_cause_comes_first():
    lines = [f"[rank{rank}]:[E101 02:07:0{rank} ProcessGroupNCCL.cpp:607] {WATCHDOG}" for rank in (0, 1, 2, 7)]
    lines += ["[rank3]: RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"]
    lines += [
        "[default3]:[rank11]: x.cu:1: f: block: [0,0,0], thread: [5,0,0] Assertion `t >= 0 && t < n_classes` failed."
    ]
    lines += ["[rank11]: CUDA error: invalid resource handle", "[rank5]: CUDA error: invalid device ordinal"]
    assert [(each.code, each.echo, each.count, each.ranks, each.log_line) for each in in_log("\n".join(lines))] == [
        (710, False, 1, (11,), 6),
        (101, False, 1, (5,), 8),
        (400, True, 1, (11,), 7),
        (5000, True, 1, (3,), 5),
        (8, True, 4, (0, 1, 2, 7), 1),
    ]


def test_notes_name_the_node_and_the_routine():
    assert in_log(ORT + "CUBLAS failure 13")[0].notes == ("ONNX Runtime was running the Gemm node 'fc1'.",)
    calls = [("Input", 0, 0, 0), ("Output", 1, 0, 0), ("Input", 1, 0, 0)]
    (found,) = in_log("\n".join(NUMERICS.format(*each) for each in calls))
    assert found.notes == ("rocblas_sgemm returned a NaN or an Inf.", "rocblas_sgemm was given a NaN or an Inf.")


def each_line(change):
    return lambda log: b"".join(change(line) + b"\n" for line in log.splitlines())


DISGUISES = {
    "crlf": lambda log: log.replace(b"\n", b"\r\n"),
    "bom": lambda log: b"\xef\xbb\xbf" + log.rstrip(),
    "utf-16": lambda log: log.decode().encode("utf-16"),
    "colours": lambda log: log.replace(b"rror", b"r\x1b[1;38;5;196mror\x1b[0m\x1b[K").replace(b"_", b"\x1b[2m_"),
    "stray bytes": lambda log: log.replace(b" ", b"\xff \x00").replace(b"\n", b"\x07\xc3\n\xfe"),
    "timestamps": each_line(lambda line: b"2026-01-05T10:11:12.345Z " + line),
    "progress bars": each_line(lambda line: "9%|█▌ | 9/99\r".encode() + line),
    "huge lines": each_line(lambda line: b"0.25 " * 1500 + line),
    "torch": each_line(lambda line: b"10:11 [rank5]: " + line),
    "torchrun": each_line(lambda line: b"[default5]:" + line),
    "srun": each_line(lambda line: b" 5: " + line),
    "mpirun": each_line(lambda line: b"[1,5]<stderr>:" + line),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_how_a_log_is_saved_changes_nothing(disguise, monkeypatch):
    log = b"".join((LOGS / f"{name}.log").read_bytes() for name in IN_LOGS if "jax_illegal" not in name)
    ranks = (5,) if disguise in ("torch", "torchrun", "srun", "mpirun") else ()
    expected = [replace(each, ranks=ranks) for each in in_log(log)]
    assert list(in_log(DISGUISES[disguise](log))) == expected
    monkeypatch.setattr(_lines, "BLOCK", 4099)
    assert list(in_log(DISGUISES[disguise](log))) == expected


def test_a_block_may_end_anywhere(monkeypatch):
    log = "é\n[rank2]: \x1b[31mCUDA \x1b[1merror\x1b[0m: out of memory\r\nCUFFT_EXEC_FAILED".encode()
    for size in range(1, len(log)):
        monkeypatch.setattr(_lines, "BLOCK", size)
        assert [(each.code, each.count, each.ranks, each.log_line) for each in in_log(log)] == [
            (2, 1, (2,), 2),
            (6, 1, (), 3),
        ]


class Endless(io.RawIOBase):
    def __init__(self, stretch, blocks):
        self.blocks = (stretch(number) for number in range(blocks))

    def read(self, _size):
        return next(self.blocks, b"")


@pytest.mark.parametrize(
    "stretch",
    [lambda _: b"x" * 500_000, lambda _: b"CUDA error 2\n" * 5000, lambda seed: random.Random(seed).randbytes(200_000)],
    ids=["one line", "failures", "noise"],
)
def test_memory_does_not_grow_with_the_log(stretch):
    peaks = []
    for blocks in (3, 24):
        tracemalloc.start()
        status.explain(Endless(stretch, blocks))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 1_000_000


@pytest.mark.parametrize(
    ("what", "library", "expected"),
    [
        (700, None, "cuda 700, cuda_driver 700, hip 700"),
        ("13", "cuBLAS", "cublas 13"),
        (8, "cudnn", "cudnn8 8"),
        (cublas.Status.ALLOC_FAILED, None, "cublas 3"),
        ("cudaerrorassert", None, "cuda 710"),
        ("`NCCLSYSTEMERROR'", None, "nccl 2"),
        ("cudnn_status_bad_param", None, "cudnn 2000, cudnn8 3"),
        ("invalid_config", None, "tensorrt 4"),
        ("launch_failed", "cuda_driver", "cuda_driver 719"),
        ("what is cufft_exec_failed?", None, "cufft 6"),
        ("Invalid device ordinal", "hip", "hip 101"),
        ("an illegal memory access was encountered", "hip", "hip 700"),
        ("illegal memory access", None, "cuda 700, cuda_driver 700, hip 700"),
        (io.BytesIO(b"\xef\xbb\xbf2000\r\n"), None, "cudnn 2000"),
        (io.StringIO("CUDA error: out of memory"), None, "cuda 2"),
        ("CUDA error: out of memory", "nccl", ""),
        (str(LOGS / "ctypes_cudnn.log"), None, "cudnn 2000"),
        ("cuBLAS 13", None, "cublas 13"),
        ("cuda driver 700", None, "cuda_driver 700"),
        ("error code 700", "hip", "hip 700"),
        ("cuda out of memory", None, "cuda 2"),
        (io.StringIO("all is well\nif status == cudaErrorAssert:\n"), None, ""),
        ("status ok", None, ""),
        ([str(LOGS / "ctypes_cudnn.log")], None, "cudnn 2000"),
        (98765, None, ""),
        ("", None, ""),
        ("error", None, ""),
    ],
)
def test_what_people_type(what, library, expected):
    assert codes(status.explain(what, library)) == expected


def explain(folder, *words, **options):
    return call(*TENSORSAN, "explain", *words, cwd=folder, **options)


def test_the_command_on_several_logs(tmp_path):
    (tmp_path / "0.log").write_text(f"[rank0]: {WATCHDOG}\n")
    done = explain(
        tmp_path, "0.log", "-", "--json", "out.json", stdin="\n[rank1]: CUDA error: misaligned address \x9b\n"
    )
    saved = json.loads((tmp_path / "out.json").read_text())
    rows = [(each["library"], each["name"], each["code"], each["sticky"], each["log"]) for each in saved["statuses"]]
    assert (done.returncode, saved["schema"]) == (0, 1)
    assert rows == [("cuda", "cudaErrorMisalignedAddress", 716, True, None), ("nccl", "ncclTimeout", 8, False, "0.log")]
    assert (
        "line 2, rank 1" in done.stdout and "ncclTimeout, 0.log:1, rank 0" in done.stdout and "\x9b" not in done.stdout
    )


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["clean.json"], "no failure of a GPU library was recognised in clean.json"),
        (["-1", "--library", "cublas"], "-1 is not a known status of cuBLAS"),
        (["absent.log"], "'absent.log' is not a file"),
        (["clean.json", "absent.log"], "cannot read absent.log"),
        (["old.log.zst"], "old.log.zst is compressed; pipe it in: zstdcat"),
        (["cut.log.gz"], "cannot read cut.log.gz: Compressed file ended"),
        (["."], "cannot read .: Is a directory"),
        (["--library", "metal", "1"], "unknown library 'metal'"),
        (["clean.json", "--json", "clean.json"], "which the command also uses"),
    ],
)
def test_the_command_says_why_it_explained_nothing(tmp_path, words, complaint):
    (tmp_path / "clean.json").write_text("{}")
    (tmp_path / "old.log.zst").touch()
    (tmp_path / "cut.log.gz").write_bytes(gzip.compress(b"CUDA error 2")[:-9])
    done = explain(tmp_path, *words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and complaint in done.stderr
    assert (tmp_path / "clean.json").read_text() == "{}"


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_log_reads_as_the_plain_one(tmp_path, suffix, module):
    text = b"step 1\n" * 100_000 + b"RuntimeError: CUDA error: an illegal memory access was encountered\n"
    (log := tmp_path / f"train.log.{suffix}").write_bytes(module.compress(text))
    assert [(each.code, each.log_line) for each in status.explain(log)] == [(700, 100_001)]
