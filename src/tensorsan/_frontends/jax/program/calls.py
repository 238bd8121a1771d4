"""The calls that have been sent to a device and are yet to be judged, each with what its replay would need."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import primitives

from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.arrays import HOST_TYPES, format_of
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.leaves import is_array_type
from tensorsan._frontends.jax.program.result_check import ResultCheck, is_on_cpu
from tensorsan._frontends.jax.program.rewriting import Rewriter, Rewriting
from tensorsan._frontends.jax.program.summaries import Summary

_MOST_CALLS = 64
_MOST_BYTES = 2**26
_MOST_BYTES_ON_CPU = 2**20
"""There a wait costs next to nothing, and fresh memory costs page faults."""
_LARGE_BLOCK = 31 * 2**20
_MOST_COPIED = 2**22
"""A NumPy argument of up to this many bytes is copied, since the program may fill it anew before a replay."""


@dataclasses.dataclass(eq=False)
class Call:
    """Made before the call runs. `returned` follows it."""

    primitive: Any
    """None for compiled code whose jaxpr is not known."""
    params: Params
    args: Sequence[Any]
    summary: Summary
    rewriter: Rewriter | None
    rewriting: Rewriting
    """The one that runs. The rewriter may have a later one by the time that the call is judged."""
    source: Any
    step: int
    x64: bool = dataclasses.field(default_factory=lambda: bool(jax.enable_x64.value))
    results: Sequence[Any] = ()
    before: dict[int, Any] = dataclasses.field(default_factory=dict)
    """What each `jax.Ref` held, by its id."""
    written: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    """Each `jax.Ref` that it made or may have changed, with what that now holds."""
    from_numpy: list[Any] = dataclasses.field(default_factory=list)
    """Its floating-point NumPy arguments and its Python NaNs, which no earlier call has checked."""
    size: int = 0
    probes: Any = None
    """The further result of a call that has probes."""
    check: ResultCheck = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.args = args = list(self.args)
        others = {kind for kind in set(map(type, args)) if not is_array_type(kind)}
        for at, arg in enumerate(args) if others else ():
            if type(arg) not in others:
                continue
            if isinstance(arg, jax.Ref):
                self._note_ref(arg)
            elif isinstance(arg, np.ndarray) and arg.ndim:
                args[at] = private.canonical(np.array(arg) if arg.nbytes <= _MOST_COPIED else arg)
                self.size += arg.nbytes
                if format_of(arg.dtype):
                    self.from_numpy.append(args[at])
            elif isinstance(arg, HOST_TYPES):
                args[at] = private.canonical(arg)
                # An Inf, or a NaN that is given to one of JAX's own functions, is a bound or a filler.
                if self.summary.argument_names and arg != arg:
                    self.from_numpy.append(args[at])
        for constant in self.summary.constants if self.summary.has_effects else ():
            if isinstance(constant, jax.Ref):
                self._note_ref(constant)

    def returned(self, results: Sequence[Any], *, has_probes: bool) -> None:
        if has_probes:
            *results, self.probes = results
            if not is_on_cpu() and self.probes.is_fully_addressable:
                self.probes.copy_to_host_async()
        self.results = results
        refs = [ref for ref, _ in self.written] + [each for each in results[:1] if isinstance(each, jax.Ref)]
        self.written = [] if self.primitive and self.primitive.name == "freeze" else [(ref, ref[...]) for ref in refs]
        arrays = [*results, *(array for _, array in self.written)]
        floats = self.summary.floats.get(self.rewriting.implied) or _floats_among(arrays, self.rewriting.implied)
        # Only a jaxpr's results always have the same types.
        if self.primitive is primitives.jit_p:
            self.summary.floats[self.rewriting.implied] = floats
        checked, implied, size = floats
        self.size += size
        self.check = ResultCheck([arrays[at] for at in checked], [arrays[at] for at in implied])

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """For running it again."""
        x64 = jax.enable_x64(self.x64) if self.x64 != jax.enable_x64.value else contextlib.nullcontext()
        with x64, jax.transfer_guard("allow"):
            yield

    def _note_ref(self, ref: Any) -> None:
        self.before[id(ref)] = ref[...]
        self.written.append((ref, None))


class PendingCalls:
    """Any thread may add one. Only the thread that holds the session's lock takes them."""

    def __init__(self) -> None:
        self._calls: collections.deque[Call] = collections.deque()
        self.add, self.clear = self._calls.append, self._calls.clear
        # With no donation each step frees its old state. Once glibc has freed a block this large, it keeps such memory
        # for the next step, and does not hand it back to be faulted in again.
        np.empty(_LARGE_BLOCK, np.uint8)

    def maker_of(self, array: Any) -> Call | None:
        return next((call for call in reversed(list(self._calls)) if id(array) in map(id, call.results)), None)

    def due(self) -> Iterator[Call]:
        """Those that the device has finished, and any that must be waited for so that they hold less memory."""
        while self._calls and (self._is_full() or _is_ready(self._calls[0])):
            yield self._calls.popleft()

    def up_to(self, last: Call | None = None) -> Iterator[Call]:
        """By default, all that there are now."""
        calls = list(self._calls)
        count = len(calls) if last is None else calls.index(last) + 1 if last in calls else 0
        for _ in range(count):
            yield self._calls.popleft()

    def _is_full(self) -> bool:
        """The largest call does not count, so the device still has a step to run while an earlier one is awaited."""
        most = _MOST_BYTES_ON_CPU if is_on_cpu() else _MOST_BYTES
        sizes = [call.size for call in list(self._calls)]
        return len(sizes) > _MOST_CALLS or sum(sizes) - max(sizes) > most


def _floats_among(arrays: Sequence[Any], implied: frozenset[int]) -> tuple[list[int], list[int], int]:
    positions = [at for at, array in enumerate(arrays) if is_array_type(type(array)) and format_of(array.dtype)]
    return [at for at in positions if at not in implied], sorted(implied), sum(arrays[at].nbytes for at in positions)


def _is_ready(call: Call) -> bool:
    # Judging it will tell what is wrong with it.
    with contextlib.suppress(RuntimeError):
        return call.check.is_ready() and (call.probes is None or call.probes.is_ready())
    return True
