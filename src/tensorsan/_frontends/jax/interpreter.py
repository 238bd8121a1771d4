"""Runs jaxprs one primitive at a time, through calls, loops and branches."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tensorsan._checks.jitted import CHECK
from tensorsan._frontends.jax import kernels, ops, private
from tensorsan._frontends.jax.arrays import Held, Record, literal, value_of
from tensorsan._frontends.jax.call_sites import Site
from tensorsan._frontends.jax.recorder import Recorder
from tensorsan._trace.values import NAN

Params = Mapping[str, Any]


class Interpreter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._last_uses = functools.cache(_last_uses)
        self._control: dict[str, Callable[[Params, Sequence[Held], Site], list[Held]]] = {
            "scan": self._scan,
            "while": self._while,
            "cond": self._cond,
            CHECK.name: self._check,
        }

    def apply(self, primitive: Any, params: Params, operands: Sequence[Held], site: Site) -> list[Held]:
        """Run one primitive. Nothing is donated, so the caller's arrays stay as they are."""
        name, recorder = primitive.name, self._recorder
        if body := params.get(ops.CALLS.get(name, "")):
            return self._call(body, operands, site)
        if name in self._control:
            return self._control[name](params, operands, site)
        holds_code = any(core.jaxprs_in_params(params)) and not name.startswith(ops.COMBINERS)
        results = kernels.run(primitive, params, [held.array for held in operands], holds_code)
        if name in ops.PRINTS:
            for held in operands:
                recorder.judge.read(recorder.value(held, site), "printed", site, recorder.when(site))
        if opaque := holds_code or name in ops.KERNELS:
            self.leave_unchecked(name, site)
        if name == "select_n":
            operands = [self._predicate(operands, results[0], site), *operands[1:]]
        repeatable = not opaque and name != "bitcast_convert_type" and not _has_effects(params)
        rerun = functools.partial(kernels.rerun, primitive, params) if repeatable else None
        outputs = recorder.record(name, params, operands, results, site, rerun, opaque)
        if name in ops.WITH_USERS_CODE and _holds_nan(operands) and not _holds_nan(outputs):
            self.leave_unchecked(name, site, "a NaN went in and none came out, so its result may be wrong")
        if name in ops.WRITES:
            self._write(name, operands, site)
        return outputs

    def leave_unchecked(self, name: str, site: Site, why: str = "only its results were counted") -> None:
        where = f" at {site.line.file}:{site.line.line}" if site.line else ""
        self._recorder.judge.ledger.leave_unchecked(f"the inside of {name}{where}", why)

    def _call(self, function: Any, operands: Sequence[Held], caller: Site) -> list[Held]:
        jaxpr, constants = getattr(function, "jaxpr", function), getattr(function, "consts", ())
        held = dict(zip(jaxpr.invars, operands, strict=True))
        held |= {variable: Held(array, Record()) for variable, array in zip(jaxpr.constvars, constants, strict=True)}

        def read(atom: Any, site: Site) -> Held:
            return literal(atom.val, site) if isinstance(atom, core.Literal) else held[atom]

        for equation, spent in zip(jaxpr.eqns, self._last_uses(jaxpr), strict=True):
            site = caller.inside(equation)
            with private.settings_of(equation):
                operands = [read(atom, site) for atom in equation.invars]
                results = self.apply(equation.primitive, equation.params, operands, site)
            held.update(zip(equation.outvars, results, strict=True))
            for variable in spent:
                del held[variable]
        return [read(atom, caller) for atom in jaxpr.outvars]

    def _scan(self, params: Params, operands: Sequence[Held], site: Site) -> list[Held]:
        fixed, carried = private.scan_layout(params)
        constants, carry, stacks = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
        body, order = params["jaxpr"], range(params["length"])[:: -1 if params["reverse"] else 1]
        rows: dict[int, list[Held]] = {}
        for index in order:
            with self._iteration(index):
                results = self._call(body, [*constants, *carry, *(self._layer(s, index, site) for s in stacks)], site)
            carry, rows[index] = results[:carried], results[carried:]
        if not rows:
            empty = (jax.numpy.zeros((0, *row.shape), row.dtype) for row in body.out_avals[carried:])
            return [*carry, *(Held(array, Record()) for array in empty)]
        columns = zip(*(rows[index] for index in sorted(rows)), strict=True)
        return [*carry, *(self._stack(column, site) for column in columns)]

    def _layer(self, stack: Held, index: int, site: Site) -> Held:
        array = _layer_of(stack.array, index)
        if stack.record.layers:
            return Held(array, stack.record.layers[index])
        whole = self._recorder.value(stack, site)
        if whole.tags is not None or whole.wide is not None:
            # Following the elements of the whole stack in each iteration would take quadratic time.
            part = value_of(array, whole.basis)
            if not part.finite:
                part.taints = whole.taints
                part.tags, part.wide = (each if each is None else each[index, ...] for each in (whole.tags, whole.wide))
            stack = Held(array, dataclasses.replace(stack.record, value=part))
            return self._recorder.record("slice", {}, [stack], [array], site, lambda arrays, _: arrays)[0]
        return self._recorder.record("slice", {}, [stack], [array], site)[0]

    def _stack(self, layers: Sequence[Held], site: Site) -> Held:
        array = jax.numpy.stack([held.array for held in layers])
        (stack,) = self._recorder.record("stack", {}, layers, [array], site, lambda arrays, _: [np.stack(arrays)])
        if stack.record.value and not stack.record.value.finite:
            stack.record.layers = [held.record for held in layers]
        return stack

    def _while(self, params: Params, operands: Sequence[Held], site: Site) -> list[Held]:
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, index = list(operands[fixed:]), 0
        while True:
            with self._iteration(index):
                (going,) = self._call(params["cond_jaxpr"], [*operands[:tested], *carry], site)
                if not self._decide(going, site).any():
                    return carry
                results = self._call(params["body_jaxpr"], [*operands[tested:fixed], *carry], site)
                # Under vmap the loop runs until every example is done, and those that are keep what they have.
                if np.ndim(going.array):
                    results = [self._pick(going, old, new, site) for old, new in zip(carry, results, strict=True)]
            carry = results
            index += 1

    def _pick(self, going: Held, old: Held, new: Held, site: Site) -> Held:
        array = jax.lax.broadcast_in_dim(going.array, old.array.shape, range(going.array.ndim))
        which = Held(array, Record(going.record.value))
        return self.apply(core.primitives.select_n_p, {}, [which, old, new], site)[0]

    def _cond(self, params: Params, operands: Sequence[Held], site: Site) -> list[Held]:
        branch = int(self._decide(operands[0], site))
        return self._call(params["branches"][min(max(branch, 0), len(params["branches"]) - 1)], operands[1:], site)

    def _predicate(self, operands: Sequence[Held], result: Any, site: Site) -> Held:
        """The first operand of a selection. It loses the flags of a test if the selection scrubs nothing."""
        which, *cases = operands
        is_branch = which.record.single and np.size(result) > 1
        if is_branch and site.is_own_choice:
            self._branch(which, site)
        if not (which.record.value and which.record.value.flags):
            return which
        falls_back = is_branch and cases[int(np.asarray(which.array).flat[0])].record.constant is None
        # Logsumexp replaces only the maximum that it shifts by, and passes the bad values on.
        if not falls_back and site.composite != "logsumexp":
            return which
        value = copy.copy(which.record.value)
        value.flags = tuple(flag for flag in value.flags if flag.alarm is None)
        return Held(which.array, Record(value))

    def _decide(self, condition: Held, site: Site) -> Any:
        answers = np.asarray(condition.array)
        self._branch(condition, site, bool(answers) if answers.size == 1 else None)
        return answers

    def _branch(self, condition: Held, site: Site, answer: bool | None = None) -> None:
        """The program takes one way or another, as Python's `if` does when it reads a boolean."""
        recorder = self._recorder
        value = recorder.value(condition, site)
        if value.flags or recorder.judge.tests.open:
            if answer is None and condition.record.single:
                answer = bool(np.any(np.asarray(condition.array)))
            recorder.judge.read(value, "in a condition", site, recorder.when(site), answer)

    def _check(self, params: Params, operands: Sequence[Held], site: Site) -> list[Held]:
        recorder = self._recorder
        value = recorder.value(operands[0], site)
        if params["check"].fails and not value.finite:
            recorder.judge.require_finite(value, "check", f"in {params['check'].path}", site, recorder.when(site))
        if not (params["check"].fails and any(taint.birth.reported for taint in value.taints)):
            params["check"].defer(operands[0].array)
        return []

    def _write(self, name: str, operands: Sequence[Held], site: Site) -> None:
        """A mutable array now holds what was written to it, too."""
        target = operands[0]
        (now,) = self._recorder.record(name, {}, operands, [target.array], site)
        target.record.value = now.record.value

    @contextlib.contextmanager
    def _iteration(self, index: int) -> Iterator[None]:
        self._recorder.iterations.append(index)
        try:
            yield
        finally:
            self._recorder.iterations.pop()


def _has_effects(params: Params) -> bool:
    return any(jaxpr.effects for jaxpr in core.jaxprs_in_params(params))


def _holds_nan(arrays: Sequence[Held]) -> bool:
    return any(held.record.value and held.record.value.kinds & NAN for held in arrays)


@jax.jit
def _layer_of(stack: Any, index: int) -> Any:
    return jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)


def _last_uses(jaxpr: Any) -> list[list[Any]]:
    """For each equation, the variables that are not needed after it."""
    last = {}
    for number, equation in enumerate(jaxpr.eqns):
        last.update({a: number for a in (*equation.invars, *equation.outvars) if not isinstance(a, core.Literal)})
    for atom in jaxpr.outvars:
        if not isinstance(atom, core.Literal):
            last.pop(atom, None)
    spent = collections.defaultdict(list)
    for variable, number in last.items():
        spent[number].append(variable)
    return [spent[number] for number in range(len(jaxpr.eqns))]
