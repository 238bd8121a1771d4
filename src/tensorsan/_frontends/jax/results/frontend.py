"""Records what a JAX program computes, and what it takes out of JAX, as one side of a comparison."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tensorsan import _unwatched
from tensorsan._errors import TensorsanError
from tensorsan._frontends.host_results.arrays import contents
from tensorsan._frontends.host_results.recorder import COMPILED, RETURNED, HostRecorder
from tensorsan._frontends.host_results.values import Operand, Shadowed
from tensorsan._frontends.jax import kernels, private, private_trace
from tensorsan._frontends.jax.arrays import HOST_TYPES, ArrayState, TrackedArray, dtype_of
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.results import kinds
from tensorsan._frontends.jax.results.casts import cast_in_sight
from tensorsan._frontends.jax.results.interpreter import ResultInterpreter
from tensorsan._frontends.jax.results.operands import Operands, to_host
from tensorsan._frontends.jax.results.reads import watching_reads
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Kind


class JaxResults:
    def __init__(self, writer: ResultWriter) -> None:
        self._writer, self._host = writer, HostRecorder(writer, "JAX")
        self._operands = Operands(self._host)
        self._interpreter = ResultInterpreter(self._host, self._operands)
        self._training = self._interpreter.training
        self._compiles = not writer.recording.eager and not self._host.shadows
        self._sites: dict[object, JaxPlace] = {}
        self._patches = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._last_read: tuple[object, ...] = ()
        self._sees_numpy = True

    def start(self) -> None:
        """Record this thread's primitives."""
        if private.is_tracing():
            raise TensorsanError(
                "compare needs real arrays: call it outside of jit, grad and vmap, and put those inside"
            )
        patches = self._patches
        patches.enter_context(private_trace.intercepting(private_trace.Interceptor(self._run, self._unseen)))
        self._sees_numpy = patches.enter_context(watching_reads(self._read))
        patches.callback(_unwatched.watch(self._ran_out_of_sight, _only_jax))
        patches.enter_context(private_trace.wrapping_casts(functools.partial(cast_in_sight, self._compiles)))

    def stop(self) -> None:
        self._patches.close()
        self._training.finish()

    def returned(self, arrays: Sequence[tuple[str, object]]) -> list[tuple[str, object]]:
        """Record the leaves of a call's result that are JAX's. Gives back the others."""
        others = []
        with private.unobserved():
            for path, leaf in arrays:
                if isinstance(leaf, jax.Array | jax.Ref):
                    self._add_output(leaf, RETURNED + path, None)
                elif not self._host.claim(path, leaf):
                    others.append((path, leaf))
        return others

    def _run(self, primitive: Any, args: Sequence[Any], params: Params) -> Any:
        self._host.note_use()
        if not self._sees_numpy:
            self._writer.leave_unchecked("the arrays that NumPy took from JAX", "this Python hides those reads")
        site, name = self._here(), primitive.name
        self._training.reach(site)
        if "donated_invars" in params:
            params = {**params, "donated_invars": (False,) * len(args)}
        compiled = self._run_compiled(primitive, args, params, site)
        results = failure = None
        with self._lock:
            self._interpreter.repeats = compiled is not None
            try:
                results = self._interpreter.apply(primitive, params, list(map(self._operands.track, args)), site)
            except Exception as error:
                failure = error
            if results is None:
                # If the fault is the program's, JAX raises it here as it would have.
                plain = kernels.bind(primitive, params, args) if compiled is None else compiled
                self._host.failed(f"JAX's {name}", failure)
                results = [TrackedArray(array, ArrayState()) for array in plain]
            elif compiled is not None:
                results = [self._of_compiled(*each, site) for each in zip(results, compiled, strict=True)]
            arrays = [self._operands.registry.put(_on_device(tracked)) for tracked in results]
            self._training.reach(site)
        return arrays if primitive.multiple_results else arrays[0]

    def _run_compiled(self, primitive: Any, args: Sequence[Any], params: Params, site: JaxPlace) -> list[Any] | None:
        """The program gets what XLA's fused code computes, as it would if it were not watched."""
        if not self._compiles or kinds.is_sampler(primitive, params):
            return None
        count, acts = kinds.count_primitives(params)
        if acts:
            why = "it has side effects, so it ran only op by op and not as XLA compiles it"
            self._interpreter.leave_unchecked(primitive.name, site, why)
        return None if acts or count < 2 else kernels.bind(primitive, params, args)

    def _of_compiled(self, by_op: TrackedArray, array: Any, site: JaxPlace) -> TrackedArray:
        """A result of its own, if its bits are not those that the primitives gave one by one."""
        with self._host.guarding("JAX's compiled code"):
            real, at = to_host(array), self._interpreter.at(site)
            own = self._operands.of(by_op, at)
            if real is not None and (self._writer.recording.kernels or contents(real) != contents(own.real)):
                parents = [own.known.result] if own.known.result >= 0 else []
                known = Shadowed(self._host.add(COMPILED, Kind.KERNEL, at, parents, real), at=at)
                self._training.replace(own.known, Operand(real, known))
                return TrackedArray(array, ArrayState(known=known, gradient=by_op.state.gradient))
        return TrackedArray(array, by_op.state)

    def _here(self) -> JaxPlace:
        source = private.here()
        key = private.key_of(source)
        return self._sites.get(key) or self._sites.setdefault(key, JaxPlace(source))

    def _read(self, array: Any, how: str) -> None:
        if private_trace.is_intercepted():
            self._training.end_step()
        if self._training.has_ended:
            return
        # The arguments of a callback are arrays that no primitive made.
        if not array.is_deleted() and (self._operands.registry.get(array) or private_trace.is_intercepted()):
            with private.unobserved():
                self._add_output(array, how, self._here())

    def _add_output(self, array: Any, how: str, site: JaxPlace | None) -> None:
        """Without a site, it has that of the op which made it."""
        with self._host.guarding("a value that left JAX"):
            tracked = self._operands.track(array)
            at = self._interpreter.at(site or self._here())
            value = self._operands.of(tracked, at)
            # One statement may read an array twice, as `print` does for its shape and its values.
            if value.real is None or (site and self._last_read == (value.known, site)):
                return
            self._last_read = value.known, site
            self._host.add_output(how, value, at if site else value.known.at or at)

    def _unseen(self, name: str) -> None:
        self._interpreter.leave_unchecked(name, self._here())

    def _ran_out_of_sight(self, _: str) -> None:
        why = "it ran in another thread, was compiled ahead of time, or ran under ensure_compile_time_eval"
        self._writer.leave_unchecked("some of what JAX computed", why)


def _only_jax(module: str, install: Callable[[Any], None]) -> Callable[[], None]:
    if module == "jax":
        install(jax)
    return lambda: None


def _on_device(tracked: TrackedArray) -> TrackedArray:
    """A jitted function may return a literal or its NumPy argument, where JAX would give an array."""
    if isinstance(tracked.array, HOST_TYPES) and dtype_of(tracked.array) != jax.dtypes.float0:
        return TrackedArray(jax.device_put(tracked.array), tracked.state)
    return tracked
