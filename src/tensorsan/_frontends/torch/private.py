"""Every use of PyTorch's private API. tests/pytorch/test_private.py fails when PyTorch moves one."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from types import CodeType
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensorsan._patching import replace
from tensorsan._views.torch_memory import has_memory

_C: Any = torch._C
_Key = _C.DispatchKey
_F = TypeVar("_F", bound=Callable[..., Any])

modes_beneath: Callable[[], int] = _C._len_torch_dispatch_stack
running_node: Callable[[], Any] = _C._current_autograd_node
node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
saved_exponent: Callable[[Any], float] = operator.attrgetter("_saved_exponent")
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
address_of: Callable[[Any], int] = operator.attrgetter("_cdata")
no_torch_function: Callable[[], Any] = _C.DisableTorchFunction
no_dispatch: Callable[[], Any] = _C._DisableTorchDispatch
push_mode: Callable[[TorchDispatchMode], None] = _C._push_on_torch_dispatch_stack
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)

MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
MODULE_ENTRY: CodeType = torch.nn.Module._wrapped_call_impl.__code__
RUN_BACKWARD: CodeType = torch.autograd.graph._engine_run_backward.__code__
OPTIMIZER_STEP: CodeType = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__

# Where to intercept what no public hook shows: (module, attribute path).
BACKWARD = "torch.autograd", "_engine_run_backward"
COMPILING = ("torch._dynamo.convert_frame", "_compile"), ("torch._inductor.compile_fx", "_compile_fx_inner")
SCRIPT_SAVES = (
    *(
        ("torch._C", f"{kind}.{name}")
        for kind in ("ScriptModule", "ScriptFunction")
        for name in ("save", "save_to_buffer")
    ),
    ("torch._C", "ScriptModule._save_for_mobile"),
    ("torch._C", "ScriptModule._save_to_buffer_for_mobile"),
    ("torch._C", "_save_jit_module"),
    ("torch._C", "_save_jit_module_to_bytes"),
)
EXPORT_SAVE = "torch.export.pt2_archive._package", "_package_exported_programs"
_LOADER, _LOADER_PARTS = "torch.utils.data.dataloader", "torch.utils.data._utils"
JOB_POOLS = (
    ("multiprocessing.pool", "Pool._check_running", "_pool"),
    ("concurrent.futures.process", "ProcessPoolExecutor.submit", "_processes"),
)
WORKER_POOLS = (_LOADER, "_MultiProcessingDataLoaderIter._next_data", "_workers"), *JOB_POOLS
"""What is called for each job, and the attribute that holds the processes."""
SHARING = ("torch", "UntypedStorage._share_fd_cpu_"), ("torch", "UntypedStorage._share_filename_cpu_")
"""These copy to a new storage and then take its memory away, so nothing may keep the operands of that copy."""
NEXT_BATCH = _LOADER, "_BaseDataLoaderIter.__next__"
RECEIVE_BATCH = _LOADER, "_MultiProcessingDataLoaderIter._try_get_data"
PIN_BATCH = f"{_LOADER_PARTS}.pin_memory", "pin_memory"
WORKER_BEGINS = f"{_LOADER_PARTS}.signal_handling", "_set_worker_signal_handlers"
WORKER_LOOP: str = torch.utils.data._utils.worker._worker_loop.__name__
FETCHERS = torch.utils.data._utils.fetch._MapDatasetFetcher, torch.utils.data._utils.fetch._IterableDatasetFetcher
COMPILER = "torch._dynamo"
COMPILED_CHILD = "_orig_mod"
"""The name under which a compiled module holds the module that it was made from."""


class Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A dispatch mode that leaves compiled code and higher-order ops as they are."""

    supports_higher_order_operators = True

    @property
    def is_active(self) -> bool:
        return self in modes()

    def enter(self) -> None:
        # Not `with mode`, which saves and restores flags that all threads share.
        swap_mode(None, self)

    def leave(self) -> None:
        swap_mode(self, None)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # PyTorch's own way to keep the compiler out of the handler imports it, which takes over a second.
        return False


