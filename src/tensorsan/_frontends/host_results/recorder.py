"""Puts inputs, ops and outputs on the tape of a comparison, with their shadows."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorsan._frontends.host_results.arrays import contents, epsilon_of, format_of, largest, numbers_of
from tensorsan._frontends.host_results.choices import centred, margin_of
from tensorsan._frontends.host_results.memory import ShadowMemory
from tensorsan._frontends.host_results.shadows import ShadowRunner, Shadows, described
from tensorsan._frontends.host_results.values import HostOp, Operand, Shadowed
from tensorsan._trace.places import Place, When
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Array, EndOfRecording, Flip, Kind, Output
from tensorsan._trace.unrounding import ROUNDINGS

At = tuple[Place, When]

RETURNED = "returned"
COMPILED = "compiled code"
"""The op of a result of a whole, optimized graph. Its parent is what the ops gave one by one."""
_LONGEST_SHAPE = 8
_BYTE_STEP = 1 / 127


class HostRecorder:
    def __init__(self, writer: ResultWriter, framework: str) -> None:
        self.writer, self._framework = writer, framework
        shadow = writer.recording.shadow
        self.wide = np.dtype(shadow) if shadow in ("float32", "float64") else None
        self.shadows = None if self.wide is None else ShadowRunner(writer, self.wide)
        self._memory = ShadowMemory(writer.tape)
        self._rounded = dict(writer.recording.rounded)
        self._given_out: dict[Hashable, Output] = {}
        self._aliases: dict[Hashable, Hashable] = {}

    def note_use(self) -> None:
        """The framework computes."""
        if self.writer.recording.shadow and self.wide is None:
            why = f"only PyTorch can be compared against {self.writer.recording.shadow}"
            self.writer.leave_unchecked(f"what {self._framework} computed", why)

    @contextlib.contextmanager
    def guarding(self, what: str) -> Iterator[None]:
        """A fault in this block is the recorder's own, and must not reach the program."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self.failed(what, error)

    def failed(self, what: str, error: Exception | None) -> None:
        reason = str(error).partition("\n")[0][:200]
        if isinstance(error, MemoryError) and self.shadows:
            self.writer.tape.failure = f"the {self.wide} shadow does not fit in memory: {reason}"
            raise EndOfRecording
        self.writer.leave_unchecked(what, f"tensorsan failed to record it ({type(error).__name__}: {reason})")

    def add_input(self, name: str, real: Any, at: At, weight: str | None = None) -> Shadowed:
        known = Shadowed(at=at)
        with self.guarding(f"an input of {self._framework}"):
            known.shadows = self._started_as_elsewhere(real)
            known.result = self.add(name, Kind.INPUT, at, (), real, known.shadows)
            if weight is not None and known.result >= 0:
                self.writer.tape.weights[known.result] = weight
        return known

    def add_op(self, op: HostOp) -> list[Shadowed]:
        """Returns what is known of each of its results."""
        known = [Shadowed(at=op.at) for _ in op.results]
        with self.guarding(f"{self._framework}'s {op.name}"):
            found = self._shadows_of(op)
            parents = op.parents or [each.known.result for each in op.operands if each.known.result >= 0]
            for index, (each, shadows) in enumerate(zip(known, found.of_results, strict=True)):
                if op.recorded and self.writer.substitutes.is_due():
                    shadows = self._substitute(op, index, shadows)
                real = op.results[index]
                if shadows:
                    each.shadows = shadows
                    self._memory.hold(each)
                if op.recorded and real is not None:
                    each.result = self._add_result(op, parents, real, shadows, found)
            if found.flipped and not self.writer.recording.close:
                self._add_scores(op)
        return known

    def add(
        self,
        name: str,
        kind: Kind,
        at: At,
        parents: Sequence[int],
        real: Any,
        shadows: Sequence[Array] = (),
        arguments: tuple[object, ...] = (),
    ) -> int:
        dtype, wide = np.asarray(real).dtype, numbers_of(shadows[0]) if shadows else None
        return self.writer.add(
            name,
            kind,
            at,
            parents,
            numbers_of(real),
            wide,
            dtype=dtype.name,
            epsilon=epsilon_of(dtype),
            arguments=arguments,
        )

    def add_output(self, how: str, value: Operand, at: At) -> None:
        """A value leaves the framework."""
        with self.guarding(f"a value that left {self._framework}"):
            real, shadows = numbers_of(value.real), list(map(numbers_of, value.known.shadows))
            dtype = np.asarray(value.real).dtype.name
            self.writer.add_output("value", how, value.known.result, at, real, shadows, dtype=dtype)
            self._given_out[contents(real)] = self.writer.tape.outputs[-1]

    def alias(self, given: Array, recorded: Array) -> None:
        """The program gets this array for the one that is about to be recorded."""
        self._aliases[contents(given)] = contents(recorded)

    def follow_branch(self, flip: Flip, condition: Operand) -> None:
        """The shadow goes the program's way although its own condition differs, so the verdict must cover that."""
        self.writer.tape.flips.append(flip)
        self.add_output("tested", condition, (flip.place, flip.when))

    def claim(self, path: str, leaf: object) -> bool:
        """Whether a returned leaf is a copy of a value that has left. That output is then named after it."""
        if not self._given_out or not isinstance(leaf, np.ndarray | np.generic | int | float | complex):
            return False
        key = contents(numbers_of(leaf))
        if (output := self._given_out.get(self._aliases.get(key, key))) is None:
            return False
        outputs = self.writer.tape.outputs
        outputs[:] = [each for each in outputs if each is not output]
        outputs.append(output._replace(how=RETURNED + path))
        return True

    def _started_as_elsewhere(self, real: Any) -> tuple[Array, ...]:
        """The shadow of an input starts from the other program's values, which are narrower or are not quantized."""
        unrounding = self.writer.unrounding
        if not ((self._rounded or unrounding) and self.shadows and isinstance(real, np.ndarray | np.generic)):
            return ()
        fingerprint = self._fingerprint(real)
        if unrounding and (lost := unrounding.remainders_of(fingerprint)) is not None:
            return (real.astype(np.float64) + lost.reshape(real.shape),)
        for dtype in set(self._rounded.values()) if format_of(real.dtype) else ():
            # JAX casts a constant before a plain run sees it, and only a shadow gets the wider one.
            narrow = real.astype(dtype)
            if dtype in (self._rounded.get(fingerprint), self._rounded.get(self._fingerprint(narrow))):
                return (self.shadows.widened(narrow.astype(real.dtype)),)
        return ()

    def _fingerprint(self, array: Any) -> int:
        sketcher = self.writer.sketcher
        return int(sketcher.get(sketcher.add(numbers_of(array)))["fingerprint"])

    def _shadows_of(self, op: HostOp) -> Shadows:
        if self.shadows:
            # The shadow would repeat the warnings of the real op, as for a complex number cast to a real one.
            with warnings.catch_warnings(action="ignore") if op.casts else contextlib.nullcontext():
                return self.shadows.run(op)
        return Shadows([()] * len(op.results))

    def _substitute(self, op: HostOp, index: int, shadows: tuple[Array, ...]) -> tuple[Array, ...]:
        """Give the program the other run's values for a result. Returns their shadows."""
        real = op.results[index]
        if not isinstance(real, np.ndarray) or real.dtype.kind == "c" or not format_of(real.dtype):
            return shadows
        if (found := self.writer.substitutes.in_place_of(shadows[0] if shadows else real)) is None:
            return shadows
        op.results[index] = found.astype(real.dtype)
        return (found,)

    def _add_result(
        self, op: HostOp, parents: Sequence[int], real: Any, shadows: Sequence[Array], found: Shadows
    ) -> int:
        is_float = isinstance(real, np.ndarray) and format_of(real.dtype)
        kind = Kind.MOVE if op.kind is Kind.CHOICE and is_float else op.kind
        result = self.add(op.name, kind, op.at, parents, real, shadows, op.arguments)
        # Exporters compute shapes with the other roundings.
        rounds = op.name.lower() == "round" or (op.name.lower() in ROUNDINGS and np.size(real) > _LONGEST_SHAPE)
        step = 1 / max(largest(real), 1) if rounds else op.step
        if op.casts and is_float and op.operands[0].real.dtype.name in ("int8", "uint8") and real.size > _LONGEST_SHAPE:
            step = max(step, _BYTE_STEP)
        if (coarse := max(0.0 if found.is_unrounded else step, found.coarse)) and result >= 0:
            self.writer.tape.coarse[result] = coarse
        if kind is Kind.CHOICE and op.ranking and self.writer.recording.close:
            self.writer.tape.margins[result] = margin_of(op.operands[0].real, op.ranking)
        return result

    def _add_scores(self, op: HostOp) -> None:
        """The shadow follows a choice that it would not have made, so the verdict must cover what was ranked."""
        assert self.shadows is not None
        scores = next((each for each in op.operands if format_of(each.real.dtype)), None)
        if scores is None:
            self.writer.leave_unchecked(described(op), "it chose otherwise in the shadow, among integers that differ")
            return
        real, *shadows = (centred(each) for each in (scores.real, *self.shadows.of(scores)))
        self.writer.add_output(
            "scores", op.name, scores.known.result, op.at, real, shadows, dtype=scores.real.dtype.name
        )
