"""Programs that really fail on a GPU: `python failing.py NAME`. Their output on an H100 is kept in logs/."""

import ctypes
import os
import sys


def torch_out_of_memory():
    import torch

    torch.ones(1 << 40, device="cuda")


def torch_illegal_address():
    import torch

    class Overlong:
        def __init__(self, tensor):
            self.__cuda_array_interface__ = {**tensor.__cuda_array_interface__, "shape": (1 << 34,)}

    small = torch.ones(4, dtype=torch.int64, device="cuda")
    total = torch.as_tensor(Overlong(small), device="cuda").sum()
    print(total.item())


def torch_embedding():
    import torch

    model = torch.nn.Sequential()
    model.tokens, model.head = torch.nn.Embedding(10, 8), torch.nn.Linear(8, 8)
    hidden = model.cuda()(torch.tensor([[1, 2, 3], [4, 12, 5]], device="cuda"))
    print(hidden.sum().item())


def torch_label():
    import torch

    labels = torch.tensor([0, -100, 5, 1], device="cuda")
    loss = torch.nn.functional.cross_entropy(torch.randn(4, 5, device="cuda", requires_grad=True), labels)
    loss.backward()
    print(loss.item())


def torch_gather():
    import torch

    picked = torch.ones(2, 3, device="cuda").gather(1, torch.tensor([[0], [-1]], device="cuda"))
    print(picked.sum().item())


def torch_indexing():
    import torch

    picked = torch.ones(2, 3, device="cuda")[:, torch.tensor([-3, 3], device="cuda")]
    print(picked.sum().item())


def torch_probability():
    import torch

    loss = torch.nn.functional.binary_cross_entropy(torch.tensor([0.5, 1.5]).cuda(), torch.ones(2).cuda())
    print(loss.item())


def torch_compiled():
    import torch

    lookup = torch.compile(lambda table, ids: table[ids] * 2)
    print(lookup(torch.ones(10, device="cuda"), torch.tensor([1, 12], device="cuda")).sum().item())


def torch_capture():
    import torch

    x = torch.ones(3, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()


def torch_device_number():
    import torch

    torch.ones(3, device="cuda:63")


def torch_after_another_kernel():
    import torch

    x = torch.ones(3, device="cuda")
    _write_far_away()
    print((x + 1).sum().item())


def torch_caught():
    try:
        torch_embedding()
    except RuntimeError:
        sys.exit(1)


def nccl_two_ranks_on_one_gpu():
    import tempfile

    import torch

    os.environ.update(NCCL_DEBUG="WARN", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_all_reduce, (folder,), nprocs=2)


def _all_reduce(rank, folder):
    import torch

    torch.distributed.init_process_group("nccl", f"file://{folder}/store", world_size=2, rank=rank)
    torch.distributed.all_reduce(torch.ones(3, device="cuda"))


def cupy_out_of_memory():
    import cupy

    cupy.ones(1 << 40)


def cupy_illegal_address():
    import cupy

    _write_far_away()
    cupy.cuda.runtime.deviceSynchronize()


def _write_far_away():
    import cupy

    kernel = cupy.RawKernel('extern "C" __global__ void far(float* x) { x[1ll << 40] = 1; }', "far")
    kernel((1,), (1,), (cupy.empty(1, "float32"),))


def jax_out_of_memory():
    import jax.numpy as jnp

    jnp.ones((1 << 19, 1 << 19)).block_until_ready()


def jax_illegal_address():
    import jax.numpy as jnp

    x = jnp.ones(3).block_until_ready()
    _write_far_away()
    print((x + 1).sum())


def bindings_out_of_memory():
    from cuda.bindings import runtime

    from tensorsan import status

    status.check(runtime.cudaMalloc(1 << 50), message="allocating the cache")


def bindings_illegal_address():
    from cuda.bindings import driver

    from tensorsan import status

    _write_far_away()
    status.check(driver.cuCtxSynchronize())


def bindings_assert():
    import cupy
    from cuda.bindings import runtime

    from tensorsan import status

    cupy.RawKernel('extern "C" __global__ void positive(int n) { assert(n > 0); }', "positive")((1,), (2,), (0,))
    status.check(runtime.cudaDeviceSynchronize())


def ctypes_cublas():
    create, gemm = _checked("cublas", "cublasCreate_v2", "cublasSgemm_v2")
    handle, one = ctypes.c_void_p(), ctypes.byref(ctypes.c_float(1))
    create(ctypes.byref(handle))
    gemm(handle, 0, 0, 4, 4, 4, one, None, 2, None, 4, one, None, 4)


def ctypes_cudnn():
    create, describe = _checked("cudnn", "cudnnCreateTensorDescriptor", "cudnnSetTensor4dDescriptor")
    descriptor = ctypes.c_void_p()
    create(ctypes.byref(descriptor))
    describe(descriptor, 0, 0, 1, -3, 8, 8)


def _checked(library, *names):
    from cuda.pathfinder import load_nvidia_dynamic_lib

    from tensorsan import status

    shared = ctypes.CDLL(load_nvidia_dynamic_lib(library).abs_path)
    functions = [getattr(shared, name) for name in names]
    for function in functions:
        function.errcheck = status.errcheck(library)
    return functions


if __name__ == "__main__":
    globals()[sys.argv[1]]()