def uncompiled(function: _F, *, callees_too: bool = True) -> _F:
    """Keep the compiler from taking up the function's frames."""
    frames = _C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if callees_too else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
    return function


def _show_higher_order_ops_to_modes() -> None:
    """PyTorch 2.8 raises unless the op has a rule for the mode's class. Such ops are made as their modules load."""
    kind: Any = torch._ops.HigherOrderOperator
    original = kind.dispatch

    def handle(op: Any, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
        return mode.__torch_dispatch__(op, (), args, kwargs)

    def dispatch(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        for mode in modes():
            if isinstance(mode, Mode) and type(mode) not in op.python_key_table:
                op.python_key_table[type(mode)] = functools.partial(handle, op)
        return original(op, *args, **kwargs)

    uncompiled(handle, callees_too=False)
    replace(kind, "dispatch", uncompiled(dispatch, callees_too=False))


if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
    _show_higher_order_ops_to_modes()


def hides_ops() -> bool:
    """Whether PyTorch now keeps its ops from dispatch modes, as it does while it fills a tensor from a list."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_Key.Python))


def modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(index) for index in range(modes_beneath())]


def pop_mode() -> Any:
    return _C._pop_torch_dispatch_stack(None)


def swap_mode(old: Mode | None, new: Mode | None) -> None:
    """Take a mode out of this thread's stack, and put one beneath the program's own, which must not see its work."""
    above = [pop_mode() for mode in modes() if not hasattr(mode, "_mode_key")]
    for mode in (new, *reversed(above)):
        if mode is not None and (mode is new or mode is not old):
            push_mode(mode)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own work on tensors from modes, subclasses and transforms."""
    with no_torch_function(), no_dispatch(), _C._DisableFuncTorch():
        yield


def is_higher_order(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


def plain_body(func: Any) -> Any:
    """What a higher-order op runs eagerly, if that may run under a mode. PyTorch's own control flow refuses to."""
    if func.name() in ("flex_attention", "flex_attention_backward"):
        return func.py_kernels[_Key.CompositeExplicitAutograd]
    return {"cond": _cond, "while_loop": _while_loop}.get(func.name())


def _cond(test: Any, then: Any, otherwise: Any, operands: Any) -> Any:
    return (then if test else otherwise)(*operands)


def _while_loop(condition: Any, body: Any, carried: Any, others: Any) -> Any:
    while condition(*carried, *others):
        carried = body(*carried, *others)
    return tuple(carried)


def schema_of(func: Any) -> Any:
    return func._schema


def kernel_of(func: Any) -> Callable[..., Any]:
    """The op without its Python wrapper, whose frame would cost time and show in tracebacks."""
    return func if isinstance(func, torch._ops.TorchBindOpOverload) else func._op


def saved_operand(node: Any, name: str) -> torch.Tensor | None:
    """None if a hook has packed it: to unpack it would run the program's code, or a checkpointed block again."""
    is_plain = getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", True) is None
    return getattr(node, f"_saved_{name}") if is_plain else None


def op_named(name: str, overload: str) -> Any:
    namespace, _, stem = name.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), stem), overload or "default")


def autocasts(func: Any, device: str) -> bool:
    """Whether autocast has a rule for the op on "CPU" or "CUDA"."""
    name = func.name()
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, f"Autocast{device}"))


def run_before_backend(func: Any, kernel: Callable[..., Any]) -> Callable[[], None]:
    """The kernel takes a set of dispatch keys and the op's arguments, and goes on with `call_backend`."""
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl(func, kernel, "BackendSelect", with_keyset=True)  # type: ignore[no-untyped-call]
    return library._destroy


def call_backend(func: Any, keys: Any, args: Any, kwargs: Any) -> Any:
    return func.redispatch(keys & _C._dispatch_keyset_full_after(_Key.BackendSelect), *args, **kwargs)


