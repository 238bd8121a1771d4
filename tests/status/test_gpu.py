"""Real failures of a real GPU, each in a process of its own, and TensorRT's hooks on real addresses and streams."""

import sys
from pathlib import Path

import numpy as np
import pytest

import tensorsan as ts
from commands import call, run
from tensorsan import tensorrt

pytestmark = pytest.mark.gpu
FAILING = Path(__file__).with_name("failing.py")


@pytest.mark.parametrize(
    ("program", "error", "first_line"),
    [
        ("bindings_out_of_memory", "CudaMemoryError", "allocating the cache: CUDA error 2: cudaErrorMemoryAllocation"),
        ("bindings_illegal_address", "CudaError", "CUDA driver error 700: CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("bindings_assert", "CudaError", "CUDA error 710: cudaErrorAssert"),
        ("ctypes_cublas", "CublasError", "cublasSgemm_v2: cuBLAS error 7: CUBLAS_STATUS_INVALID_VALUE"),
        ("ctypes_cudnn", "CudnnError", "cudnnSetTensor4dDescriptor: cuDNN error 2000: CUDNN_STATUS_BAD_PARAM"),
    ],
)
def test_checked_calls(tmp_path, program, error, first_line):
    done = call(sys.executable, FAILING, program, cwd=tmp_path)
    assert done.returncode == 1 and f"{error}: {first_line}" in done.stderr and f" in {program}\n" in done.stderr


@pytest.mark.parametrize(
    ("program", "op", "module", "source", "note"),
    [
        ("torch_embedding", "aten.embedding", "tokens", "hidden =", "The index 12 at [1, 1] is outside 0 to 9"),
        ("torch_caught", "aten.embedding", "tokens", "hidden =", "The index 12 at [1, 1] is outside 0 to 9"),
        ("torch_label", "aten.nll_loss_forward", None, "loss =", "The label 5 at [2] is outside 0 to 4"),
        ("torch_gather", "aten.gather", None, "picked =", "The index -1 at [1, 0] is outside 0 to 2"),
        ("torch_indexing", "aten.index", None, "picked =", "The index 3 at [1] is outside -3 to 2"),
        ("torch_probability", "aten.binary_cross_entropy", None, "loss =", "The input 1.5 at [1] is outside 0 to 1"),
    ],
)
def test_sync_gives_the_op_the_index_and_the_bound(tmp_path, program, op, module, source, note):
    result = run("--sync", FAILING, program, cwd=tmp_path)
    root = result.report.statuses[0]
    assert (result.status, root.name, root.op, root.module) == (1, "cudaErrorAssert", op, module), result
    assert root.file == str(FAILING) and root.source.startswith(source)
    assert root.notes[0].startswith(note) and note in result.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "op"),
    [
        (["--sync", FAILING, "torch_illegal_address"], 700, "aten.sum"),
        (["--sync", FAILING, "torch_after_another_kernel"], 700, None),
        ([FAILING, "torch_out_of_memory"], 2, "aten.ones"),
        ([FAILING, "torch_label"], 710, None),
        ([FAILING, "torch_embedding"], 710, None),
        ([FAILING, "torch_illegal_address"], 700, None),
        ([FAILING, "cupy_illegal_address"], 700, None),
    ],
)
def test_no_innocent_op_is_blamed(tmp_path, arguments, code, op):
    result = run(*arguments, cwd=tmp_path)
    root = result.report.statuses[0]
    assert (result.status, root.code, root.op) == (1, code, op), result
    assert root.meaning in result.stderr and "the tracer failed" not in result.stderr


def test_sync_leaves_a_healthy_program_alone():
    import torch

    table, ids = torch.nn.Embedding(10, 4).cuda(), torch.tensor([0, 9], device="cuda")
    plain = torch.nn.functional.cross_entropy(table(ids), ids % 4)
    with ts.trace(sync=True) as trace:
        loss = torch.nn.functional.cross_entropy(table(ids), ids % 4)
        loss.backward()
    assert loss == plain and trace.report.verdict == "clean"


def late_nan(shape, index):
    """A tensor that gets its NaN only after a wait on its own stream, which a census on another would miss."""
    import torch

    x, stream = torch.zeros(shape, dtype=torch.float16, device="cuda"), torch.cuda.Stream()
    ts.census(x), x[index].fill_(0)  # loading a kernel waits for the whole GPU
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1 << 29)
        x[index].fill_(np.nan)
    assert not stream.query()
    return x, stream


def test_listener_counts_on_the_tensors_stream():
    import tensorrt_dispatch_bindings as trt
    import torch

    listener, clean = tensorrt.debug_listener(trt), torch.ones(5, device="cuda")
    x, stream = late_nan((4, 1000), (2, 7))
    device = trt.TensorLocation.DEVICE
    listener.process_debug_tensor(x.data_ptr(), device, trt.float16, trt.Dims(x.shape), "scores", stream.cuda_stream)
    listener.process_debug_tensor(clean.data_ptr(), device, trt.float32, trt.Dims([5]), "bias", 0)
    listener.process_debug_tensor(4096, device, trt.float32, trt.Dims([5]), "stray", 0)
    (finding,), (gap,) = listener.report.findings, listener.report.unchecked
    assert (finding.origin.tensor, finding.values.first_bad, gap.what) == ("scores", (2, 7), "the tensor stray")
    assert listener.censuses["bias"].max_abs == 1


def test_check_in_a_plugins_enqueue():
    import tensorrt_dispatch_bindings as trt

    descriptor = trt.PluginTensorDesc()
    descriptor.type, descriptor.dims = trt.float16, trt.Dims([1, 3, 4, 5])
    x, stream = late_nan((1, 2, 4, 5, 2), (0, 1, 3, 2, 0))
    with pytest.raises(ts.NumericsError) as caught:
        ts.check(tensorrt.view(descriptor, x.data_ptr(), stream.cuda_stream, layout="CHW2"))
    assert caught.value.report.findings[0].values.first_bad == (0, 2, 3, 2)
