"""One call of a JAX program on the tape, from its arguments to its report."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tensorsan._analyses.blame import jax_advice
from tensorsan._analyses.blame.findings import Program, finding_of
from tensorsan._analyses.blame.taints import Harm, Taint, origin_key
from tensorsan._checks import hooks
from tensorsan._errors import TensorsanError
from tensorsan._frontends.jax import casts, private
from tensorsan._frontends.jax.arrays import HOST_TYPES, Held, Record, Registry, likeness, literal, value_of
from tensorsan._frontends.jax.call_sites import IGNORED, Site
from tensorsan._frontends.jax.interpreter import Interpreter
from tensorsan._frontends.jax.leaves import closure_of, floats_in, leaves_in, named_arguments, own_weights
from tensorsan._frontends.jax.recorder import Recorder
from tensorsan._report import Finding, Report
from tensorsan._trace.patterns import ignore_blocks
from tensorsan._trace.values import DATA
from tensorsan._trace.values import NAN
from tensorsan._trace.values import NEGINF
from tensorsan._trace.values import POSINF
from tensorsan._trace.values import UNCOUNTED
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.places import Place
from tensorsan._trace.values import Value
from tensorsan._trace.values import kind_names

RESULT = "result"


class Watcher:
    """`step` numbers the call, if it is one of a run's."""

    def __init__(self, ignore: Iterable[str] = (), step: int | None = None) -> None:
        self._recorder = Recorder(ignore, step or 0)
        self._interpreter = Interpreter(self._recorder)
        self._is_replay = step is not None
        self._program = Program(has_optimizer=self._is_replay, fixes=jax_advice.FIXES)
        self._registry = Registry()
        self._sites: dict[object, Site] = {}
        self._thread = threading.get_ident()
        self._arguments: Mapping[str, Any] = {}
        self._model: object = None
        self._closure: Mapping[str, Any] = {}
        self._noted = self._failed = False
        self._released: dict[object, tuple[Taint, Place]] = {}
        """For each origin, an accident that left the step, or whose test's answer did."""
        self._unused: dict[Value | None, Site] = {}
        """Accidents that the program's Python code got on the CPU, where NumPy can read them unseen."""
        self.traced = False
        """Whether any op has run."""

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
            stack.enter_context(private.intercepting(private.Interceptor(self._run, self._unseen), self._read))
            try:
                yield
            except BaseException:
                self._failed = True
                raise

    def judge_result(self, result: object) -> None:
        """The call has returned this."""
        recorder, site = self._recorder, self._here()
        when = recorder.when(site)
        with private.unobserved():
            for path, leaf in floats_in(result, RESULT):
                if not isinstance(leaf, jax.Array | jax.Ref):
                    self._judge_outsider(path, leaf, site)
                else:
                    held = self._held(leaf, site)
                    if held.record.value is None and held.record.constant is None:
                        self._note_arguments()
                        writer = ExternalWrite("code that ran out of sight", site, when, "unseen_kernel")
                        recorder.arrivals.array(held, site, writer)
                    self._release(recorder.value(held, site), f"in {path}", site)
            for path, leaf in leaves_in(result, RESULT):
                if (record := self._registry.get(leaf)) and record.value and record.value.flags:
                    # Returning an answer is no branch on it.
                    self._release(record.value, f"in {path}", site)
            if self.traced:
                self._judge_state(site)
        if not (recorder.judge.harms or self._is_replay):
            self._own_up_to_unused()

    def report(self) -> Report:
        judge = self._recorder.judge
        judge.close(0, failed=self._failed, has_optimizer=self._recorder.training.is_step)
        if self._is_replay:
            self._convict_handled()
        judge.release_absorbed(all=True)
        return judge.ledger.report(map(self._finding, judge.harms))

    def _run(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        site = self._begin()
        operands = [self._held(arg, site) for arg in args]
        results = self._interpreter.apply(primitive, params, operands, site)
        for held in operands:
            self._unused.pop(held.record.value, None)
        arrays = []
        for held in results:
            # A jitted function may return a literal or its NumPy argument, where JAX would give an array.
            if isinstance(held.array, HOST_TYPES) and _fits_a_device(held.array):
                held = Held(jax.device_put(held.array), held.record)
            if (value := held.record.value) and not value.finite:
                self._recorder.arrivals.handed_out[likeness(value)] = value
                if not site.differentiated and jax.default_backend() == "cpu":
                    self._unused[value] = site
            arrays.append(self._registry.put(held))
        return arrays if primitive.multiple_results else arrays[0]

    def _begin(self) -> Site:
        """An op is about to run."""
        self.traced = True
        self._note_arguments()
        return self._here()

    def _note_arguments(self) -> None:
        """Put off until JAX is seen at work, so that a call of PyTorch's is spared it."""
        if not self._noted:
            self._noted = True
            with private.unobserved():
                self._recorder.arrivals.expect(self._arguments, self._model, self._closure)

    def _here(self) -> Site:
        source = private.here()
        key = private.key_of(source)
        return self._sites.get(key) or self._sites.setdefault(key, Site(source))

    def _held(self, array: Any, site: Site) -> Held:
        if record := self._registry.get(array):
            return Held(array, record)
        if isinstance(array, HOST_TYPES):
            held = literal(array, site)
            given = isinstance(held.record.constant, float | complex)
            return Held(array, Record()) if given and self._recorder.arrivals.is_argument(complex(array)) else held
        held = Held(array, Record())
        self._registry.put(held)
        return held

    def _read(self, array: Any) -> None:
        record = self._registry.get(array)
        value = record and record.value
        if value and (value.taints or value.flags or self._recorder.judge.tests.open):
            self._release(value, "read by Python", self._here(), _answer(array))

    def _release(self, value: Value, how: str, site: Site, answer: bool | None = None) -> None:
        """A value leaves JAX."""
        self._recorder.judge.read(value, how, site, self._recorder.when(site), answer)
        for taint in (*value.taints, *(flag.taint for flag in value.flags)):
            if taint.reportable:
                self._released.setdefault(origin_key(taint.birth), (taint, site))

    def _convict_handled(self) -> None:
        """A step is replayed because its result is not finite. An accident that it handled may have decided that."""
        recorder = self._recorder
        compared = ((flag.taint, flag.act.place) for flag in recorder.compared.values())
        for taint, place in (*self._released.values(), *compared):
            if taint.birth.handled and not taint.birth.reported:
                value = Value(None, taint.birth.act.sample.format, (), 1, DATA)
                counts = (int(bool(taint.kinds & kind)) for kind in (NAN, POSINF, NEGINF))
                value.settle((*counts, *UNCOUNTED[3:])).taints = (taint,)  # type: ignore[arg-type]
                when = recorder.when(self._here())
                recorder.judge.require_finite(value, "test", "in a step whose result is not finite", place, when)

    def _check_failed(self, array: object, path: str) -> None:
        if isinstance(array, jax.Array) and threading.get_ident() == self._thread:
            recorder, site = self._recorder, self._here()
            with private.unobserved():
                value = recorder.value(self._held(array, site), site)
            recorder.judge.require_finite(value, "check", f"in {path}", site, recorder.when(site))

    def _unseen(self, name: str) -> None:
        site = self._begin()
        self._interpreter.leave_unchecked(name, site)
        self._recorder.arrivals.unseen = ExternalWrite(name, site, self._recorder.when(site), "unseen_kernel")

    def _judge_state(self, site: Site) -> None:
        """What the call has left behind: in its arguments, or, if it went through a gradient, anywhere."""
        judge, when = self._recorder.judge, self._recorder.when(site)
        for name, argument in self._arguments.items():
            for path, leaf in floats_in(argument, name):
                if (record := self._registry.get(leaf)) and record.value:
                    judge.state(record.value, "state", f"in {path}", site, when)
        if any(_is_trained(record.value) for record in self._registry.alive()):
            gc.collect()
            for record in self._registry.alive():
                if record.value and _is_trained(record.value):
                    judge.state(record.value, "state", "in an array that outlives the call", site, when)

    def _own_up_to_unused(self) -> None:
        for value, site in self._unused.items():
            if value and site.line and any(taint.reportable for taint in value.taints):
                self._recorder.judge.ledger.leave_unchecked(
                    f"the {kind_names(value.kinds)} in the result of {site.line.file}:{site.line.line}",
                    "no op used it, but NumPy may have, whose reads are not seen; return it to find its origin",
                )

    def _judge_outsider(self, path: str, leaf: Any, site: Site) -> None:
        """A Python number or a NumPy array among the results."""
        recorder = self._recorder
        if not self.traced or (value := value_of(leaf)).finite:
            return
        if source := recorder.arrivals.handed_out.get(likeness(value)):
            self._release(source, f"in {path}", site)
        elif not recorder.judge.harms:
            why = f"it holds {kind_names(value.kinds)} that came from NumPy or Python, whose ops are not seen"
            recorder.judge.ledger.leave_unchecked(path, why)

    def _finding(self, harm: Harm) -> Finding:
        recorder, taint = self._recorder, harm.taint
        if (birth := recorder.origin_of(taint.birth)) is not taint.birth:
            turns = tuple(turn for turn in taint.turns if turn[0].role == "passed" or not birth.kinds & NAN)
            harm = harm._replace(taint=dataclasses.replace(taint, birth=birth, turns=turns))
        if birth in recorder.arrivals.weights or birth in recorder.training.weights:
            harm = harm._replace(taint=dataclasses.replace(harm.taint, weight=recorder.arrivals.names.get(birth)))
        finding = finding_of(harm, self._program)
        origin = dataclasses.replace(
            finding.origin, module=birth.act.place.module(), tensor=recorder.arrivals.names.get(birth)
        )
        return dataclasses.replace(finding, origin=origin)


def _is_trained(value: Value | None) -> bool:
    """Whether it holds a new accident that has been through a backward pass."""
    return value is not None and any(
        taint.reportable and not taint.birth.reported and taint.last.when.phase in ("backward", "optimizer")
        for taint in value.taints
    )


def _answer(array: Any) -> bool | None:
    return bool(array) if array.dtype == np.bool_ and array.size == 1 else None


def _fits_a_device(array: Any) -> bool:
    return bool(getattr(array, "dtype", None) != jax.dtypes.float0)