def is_composite(func: Any) -> bool:
    """Whether the op decomposes into other ops. Autograd unfolds those, but inference mode hands them over whole."""

    def has(key: Any) -> bool:
        return bool(_C._dispatch_has_kernel_for_dispatch_key(func.name(), key))

    if not _C._dispatch_has_kernel(func.name()):
        return False
    own = _Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd
    return has(_Key.CompositeImplicitAutograd) and not any(map(has, own))


def unfolds_for(operand: Any) -> bool:
    """Nested, sparse, quantized and MKL-DNN tensors may have kernels of their own for a composite."""
    if not isinstance(operand, torch.Tensor):
        return True
    return operand.layout is torch.strided and not (operand.is_nested or operand.is_quantized)


def unfold(func: Any, mode: Mode, args: Any, kwargs: Any) -> Any:
    """Run a composite's decomposition with the mode on again, so that it sees each op."""
    push_mode(mode)
    try:
        with _as_the_caller_had_it(_LAZY_VALUES):
            if is_higher_order(func):
                return call_with_function_modes(plain_body(func), *args, **kwargs)
            return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        pop_mode()


_LAZY_VALUES = _Key.Conjugate, _Key.Negative, _Key.ZeroTensor
_AUTOCASTS = _Key.AutocastCPU, _Key.AutocastCUDA


def _as_the_caller_had_it(keys: Any) -> Any:
    excluded = _C._dispatch_tls_local_exclude_set()
    for key in keys:
        excluded = excluded.remove(key)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


