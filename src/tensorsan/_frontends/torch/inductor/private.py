"""Every use of Inductor's private API. tests/pytorch/test_compiled.py fails when PyTorch moves one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _python_dispatch

_C: Any = torch._C

CALL = "torch._inductor.output_code", "CompiledFxGraph.__call__"
COMPILER, COMPILE_FUNCTION, COMPILE_GRAPH = "torch._inductor.compile_fx", "compile_fx", "_compile_fx_inner"
CONFIG = "torch._inductor.config"
GRAPH_TREES, MAKE_GRAPHS = "torch._inductor.cudagraph_trees", "cudagraphify_impl"
GRAPH_RUN = "torch._inductor.cudagraph_trees", "CUDAGraphTreeManager.run"
COPY_INPUTS = "torch._inductor.cudagraph_trees", "CUDAGraphNode._copy_inputs_and_remove_from_src"


class Artifacts(NamedTuple):
    """What Inductor keeps of a compilation. All of it is in its cache too, so a cache hit has it."""

    wrapper: str
    """The generated Python module that allocates buffers and launches kernels."""
    graph: str
    """The printed FX graph that was lowered, with a source line above each group of nodes."""
    stacks: list[tuple[int, str]]
    """Lines of the wrapper, each with the printed stack of one node that is computed from there on."""
    constants: dict[str, Tensor]
    mutated: list[int]
    backward: bool
    differentiated: bool


def artifacts_of(compiled: Any) -> Artifacts:
    backward = bool(compiled.fx_kwargs.get("is_backward"))
    return Artifacts(
        compiled.source_code,
        compiled.inductor_post_grad_graph_str,
        [(line, stack) for line, stack in compiled.cache_linemap or () if stack],
        compiled.constants or {},
        list(compiled.mutated_input_idxs),
        backward,
        not (backward or compiled.fx_kwargs.get("is_inference")),
    )


def has_python_wrapper(compiled: Any) -> bool:
    return not (compiled.fx_kwargs.get("cpp_wrapper") or compiled.fx_kwargs.get("fx_wrapper"))


def namespaces_of(compiled: Any) -> list[dict[str, Any]]:
    """The globals of the wrapper. A cache hit loads the same module once more."""
    if runner := getattr(compiled, "compiled_fn_runner", None):
        return [type(runner).call.__globals__]
    if (names := getattr(compiled.current_callable, "__globals__", {})).get("key") == compiled.cache_key:
        return [names]
    modules = sys.modules["torch._inductor.codecache"].PyCodeCache.modules
    return [vars(module) for module in modules if module.key == compiled.cache_key]


def copied_inputs(node: Any, targets: Sequence[Any], sources: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
    return [(targets[at], sources[at]) for at in node.non_static_input_idx if isinstance(sources[at], Tensor)]


def without_autograd_cache() -> Any:
    return sys.modules["torch._functorch.config"].patch(enable_autograd_cache=False)


def calls_a_graph(code: CodeType) -> bool:
    """Whether this is a user's function as Dynamo has rewritten it."""
    return any(name.startswith("__compiled_fn") for name in code.co_names)


def is_overload(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload)


def version_of(tensor: Tensor) -> int:
    """It rises with each write. An inference tensor has none."""
    return -1 if tensor.is_inference() else int(tensor._version)


@contextlib.contextmanager
def as_at_top_level() -> Iterator[None]:
    """Let ops dispatch as in a new thread, although this is inside an op, a mode or an autocast block."""
    keys, key_set = _C.DispatchKey, _C.DispatchKeySet
    included = key_set(keys.BackendSelect) | key_set(keys.ADInplaceOrView)
    excluded = key_set(keys.AutocastCPU) | key_set(keys.AutocastCUDA)
    with (
        _python_dispatch._disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        _C._ForceDispatchKeyGuard(included, excluded),
    ):
        yield
