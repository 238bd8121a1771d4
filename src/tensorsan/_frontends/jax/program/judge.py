"""Puts a finished call on the tape: not at all if it is finite, else by a replay or as an earlier replay went."""

from __future__ import annotations

import cmath
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol

from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.arrays import (
    HOST_TYPES,
    ArrayRegistry,
    ArrayState,
    TrackedArray,
    basis_of,
    dtype_of,
    format_of,
    literal,
    value_of,
)
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.compiling import replaying
from tensorsan._frontends.jax.program.calls import Call
from tensorsan._frontends.jax.program.codes import Reading
from tensorsan._frontends.jax.program.precedents import Outcome, Precedents
from tensorsan._frontends.jax.program.replay import ExplainedError, NotRepeatableError, ReplayInterpreter
from tensorsan._frontends.jax.program.summaries import Summary
from tensorsan._frontends.jax.recorder import PrimitiveRecorder
from tensorsan._trace.jax_records import Origins, Reentry
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.thresholds import SKIPS_OF_A_COLLAPSE
from tensorsan._trace.values import DATA, MASKS, NAN, NUMBERS, Value

_FEW_ARRAYS = 8
_FEW_PRIMITIVES = 40
_CALLS_FOR_A_RARE_ONE = 16
_MOST_SITES = 4096
_ONLY_COMPILED = "run op by op, the call does not give it; only XLA's code fails, or a NumPy argument has since changed"

_ENDED_EARLY = "it handles a NaN or an Inf in a long loop, and only the first iterations were replayed"


class Blame(Protocol):
    def origins_of(self, value: Value) -> Origins: ...

    def has_findings(self) -> bool: ...

    def is_wrong_choice(self, value: Value) -> bool: ...