def call_with_function_modes(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The body of a custom or higher-order op may enter a mode of its own, such as `with torch.device(...)`."""
    with _C._EnableTorchFunction(), _C.DisableTorchFunctionSubclass():
        return call(*args, **kwargs)


def call_with_lazy_values(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A handler runs with conjugate, negative and zero views unresolved, which makes some kernels wrong."""
    with _as_the_caller_had_it(_LAZY_VALUES):
        return call(*args, **kwargs)


def call_with_versions(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Ops on lists of tensors leave it to the ops inside them to count a write, for autograd's sake."""
    with _as_the_caller_had_it((*_LAZY_VALUES, _Key.ADInplaceOrView)):
        return call(*args, **kwargs)


def call_with_autocast(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The body of a custom op runs under its caller's autocast, which is off in a handler."""
    with _C._RestorePythonTLSSnapshot():
        enabled = [key for key in _AUTOCASTS if not _C._dispatch_tls_is_dispatch_key_excluded(key)]
    with _as_the_caller_had_it((*_LAZY_VALUES, *enabled)):
        return call(*args, **kwargs)


def wait_for(result: Any) -> Any:
    """A collective returns either a handle to wait on, or tensors that are still on their way."""
    items = result if isinstance(result, list | tuple) else [result]
    handles = [item for item in items if isinstance(item, torch.ScriptObject)]
    for handle in handles:
        if work := torch.distributed.Work.unbox(handle):
            work.wait()
    for item in () if handles else items:
        if isinstance(item, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(item)
    return result


def decomposition_of(func: Any) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(func)


def to_numpy(tensor: torch.Tensor) -> Any:
    """Past the wrapper that a trace puts on `Tensor.numpy`."""
    return _C.TensorBase.numpy(tensor, force=True)


def script_contents(script: Any) -> list[Any]:
    """The attributes and constants of a TorchScript module or function. Freezing turns weights into constants."""
    if isinstance(script, _C.ScriptFunction):
        found, functions = [], [script]
    else:
        inside = _C._jit_debug_module_iterators(script)
        found = [value for _, value in inside["named_attributes_r"]]
        functions = [module._get_method(name) for module in inside["modules"] for name in module._method_names()]
    # A node does not keep its graph alive.
    for graph in [function.inlined_graph for function in functions]:
        found += (node.output().toIValue() for node in graph.findAllNodes("prim::Constant"))
        found += (node.t("value") for node in graph.findAllNodes("prim::ConstantMKLDNNTensor"))
    return found


def is_inner_derivative(args: Any, kwargs: Any) -> bool:
    """From the arguments of `BACKWARD` after its roots: whether the gradient goes into a loss, as a penalty's does."""
    # `torch.func.grad` always makes a graph.
    return bool(args[2]) and not kwargs.get("accumulate_grad") and _C._functorch.peek_interpreter_stack() is None


def workers_of(iterator: Any) -> list[int]:
    """The process ids of the workers of a DataLoader's iterator."""
    return [worker.pid or 0 for worker in getattr(iterator, "_workers", ()) if isinstance(worker, BaseProcess)]


def is_data_worker(process: Any) -> bool:
    """For a process that has not started yet."""
    return getattr(getattr(process, "_target", None), "__name__", None) == WORKER_LOOP


def reducers() -> dict[type, Callable[[Any], Any]]:
    """By type: how `multiprocessing` pickles it."""
    return ForkingPickler._extra_reducers  # type: ignore[attr-defined,no-any-return]


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    with no_torch_function():
        return tensor._base


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: torch.Tensor) -> Any:
    """The tensor of which it is a view, if autograd knows one."""
    return tensor._base


def sparse_indices(tensor: torch.Tensor) -> list[torch.Tensor]:
    """One index for each sparse dimension. The public way refuses a tensor with repeats, as a gradient is."""
    with unobserved():
        return list(tensor._indices())


def sparse_with_values(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    indices, coalesced = tensor._indices().to(values.device), tensor.is_coalesced()
    return torch.sparse_coo_tensor(indices, values, tensor.shape, is_coalesced=coalesced, check_invariants=False)


_PLAIN_KEYS: set[int] = set()
"""The sets of dispatch keys that have turned out to mean a plain tensor."""


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """The plain tensors that hold a tensor's values: none if it has no data, and None if they are out of reach."""
    if _C._dispatch_keys(tensor).raw_repr() in _PLAIN_KEYS:
        return [tensor] if has_memory(tensor, tensor.data_ptr()) else []
    if _C._functorch.is_functorch_wrapped_tensor(tensor):
        return dense_parts(_C._functorch.get_unwrapped(tensor))
    if _C._dispatch_keys(tensor).has(_Key.Python):
        if isinstance(tensor, torch._subclasses.FakeTensor | torch._subclasses.functional_tensor.FunctionalTensor):
            return []
        if not hasattr(tensor, "__tensor_flatten__"):
            return [tensor] if tensor.layout is torch.strided and has_memory(tensor, tensor.data_ptr()) else None
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for item in inner if isinstance(item, torch.Tensor) for part in dense_parts(item) or ()]
    if tensor.is_meta or tensor.is_quantized or tensor._is_zerotensor() or torch._is_functional_tensor(tensor):
        return []
    with unobserved(), torch.no_grad():
        if tensor.is_mkldnn:
            return [tensor.to_dense()]
        if tensor.is_sparse:
            return [tensor._values()]
        if tensor.is_nested or tensor.layout is not torch.strided:
            return [tensor.values()]
    _PLAIN_KEYS.add(_C._dispatch_keys(tensor).raw_repr())
    return [tensor] if has_memory(tensor, tensor.data_ptr()) else []


def dispatches_on_own_data(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass with a `__torch_dispatch__`, and is neither a wrapper nor fake."""
    return bool(_C._dispatch_keys(tensor).has(_Key.Python) and _C._has_storage(tensor) and _C._data_address(tensor))


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """Safe for any module on the heap: a scripted or half-built one has none."""
    children = vars(module).get("_modules")
    return children if isinstance(children, dict) else {}


def is_built(module: torch.nn.Module) -> bool:
    """Whether its constructor got far enough for its buffers to be listed."""
    return "_buffers" in vars(module)


def is_capturing() -> bool:
    """Whether the current stream is being captured into a CUDA graph. Asking does not start the driver."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
