"""Puts tensors on the tape as results, each with the results that it was computed from."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tensorsan._frontends.torch.call_sites import Site
from tensorsan._frontends.torch.names import dotted
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.private import base_of, raw_stream
from tensorsan._frontends.torch.results.formats import epsilon_of, epsilon_of_op, name_of
from tensorsan._frontends.torch.results.memory import Memories, Memory, fills_storage, is_plain, layout_of
from tensorsan._frontends.torch.results.shadows import Shadows
from tensorsan._trace.output_values import on_host
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Array, Kind, Result

_PLAIN_ARGUMENTS = {int, float, bool, str}
_UNWRITTEN = -2
_new_result = Result._make


class Dataflow:
    def __init__(self, writer: ResultWriter, memories: Memories, shadows: Shadows | None) -> None:
        self._writer, self._memories, self._shadows = writer, memories, shadows
        self._results, self._close = writer.tape.results, writer.recording.close
        self._sketch = writer.sketcher.add_strided
        self._rounded = dict(writer.recording.rounded)
        self._lock = threading.RLock()

    def read(self, tensor: Tensor, at: At) -> int:
        """The result that a tensor holds. One that no op has written goes on the tape as an input."""
        memory = self._memories.of(tensor)
        found = memory.result
        if found < 0 or self._close:
            found = self._find(memory, tensor, at)
        if isinstance(tensor, Parameter) and not memory.is_weight:
            memory.is_weight = True
            self._writer.tape.weights[found] = _name_in_module(tensor, at[0]) or ""
        return found

    def write(
        self, tensor: Tensor, op: str, kind: Kind, at: At, parents: tuple[int, ...], arguments: tuple[object, ...] = ()
    ) -> int:
        memory = self._memories.of(tensor)
        if memory.result >= 0 and memory.result not in parents and not fills_storage(tensor):
            # What lies beside the written part is still the earlier result's.
            parents = (*parents, memory.result)
        found = memory.result = self.add(tensor, op, kind, at, parents, arguments)
        memory.views = {layout_of(tensor): found} if self._close else None
        memory.writes += 1
        return found

    def allocated(self, tensor: Tensor) -> None:
        memory = self._memories.of(tensor)
        memory.result, memory.views, memory.is_old = _UNWRITTEN, None, False

    def viewed(self, source: Tensor, views: Sequence[Any], op: str, at: At, arguments: tuple[object, ...]) -> None:
        memory = self._memories.of(source)
        if memory.result == _UNWRITTEN:
            return
        parent = self.read(source, at)
        if memory.views is None:
            return
        for view in filter(is_plain, views):
            if (layout := layout_of(view)) in memory.views:
                continue
            is_new = self._close and 0 not in _moving_strides(view) and not self._is_reshape(source, view)
            memory.views[layout] = self.add(view, op, Kind.VIEW, at, (parent,), arguments) if is_new else parent

    def is_input(self, tensor: Tensor) -> bool:
        return self._memories.of(tensor).result == -1

    def is_unwritten(self, tensor: Tensor) -> bool:
        return self._memories.of(tensor).result == _UNWRITTEN

    def add(
        self, tensor: Tensor, op: str, kind: Kind, at: At, parents: tuple[int, ...], arguments: tuple[object, ...] = ()
    ) -> int:
        dtype = tensor.dtype
        name = name_of(dtype)
        if self._shadows is not None:
            with self._lock:
                if kind is not Kind.INPUT and self._writer.substitutes.is_due():
                    self._substitute(tensor.detach(), self._shadows)
                wide = self._shadows.wide_of(tensor)
                tensor = tensor.dequantize() if tensor.is_quantized else tensor
                epsilon = epsilon_of_op(op.rpartition(".")[2], tensor)
                return self._writer.add(
                    op, kind, at, parents, tensor.detach(), wide, dtype=name, epsilon=epsilon, arguments=arguments
                )
        device, shape = tensor.get_device(), tuple(tensor.shape)
        stream = raw_stream(device) if device >= 0 else 0
        epsilon = epsilon_of_op(op[5:], tensor) if dtype is torch.float32 else epsilon_of(dtype)
        slot = self._sketch(tensor.data_ptr(), name, shape, tensor.stride(), device, stream)
        with self._lock:
            self._results.append(_new_result((op, kind, *at, parents, shape, name, arguments, epsilon, slot, slot)))
            return len(self._results) - 1

    def restore_unpacked(self, codes: Tensor, at: At) -> None:
        """Give their shadow what rounding took from them, before or in this run, if that is known."""
        unrounding, sketcher = self._writer.unrounding, self._writer.sketcher
        assert unrounding and self._shadows
        result = self.read(codes, at)
        loaded = unrounding.remainders_of(int(sketcher.get(self._results[result].sketch)["fingerprint"]))
        if (lost := unrounding.recall(on_host(codes)) if loaded is None else loaded) is not None:
            exact = _restore(codes, lost, self._shadows)
            unrounding.note_codes(result, None if loaded is None else sketcher.add(exact))

    def _substitute(self, tensor: Tensor, shadows: Shadows) -> None:
        """Put the other run's values in a tensor and its shadow."""
        memory = self._memories.of(tensor)
        if memory.is_old and not memory.writes:
            return
        if tensor.is_quantized:
            if tensor.qscheme() is torch.per_tensor_affine and (found := self._theirs(tensor.dequantize())) is not None:
                tensor.copy_(
                    torch.quantize_per_tensor(found.float(), tensor.q_scale(), tensor.q_zero_point(), tensor.dtype)
                )
        elif tensor.is_floating_point() and (found := self._theirs(wide := shadows.writable(tensor)[0])) is not None:
            wide.copy_(found)
            tensor.copy_(found)

    def _theirs(self, values: Tensor) -> Tensor | None:
        found = self._writer.substitutes.in_place_of(values)
        return None if found is None else torch.from_numpy(found).to(values.device)

    def _find(self, memory: Memory, tensor: Tensor, at: At) -> int:
        if memory.result == _UNWRITTEN:
            return self.write(tensor, "uninitialized memory", Kind.UNINITIALIZED, at, ())
        if memory.result == -1 and not self._close and is_plain(base := base_of(tensor)) and fills_storage(base):
            # The native hook sees no views, so a transposed weight is the first that it sees of the weight.
            tensor = base
        views = memory.views = memory.views or {}
        if (found := views.get(layout := layout_of(tensor))) is not None:
            return found
        if memory.result >= 0:
            found = self.add(tensor, "aten.alias", Kind.VIEW, at, (memory.result,))
        else:
            # Several inputs may lie in one storage, as the weights of one file do.
            self._start_as_the_other_program_does(tensor)
            found = self.add(tensor, "input", Kind.INPUT, at, ())
            if (name := _name_in_module(tensor, at[0])) is not None:
                self._writer.tape.weights[found] = name
            if not self._close and fills_storage(tensor):
                memory.result = found
        views[layout] = found
        return found

    def _start_as_the_other_program_does(self, tensor: Tensor) -> None:
        # What a norm saves for its backward pass looks like an input, but was computed, and has its shadow.
        unrounding, sketcher, shadows = self._writer.unrounding, self._writer.sketcher, self._shadows
        if not ((self._rounded or unrounding) and shadows) or tensor.is_quantized:
            return
        fingerprint = int(sketcher.get(sketcher.add(real := tensor.detach()))["fingerprint"])
        if unrounding and (lost := unrounding.remainders_of(fingerprint)) is not None:
            _restore(real, lost, shadows)
        elif (dtype := self._rounded.get(fingerprint)) and shadows.wide_of(tensor) is None:
            shadows.writable(tensor)[0].copy_(real.to(getattr(torch, dtype)))

    def _is_reshape(self, source: Tensor, view: Tensor) -> bool:
        """Whether the view has the same elements in the same order, and in rows of the same length."""
        if view.dtype is not source.dtype or view.numel() != source.numel() or view.shape[-1:] != source.shape[-1:]:
            return False
        return _runs(view) == _runs(source)


def plain_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[object, ...]:
    """An op's numbers, flags and axes, in order."""
    found: list[object] = []
    for item in (*args, *kwargs.values()) if kwargs else args:
        kind = type(item)
        if kind in _PLAIN_ARGUMENTS:
            found.append(item)
        elif kind is list and item and type(item[0]) in _PLAIN_ARGUMENTS:
            found.append(tuple(item))
    return tuple(found)


def _restore(codes: Tensor, remainders: Array, shadows: Shadows) -> Tensor:
    exact = codes.double() + torch.from_numpy(remainders).to(codes.device).reshape(codes.shape)
    shadows.writable(codes, torch.float64)[0].copy_(exact)
    return exact


def _moving_strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _runs(tensor: Tensor) -> list[tuple[int, int]]:
    """Its sizes and strides, with the axes that continue each other joined."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    return runs


def _name_in_module(tensor: Tensor, site: Site) -> str | None:
    """Its name, if it is a weight or buffer of the running module."""
    scope = site.scope.innermost_module
    if scope is None or scope.name is None or (module := scope.module()) is None:
        return None
    own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return next((dotted(scope.name.path, name) for name, each in own if each is tensor), None)