class CallJudge:
    """With `replays_all`, finite calls are replayed too."""

    def __init__(self, recorder: PrimitiveRecorder, blame: Blame, replays_all: bool) -> None:
        self._recorder, self._replays_all = recorder, replays_all
        self._origins_of, self._has_findings = blame.origins_of, blame.has_findings
        self._interpreter = ReplayInterpreter(recorder, self.tracked, blame.is_wrong_choice)
        self._sites: dict[object, JaxPlace] = {}
        self._precedents = weakref.WeakKeyDictionary[object, tuple[Precedents, Precedents]]()
        self._registry = ArrayRegistry()
        self.followed = ArrayRegistry()
        """The arrays that hold a NaN or an Inf, or that were worked out from one."""

    def site(self, source: Any) -> JaxPlace:
        if len(self._sites) > _MOST_SITES:
            self._sites.clear()
        key = private.key_of(source)
        return self._sites.get(key) or self._sites.setdefault(key, JaxPlace(source))

    def tracked(self, array: Any, site: JaxPlace) -> TrackedArray:
        if state := self._registry.get(array):
            return TrackedArray(array, state)
        if isinstance(array, HOST_TYPES):
            tracked = literal(array, site)
            number = tracked.state.constant
            is_data = isinstance(number, float | complex) and self._recorder.external_inputs.is_argument(number)
            return TrackedArray(array, ArrayState()) if is_data else tracked
        self._registry.put(tracked := TrackedArray(array, ArrayState()))
        return tracked

    def judge(self, call: Call) -> None:
        reading = Reading() if call.probes is None else Reading.of(call.probes, call.rewriting.probes)
        bad, given = call.check.bad_values(bool(reading.hits)), self._given(call)
        call.summary.calls += 1
        dropped = call.summary.dropped_steps
        if dropped and not dropped.needs_replay(call.args, call.results):
            dropped = None
        if not (bad or given or reading.hits or dropped or self._replays_all):
            self._pass_on(call)
            return
        site = self.site(call.source)
        made = [*((array, array) for array in call.results), *call.written]
        values = [bad.get(id(array)) for _, array in made]
        inputs = tuple((at, self._key_of(each)) for at, each in given.items())
        key = site, inputs, self._key_of_results(values, reading)
        precedents, earlier = self._precedents_of(call), None
        if not dropped and key in precedents and (latest := precedents.latest(call, reading)):
            reading, key = latest, (site, inputs, self._key_of_results(values, latest))
            earlier = precedents.nearest(key, reading)
        if earlier is not None:
            states = {at: self._like(state, values[at]) for at, state in earlier.items()}
            self._pass_on(call)
        else:
            before = self._recorder.training.bad_gradients
            only_probes = not (bad or given or dropped or self._replays_all)
            replay = functools.partial(self._replay, call, site, [array for _, array in made], values, only_probes)
            states = self._explain(call, key, given, reading, replay)
            if dropped:
                dropped.replayed(had_bad_gradients=self._recorder.training.bad_gradients > before)
        for at, state in states.items():
            self._registry.put(tracked := TrackedArray(made[at][0], state))
            if self._is_followed(state):
                self.followed.put(tracked)
            else:
                self.followed.drop(tracked.array)
        for each in given.values():
            if isinstance(each, ArrayState):
                each.used = True

    def follow_shards(self, array: Any, shards: Iterable[Any]) -> None:
        """A shard is an array that no primitive made. Its bad values are those of the whole."""
        if (state := self.followed.get(array)) is None:
            return
        for shard in shards:
            if not (self.followed.get(shard) or (value := value_of(shard)).finite):
                self._registry.put(tracked := TrackedArray(shard, self._like(state, value)))
                self.followed.put(tracked)

    def _given(self, call: Call) -> dict[int, ArrayState | Value]:
        """By position, the operands that are not finite or were worked out from such."""
        given: dict[int, ArrayState | Value] = {}
        if self.followed:
            operands = enumerate((*call.args, *call.summary.constants))
            given = {at: state for at, array in operands if (state := self.followed.get(array))}
        for at, value in enumerate((*call.summary.bad_constants, *map(value_of, call.from_numpy))):
            if not value.finite:
                given[-1 - at] = value
        return given

    def _explain(
        self,
        call: Call,
        key: Hashable,
        given: dict[int, ArrayState | Value],
        reading: Reading,
        replay: Callable[[Reading], list[ArrayState] | None],
    ) -> Outcome:
        """Replay the call, and keep that as a precedent. Returns the states of its results."""
        replayed, interpreter = replay(reading), self._interpreter
        call.summary.calls_with_bad_layers += interpreter.has_bad_layers
        is_rare = interpreter.has_bad_layers and _has_bad_layers_rarely(call.summary) and not self._has_findings()
        precedents = self._precedents_of(call, is_rare)
        # The iterations that a replay left out may hold an accident that only new probes can see.
        while replayed is None:
            precedents.add(call, key, reading, {}, {} if self._has_findings() else interpreter.seen)
            if (latest := precedents.latest(call, reading)) is None:
                interpreter.leave_unchecked(call.summary.name, self.site(call.source), _ENDED_EARLY)
            if latest is None or precedents.nearest(key, latest) is not None:
                return {}
            replayed = replay(reading := latest)
        states = dict(enumerate(replayed))
        followed = {at: state for at, state in states.items() if self._is_followed(state)}
        if not is_rare and self._will_repeat(call, given, followed.values()):
            # After a finding, much of the program may be NaN.
            precedents.add(call, key, reading, followed, {} if self._has_findings() else interpreter.seen)
        return states

    def _precedents_of(self, call: Call, is_rare: bool = False) -> Precedents:
        # Loops of two lengths have one summary, but each has its own probes.
        function = call.rewriter or call.summary
        if function not in self._precedents:
            self._precedents[function] = Precedents(is_rare=False), Precedents(is_rare=True)
        return self._precedents[function][is_rare]

    def _key_of(self, given: ArrayState | Value) -> Hashable:
        if isinstance(given, Value):
            return given.kinds
        if given.constant is not None:
            return str(given.constant), given.written_at
        return given.value and (given.value.kinds, self._origins_of(given.value))

    def _key_of_results(self, values: Sequence[Value | None], reading: Reading) -> Hashable:
        """Padding has another size in each batch. Counts matter only if an accident may be among its values."""
        bad = [(at, value) for at, value in enumerate(values) if value]
        counts = [(each.counts.nan, each.counts.posinf) for _, each in bad if reading.hits or self._has_findings()]
        return *((at, each.kinds, each.bad == each.size) for at, each in bad), *counts

    def _replay(
        self,
        call: Call,
        site: JaxPlace,
        arrays: Sequence[Any],
        values: Sequence[Value | None],
        only_probes: bool,
        reading: Reading,
    ) -> list[ArrayState] | None:
        """None if it ended early."""
        recorder, summary = self._recorder, call.summary
        named = zip(summary.argument_names, call.args, strict=False)
        recorder.begin_call(call.step, {name: arg for name, arg in named if not self.followed.get(arg)})
        try:
            with call.settings(), replaying(summary.name):
                replayed = self._interpreter.replay(call, site, reading, may_end_early=only_probes)
        except ExplainedError:
            self._pass_on(call)
            return None
        except Exception as error:
            why = error if isinstance(error, NotRepeatableError) else f"{type(error).__name__}: {error}"
            self._interpreter.leave_unchecked(summary.name, site, f"it could not be replayed: {why}")
            operands = [self.tracked(each, site) for each in call.args if self.followed.get(each)]
            return [each.state for each in recorder.record(summary.name, {}, operands, arrays, site, opaque=True)]
        return [self._adopt(*each, call, site) for each in zip(replayed, arrays, values, strict=True)]

    def _adopt(self, replayed: TrackedArray, array: Any, real: Value | None, call: Call, site: JaxPlace) -> ArrayState:
        """The state of a compiled result. XLA rounds less often than a replay does, so the two may differ."""
        state = replayed.state
        if state.constant is not None and (real is None) == cmath.isfinite(state.constant):
            return dataclasses.replace(state)
        if real is None:
            is_finite = state.value is not None and state.value.finite
            return dataclasses.replace(state) if is_finite else ArrayState(learned=state.learned)
        value = self._recorder.value(replayed, site)
        if (value.counts.nan, value.counts.posinf, value.counts.neginf) == real.counts[:3]:
            return dataclasses.replace(state, used=False)
        if not real.kinds & ~value.kinds or (value.kinds and self._origins_of(value).accidents):
            return self._like(state, real)
        when, made = self._recorder.when(site), TrackedArray(array, ArrayState())
        name = f"the compiled {call.summary.name}"
        writer = ExternalWrite[Value](name, site, when, "unseen_kernel", uncertain=_ONLY_COMPILED)
        self._recorder.external_inputs.written(made, site, writer)
        return made.state

    def _like(self, earlier: ArrayState, real: Value | None) -> ArrayState:
        """The state of a result whose bad values came about as those of an earlier one did."""
        if real is None or earlier.value is None or earlier.constant is not None:
            return dataclasses.replace(earlier, used=False)
        value = Value(real.format, real.shape, real.size, earlier.value.basis, real.counts, earlier.value.place)
        self._recorder.session.emit(Reentry(value, earlier.value))
        return dataclasses.replace(earlier, value=value, layers=None, used=False)

    def _will_repeat(self, call: Call, given: dict[int, ArrayState | Value], states: Iterable[ArrayState]) -> bool:
        """Whether a call that looks the same can be spared its replay. A new accident has to be followed anew."""
        summary = call.summary
        is_quick = summary.primitives <= _FEW_PRIMITIVES and not summary.loops
        values = [state.value for state in states if state.value]
        if self._replays_all or summary.primitives == 1:
            return False
        # For one of JAX's own small functions, a replay costs less than compiling probes.
        if is_quick and not summary.argument_names and any(each.kinds & NAN for each in values):
            return False
        inputs = [each.value for each in given.values() if isinstance(each, ArrayState) and each.value]
        known = {birth for value in inputs for birth in self._origins_of(value).accidents}
        # What becomes of an accident that goes in depends on the numbers that it meets.
        if known and is_quick:
            return False
        # A count of NaNs, or a filter's booleans, may come with every step. They keep the origin that they first had.
        if not (is_quick or summary.dropped_steps):
            values = [value for value in values if not value.finite]
        return all(known.issuperset(self._origins_of(value).accidents) for value in values)

    def _is_followed(self, state: ArrayState) -> bool:
        if state.constant is not None:
            return not cmath.isfinite(state.constant)
        return state.value is not None and (not state.value.finite or any(self._origins_of(state.value)))

    def _pass_on(self, call: Call) -> None:
        """Note what a finite result was computed from, which tells a mask from data and a model's output from both."""
        for ref, _ in call.written:
            self._registry.drop(ref)
            self.followed.drop(ref)
        summary = call.summary
        if len(call.results) > _FEW_ARRAYS:
            return
        learned, basis = summary.has_layers or summary.differentiates, DATA
        if len(call.args) + len(summary.constants) <= _FEW_ARRAYS:
            states = [(each, self._registry.get(each)) for each in (*call.args, *summary.constants)]
            learned |= any(state and state.learned for _, state in states)
            basis = DATA if summary.is_random else min((_basis(*each) for each in states), default=MASKS)
            basis = min(basis, NUMBERS) if summary.name == "iota" else basis
        if learned or basis != DATA:
            for array in call.results:
                # `device_put` may give back its operand.
                if format_of(dtype_of(array)) and not self._registry.get(array):
                    self._registry.put(TrackedArray(array, ArrayState(learned=learned, basis=basis)))


def _has_bad_layers_rarely(summary: Summary) -> bool:
    """Behind a layer nearly every op would need a probe. A few replays cost less, as for a loss scaler's skips."""
    few = SKIPS_OF_A_COLLAPSE if summary.dropped_steps else 1
    return summary.calls_with_bad_layers <= max(few, summary.calls // _CALLS_FOR_A_RARE_ONE)


def _basis(array: Any, state: ArrayState | None) -> int:
    if (state and state.constant is not None) or (isinstance(array, HOST_TYPES) and not getattr(array, "ndim", 0)):
        return MASKS
    if state and state.value:
        return state.value.basis
    return basis_of(array) if state is None or state.basis is None else state.basis
