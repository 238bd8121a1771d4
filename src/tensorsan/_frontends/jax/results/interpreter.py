"""Runs the primitives of a jaxpr, and records them for a comparison."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tensorsan._checks.jitted import CHECK
from tensorsan._frontends.host_results.arguments import plain, plain_arguments
from tensorsan._frontends.host_results.arrays import epsilon_of
from tensorsan._frontends.host_results.recorder import HostRecorder
from tensorsan._frontends.host_results.values import HostOp, Operand, WideResults, WideRun
from tensorsan._frontends.jax import kernels, ops, private
from tensorsan._frontends.jax.arrays import ArrayState, TrackedArray
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._frontends.jax.control import JaxprWalker, Params, holds_code, layer_of
from tensorsan._frontends.jax.results import kinds
from tensorsan._frontends.jax.results.operands import Operands, to_host
from tensorsan._frontends.jax.results.training import Training
from tensorsan._trace.places import When
from tensorsan._trace.results import Flip, Kind

_UNTOLD = frozenset({"weak_type", "sharding", "out_sharding", "precision", "accuracy"})
"""Parameters that say nothing of what is computed."""


class ResultInterpreter(JaxprWalker):
    def __init__(self, host: HostRecorder, operands: Operands) -> None:
        super().__init__()
        self._host, self._operands = host, operands
        self._control["custom_linear_solve"] = self._solve
        self.training = Training(host, operands.names)
        self.repeats = False
        """Whether compiled code has already run these primitives, and printed what they print."""

    def at(self, site: JaxPlace) -> tuple[JaxPlace, When]:
        return site, When(site.phase, self.training.step)

    def apply(
        self, primitive: Any, params: Params, operands: Sequence[TrackedArray], site: JaxPlace
    ) -> list[TrackedArray]:
        self.training.reach(site)
        if not kinds.is_sampler(primitive, params):
            return super().apply(primitive, params, operands, site)
        results = kernels.run(primitive, params, [each.array for each in operands], False)
        return self._record(params["name"].lstrip("_"), Kind.RANDOM, operands, results, site)

    def leave_unchecked(self, name: str, site: JaxPlace, why: str = "only its results were recorded") -> None:
        where = f" at {site.line.file}:{site.line.line}" if site.line else ""
        self._host.writer.leave_unchecked(f"the inside of {name}{where}", why)

    def _primitive(
        self, primitive: Any, params: Params, operands: Sequence[TrackedArray], site: JaxPlace
    ) -> list[TrackedArray]:
        name, closed = primitive.name, holds_code(primitive, params)
        if name in ops.PRINTS:
            for tracked in operands:
                self._host.add_output("printed", self._operands.of(tracked, self.at(site)), self.at(site))
        if self.repeats and (name in ops.PRINTS or primitive is CHECK):
            return []
        results = kernels.run(primitive, params, [each.array for each in operands], closed)
        if name in kinds.UNCHANGED and len(results) == len(operands):
            return [self._unchanged(*each, site) for each in zip(operands, results, strict=True)]
        if not results and name not in ops.WRITES:
            return []
        if opaque := closed or name in ops.KERNELS:
            self.leave_unchecked(name, site)
        if name in kinds.ON_REFS:
            return self._on_ref(name, operands, results, site)
        kind = Kind.KERNEL if opaque else kinds.kind_of(name)
        repeatable = kind not in (Kind.KERNEL, Kind.RANDOM, Kind.UNINITIALIZED)
        run = self._wide_run(primitive, params, operands, results) if repeatable and self._host.shadows else None
        return self._record(name, kind, operands, results, site, run, params)

    def _record(
        self,
        name: str,
        kind: Kind,
        operands: Sequence[TrackedArray],
        results: Sequence[Any],
        site: JaxPlace,
        run: WideRun | None = None,
        params: Params | None = None,
    ) -> list[TrackedArray]:
        tracked = [TrackedArray(array, ArrayState()) for array in results]
        with self._host.guarding(f"JAX's {name}"):
            at, literals = self.at(site), [each.state.constant for each in operands if each.state.constant is not None]
            # A number that the program wrote stays an argument, also when it is cast.
            is_literal = bool(literals) and name in ops.KEEP_A_CONSTANT and not np.ndim(results[0])
            reals = list(map(to_host, results))
            told = {key: value for key, value in (params or {}).items() if key not in _UNTOLD}
            op = HostOp(
                name,
                Kind.MOVE if kind is Kind.VIEW and literals and operands[0].state.constant is not None else kind,
                at,
                [self._operands.of(each, at) for each in operands],
                list(reals),
                (*(_written(each) for each in operands if each.state.constant is not None), *plain_arguments(told)),
                run,
                casts=name in kinds.CASTS,
                discrete=name in kinds.DISCRETE,
                ranking=kinds.ranking_of(name, told),
                recorded=not is_literal,
            )
            for index, state in enumerate(self.training.record(op, operands, site)):
                chosen, state.constant = op.results[index], literals[0] if is_literal else None
                array = results[index] if chosen is reals[index] else _placed(chosen, results[index])
                tracked[index] = TrackedArray(array, state)
        return tracked

    def _wide_run(
        self, primitive: Any, params: Params, operands: Sequence[TrackedArray], results: Sequence[Any]
    ) -> WideRun:
        wide = self._host.wide
        assert wide is not None

        def run(shadows: Sequence[Any]) -> WideResults | None:
            given = [_for_jax(shadow, each.array) for shadow, each in zip(shadows, operands, strict=True)]
            # The bits of a wider float would mean something else.
            if primitive.name != "bitcast_convert_type":
                x64 = jax.enable_x64(True) if wide.itemsize > 4 else contextlib.nullcontext()
                with contextlib.suppress(Exception), x64:  # the primitive or the device does not take the format
                    if (found := kernels.run_wide(primitive, params, given, wide)) is not None:
                        return WideResults(list(map(_like, found, results)))
            # The op's own format still carries the shadow's operands on, which taking the real result would not.
            with contextlib.suppress(Exception):
                own = [_narrowed(shadow, each.array) for shadow, each in zip(given, operands, strict=True)]
                found = list(map(to_host, kernels.run(primitive, params, own, False)))
                dtypes = (each.dtype for each in (*own, *found) if isinstance(each, np.ndarray))
                return WideResults(found, max(map(epsilon_of, dtypes)))
            return None

        return run

    def _unchanged(self, operand: TrackedArray, result: Any, site: JaxPlace) -> TrackedArray:
        """A copy is no result of its own, so that a weight stays one when it moves to a device."""
        if operand.state.constant is None:
            self._operands.of(operand, self.at(site))
        return TrackedArray(result, operand.state)

    def _on_ref(
        self, name: str, operands: Sequence[TrackedArray], results: Sequence[Any], site: JaxPlace
    ) -> list[TrackedArray]:
        """A mutable array has no shadow."""
        tracked = self._record(name, Kind.MOVE, operands, results, site) if results else []
        if name in ops.WRITES:
            operands[0].state.known = self._record(name, Kind.MOVE, operands, [operands[0].array], site)[0].state.known
        if self._host.shadows:
            self.leave_unchecked(name, site, "a mutable array has no shadow")
        return tracked

    def _solve(self, params: Params, operands: Sequence[TrackedArray], site: JaxPlace) -> list[TrackedArray]:
        return self._call(*private.solver_of(params, operands), site)

    def _constant(self, array: Any) -> TrackedArray:
        return self._operands.track(array)

    def _layer(self, stack: TrackedArray, index: int, site: JaxPlace) -> TrackedArray:
        run = _on_host(lambda whole: whole[index, ...])
        return self._record("slice", Kind.VIEW, [stack], [layer_of(stack.array, index)], site, run, {"index": index})[0]

    def _stack(self, layers: Sequence[TrackedArray], site: JaxPlace) -> TrackedArray:
        array = jax.numpy.stack([tracked.array for tracked in layers])
        return self._record("stack", Kind.MOVE, layers, [array], site, _on_host(lambda *rows: np.stack(rows)))[0]

    def _decide(self, condition: TrackedArray, site: JaxPlace) -> Any:
        answers, known = np.asarray(condition.array), condition.state.known
        if known and known.shadows and (count := int(np.count_nonzero(known.shadows[0] != answers))):
            self._host.follow_branch(Flip("cond", *self.at(site), count, answers.size), Operand(answers, known))
        return answers


def _on_host(function: Callable[..., Any]) -> WideRun:
    return lambda shadows: WideResults([function(*shadows)])


def _written(literal: TrackedArray) -> object:
    """1e-05 reads better than the float32 that stands for it."""
    number: Any = literal.state.constant
    is_float32 = isinstance(number, float) and float(np.float32(number)) == number
    return float(str(np.float32(number))) if is_float32 else plain(number)


def _for_jax(shadow: Any, real: Any) -> Any:
    """Keys and tokens have no shadow."""
    is_plain = shadow is not None and not jax.numpy.issubdtype(jax.typeof(real).dtype, jax.dtypes.extended)
    return shadow if is_plain else real


def _narrowed(shadow: Any, real: Any) -> Any:
    return shadow.astype(jax.typeof(real).dtype) if isinstance(shadow, np.ndarray) else shadow


def _like(wide: Any, real: Any) -> Any:
    """Where float64 is on, some primitives give wider integers too."""
    array = to_host(wide)
    return array.astype(real.dtype) if array is not None and array.dtype.kind == "i" else array


def _placed(values: Any, like: Any) -> Any:
    return jax.device_put(values, like.sharding if like.committed else None)
