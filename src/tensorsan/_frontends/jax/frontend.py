"""Puts one call of a JAX program on the tape: its primitives, its reads, and what it returns or leaves behind."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tensorsan._checks import hooks
from tensorsan._errors import TensorsanError
from tensorsan._frontends.jax import casts, compiling, private, private_trace
from tensorsan._frontends.jax.arrays import (
    HOST_TYPES,
    ArrayRegistry,
    ArrayState,
    TrackedArray,
    likeness,
    literal,
    value_of,
)
from tensorsan._frontends.jax.call_sites import IGNORED, JaxPlace
from tensorsan._frontends.jax.interpreter import JaxprInterpreter, OnFailedCheck
from tensorsan._frontends.jax.leaves import closure_of, floats_in, leaves_in, named_arguments, own_weights
from tensorsan._frontends.jax.recorder import PrimitiveRecorder
from tensorsan._trace.jax_records import HostUse, LeftoverUse, PossibleGap, ResultUse
from tensorsan._trace.patterns import ignore_blocks
from tensorsan._trace.records import ExternalWrite, Use, UseKind
from tensorsan._trace.session import Session
from tensorsan._trace.values import Value, kind_names

RESULT = "result"


class JaxFrontend:
    """`step` numbers the call, if it is the replay of a step."""

    def __init__(self, session: Session, step: int | None, on_failed_check: OnFailedCheck) -> None:
        self._session = session
        self._recorder = PrimitiveRecorder(session, step or 0)
        self._external_inputs = self._recorder.external_inputs
        self._interpreter = JaxprInterpreter(self._recorder, on_failed_check)
        self._is_replay = step is not None
        self._registry = ArrayRegistry()
        self._sites: dict[object, JaxPlace] = {}
        self._thread = threading.get_ident()
        self._arguments: Mapping[str, Any] = {}
        self._model: object = None
        self._closure: Mapping[str, Any] = {}
        self._noted = False
        self._unused: dict[Value | None, JaxPlace] = {}
        """Non-finite arrays that the program's Python code got on the CPU, where NumPy can read them unseen."""
        self.traced = False
        """Whether any op has run."""
        self.failed = False
        """Whether the call has raised an error."""

    @property
    def trains(self) -> bool:
        return self._recorder.training.is_step

    @contextlib.contextmanager
    def watching(self, target: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[None]:
        """Record the ops of a block, in which `target` is called with these arguments."""
        if private.is_tracing():
            raise TensorsanError(
                "locate needs real arrays: call it outside of jit, grad and vmap, and put those inside"
            )
        self._arguments = named_arguments(target, args, kwargs)
        # In a replay they may hold what the failed step wrote.
        if not self._is_replay:
            own = own_weights(target)
            self._arguments, self._model = {**own, **self._arguments}, own.get("model")
            self._closure = closure_of(target)
        scope = functools.partial(jax.named_scope, IGNORED)
        with contextlib.ExitStack() as stack:
            stack.callback(hooks.on_failure(self._check_failed))
            ignore_blocks.scopes.append(scope)
            stack.callback(ignore_blocks.scopes.remove, scope)
            stack.enter_context(casts.marking_overflows())
            stack.enter_context(compiling.replaying(getattr(target, "__name__", "the call")))
            stack.enter_context(
                private_trace.intercepting(private_trace.Interceptor(self._run, self._unseen), self._read)
            )
            try:
                yield
            except BaseException:
                self.failed = True
                raise

    def returned(self, result: object, state: Mapping[str, Any] | None = None) -> None:
        """The call has returned this, and has put the arrays of `state` in place of others."""
        site = self._here()
        with private.unobserved():
            kept = self._emit_result(result, site)
            if self.traced:
                for leaf in (state or {}).values():
                    self._count(leaf, site)
                self._arguments = {**self._arguments, **(state or {})}
                self._emit_state(kept, site)
        if not self._is_replay:
            self._emit_unused()

    def _run(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        site = self._begin()
        operands = [self._tracked(arg, site) for arg in args]
        results = self._interpreter.apply(primitive, params, operands, site)
        for tracked in operands:
            self._unused.pop(tracked.state.value, None)
        arrays = []
        for tracked in results:
            # A jitted function may return a literal or its NumPy argument, where JAX would give an array.
            if isinstance(tracked.array, HOST_TYPES) and _fits_a_device(tracked.array):
                tracked = TrackedArray(jax.device_put(tracked.array), tracked.state)
            if tracked.state.value and not tracked.state.value.finite:
                value = self._recorder.value(tracked, site)
                self._external_inputs.handed_out[likeness(value)] = value
                if not site.differentiated and jax.default_backend() == "cpu":
                    self._unused[value] = site
            arrays.append(self._registry.put(tracked))
        return arrays if primitive.multiple_results else arrays[0]

    def _begin(self) -> JaxPlace:
        """An op is about to run."""
        self.traced = True
        self._note_arguments()
        return self._here()

    def _note_arguments(self) -> None:
        """Put off until JAX is seen at work, so that a call of PyTorch's is spared it."""
        if not self._noted:
            self._noted = True
            with private.unobserved():
                self._external_inputs.expect(self._arguments, self._model, self._closure)

    def _here(self) -> JaxPlace:
        source = private.here()
        key = private.key_of(source)
        return self._sites.get(key) or self._sites.setdefault(key, JaxPlace(source))

    def _tracked(self, array: Any, site: JaxPlace) -> TrackedArray:
        if state := self._registry.get(array):
            return TrackedArray(array, state)
        if isinstance(array, HOST_TYPES):
            tracked = literal(array, site)
            is_float = isinstance(tracked.state.constant, float | complex)
            is_data = is_float and self._external_inputs.is_argument(complex(array))
            return TrackedArray(array, ArrayState()) if is_data else tracked
        tracked = TrackedArray(array, ArrayState())
        self._registry.put(tracked)
        return tracked

    def _value_if_counted(self, array: Any) -> Value | None:
        state = self._registry.get(array)
        return state.value if state else None

    def _read(self, array: Any) -> None:
        if value := self._value_if_counted(array):
            site = self._here()
            when = self._recorder.when(site)
            self._session.emit(HostUse(UseKind.READ, [value], "read by Python", site, when, answer=_answer(array)))

    def _check_failed(self, array: object, path: str) -> None:
        if isinstance(array, jax.Array) and threading.get_ident() == self._thread:
            site = self._here()
            with private.unobserved():
                value = self._recorder.value(self._tracked(array, site), site)
            self._recorder.check_failed(value, path, site)

    def _unseen(self, name: str) -> None:
        site = self._begin()
        self._interpreter.leave_unchecked(name, site)
        self._external_inputs.unseen = ExternalWrite(name, site, self._recorder.when(site), "unseen_kernel")

    def _emit_result(self, result: object, site: JaxPlace) -> set[Value]:
        """Returns the values of the result's floating-point arrays."""
        values = set()
        for path, leaf in floats_in(result, RESULT):
            if not isinstance(leaf, jax.Array | jax.Ref):
                self._emit_host_result(path, leaf, site)
                continue
            values.add(value := self._count(leaf, site))
            self._emit_leaf(path, value, site)
        for path, leaf in leaves_in(result, RESULT):
            if (integers := self._value_if_counted(leaf)) and not integers.format:
                self._emit_leaf(path, integers, site)
        return values

    def _count(self, leaf: Any, site: JaxPlace) -> Value:
        """The value of an array that the call leaves behind, which no recorded op need have made."""
        tracked = self._tracked(leaf, site)
        if tracked.state.value is None and tracked.state.constant is None:
            self._note_arguments()
            when = self._recorder.when(site)
            writer = ExternalWrite[Value]("code that ran out of sight", site, when, "unseen_kernel")
            self._external_inputs.array(tracked, site, writer)
        return self._recorder.value(tracked, site)

    def _emit_leaf(self, path: str, value: Value, site: JaxPlace) -> None:
        """A boolean goes without its answer, since returning it is no branch on it."""
        self._session.emit(ResultUse(UseKind.READ, [value], f"in {path}", site, self._recorder.when(site)))

    def _emit_host_result(self, path: str, leaf: Any, site: JaxPlace) -> None:
        """A Python number or a NumPy array among the results."""
        if not self.traced or (value := value_of(leaf)).finite:
            return
        if source := self._external_inputs.handed_out.get(likeness(value)):
            self._emit_leaf(path, source, site)
        else:
            why = f"it holds {kind_names(value.kinds)} that came from NumPy or Python, whose ops are not seen"
            self._session.emit(PossibleGap(path, why))

    def _emit_state(self, returned: set[Value], site: JaxPlace) -> None:
        """What the call has left behind: in its arguments, or, after a bad gradient or update, anywhere."""
        when, reachable = self._recorder.when(site), set(returned)
        for name, argument in self._arguments.items():
            for path, leaf in floats_in(argument, name):
                if value := self._value_if_counted(leaf):
                    reachable.add(value)
                    self._session.emit(Use(UseKind.STATE, [value], f"in {path}", site, when, "state"))
        if self._recorder.training.went_non_finite:
            # Any other array may be garbage that only a cycle keeps alive.
            if not reachable.issuperset(self._registry.non_finite()):
                gc.collect()
            how = "in an array that outlives the call"
            self._session.emit(LeftoverUse(UseKind.STATE, self._registry.non_finite(), how, site, when, "state"))

    def _emit_unused(self) -> None:
        for value, site in self._unused.items():
            if value and site.line:
                what = f"the {kind_names(value.kinds)} in the result of {site.line.file}:{site.line.line}"
                why = "no op used it, but NumPy may have, whose reads are not seen; return it to find its origin"
                self._session.emit(PossibleGap(what, why, value))


def _answer(array: Any) -> bool | None:
    return bool(array) if array.dtype == np.bool_ and array.size == 1 else None


def _fits_a_device(array: Any) -> bool:
    return bool(getattr(array, "dtype", None) != jax.dtypes.float0)
