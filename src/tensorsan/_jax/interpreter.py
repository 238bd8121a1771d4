"""Runs jaxprs one primitive at a time, through calls, loops and branches."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tensorsan._checks.jitted import CHECK
from tensorsan._jax import kernels, ops, private
from tensorsan._jax.arrays import Held, Record, literal
from tensorsan._jax.places import Site
from tensorsan._jax.recorder import Recorder
from tensorsan._origin.tape import NAN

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
        outputs = recorder.record(name, params, operands, results, site, opaque)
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
        return self._recorder.record("slice", {}, [stack], [array], site)[0]

    def _stack(self, layers: Sequence[Held], site: Site) -> Held:
        array = jax.numpy.stack([held.array for held in layers])
        (stack,) = self._recorder.record("stack", {}, layers, [array], site)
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
        which = Held(jax.lax.broadcast_in_dim(going.array, old.array.shape, range(going.array.ndim)), going.record)
        return self.apply(core.primitives.select_n_p, {}, [which, old, new], site)[0]

    def _cond(self, params: Params, operands: Sequence[Held], site: Site) -> list[Held]:
        branch = int(self._decide(operands[0], site))
        return self._call(params["branches"][min(max(branch, 0), len(params["branches"]) - 1)], operands[1:], site)

    def _decide(self, condition: Held, site: Site) -> Any:
        """A comparison with a NaN must not steer the program. A test for one may: that is how it is dealt with."""
        recorder = self._recorder
        if any(flag.alarm is None for flag in recorder.value(condition, site).flags):
            recorder.judge.read(recorder.value(condition, site), "in a condition", site, recorder.when(site))
        return np.asarray(condition.array)

    def _check(self, params: Params, operands: Sequence[Held], site: Site) -> list[Held]:
        recorder = self._recorder
        value = recorder.value(operands[0], site)
        if params["check"].fails and not value.finite:
            recorder.judge.insist(value, "check", f"in {params['check'].path}", site, recorder.when(site))
        if not (params["check"].fails and any(strand.birth.reported for strand in value.strands)):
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
