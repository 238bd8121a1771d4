"""Keras on JAX: its step is a pure function of its state and a batch. All use of Keras's private API is here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

from tensorsan._errors import TensorsanError
from tensorsan._guard.jax.call import StepCall
from tensorsan._guard.jax.guard import JaxGuard
from tensorsan._guard.machine import Machine
from tensorsan.integrations import _keras_variables
from tensorsan.integrations._late import LateGuard

_PARTS = "trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables"


def guarding(model: Any, train_function: Callable[..., Any], late: LateGuard) -> Callable[..., Any]:
    if model.steps_per_execution > 1:
        raise TensorsanError(
            f"guard_trainer cannot undo one of steps_per_execution={model.steps_per_execution} steps that JAX runs "
            "at once; compile the model with steps_per_execution=1"
        )
    # The jitted function itself shows its jaxpr, and can be run without donation.
    step = inspect.getclosurevars(train_function).nonlocals.get("step_function")
    return _KerasGuard(model, step or (lambda state, data: train_function(state, iter([data]))), late).train


class _KerasGuard(JaxGuard):
    def __init__(self, model: Any, step: Callable[..., Any], late: LateGuard) -> None:
        super().__init__(step, Machine(late.options), is_pure=True)
        self._model = model
        self._logs: Any = None
        self._tracker: int | None = None
        """Where the sum of the losses is among the metrics' variables. Their count follows it."""
        self._sums = 0.0, 0.0

    def train(self, state: Any, iterator: Iterator[Any]) -> tuple[Any, Any]:
        """A skipped step repeats the last logs."""
        data = next(iterator)
        if not self._has_begun:
            self._learn(state)
        self._sums = self._sums_in(state)
        try:
            result = self(state, data)
        except BaseException:
            # During `fit` the variables are empty, and are filled from here.
            self._model._jax_state = dict(zip(_PARTS, state, strict=True))
            self._model.state_sync() if hasattr(self._model, "state_sync") else self._model.jax_state_sync()
            raise
        if result is not None:
            self._logs, state = result
        elif self._logs is None:
            shapes, _ = jax.eval_shape(self._step.function, state, data)
            self._logs = jax.tree.map(lambda each: jax.numpy.zeros(each.shape, each.dtype), shapes)
        return self._logs, state

    def _learn(self, state: Any) -> None:
        """By the first step, a callback may have loaded a checkpoint."""
        model, name = self._model, self._step.name_of(0)
        self._machine.step = max((int(state[2][at]) for at in _keras_variables.counters(model.optimizer)), default=0)
        paths = [each.path for each in model.trainable_variables]
        names = {f"{name}[0][{at}]": f"weights[{path!r}]" for at, path in enumerate(paths)}
        for at, first, second in _keras_variables.moments(model.optimizer, model.trainable_variables):
            names |= {f"{name}[2][{first}]": f"mu[{paths[at]!r}]", f"{name}[2][{second}]": f"nu[{paths[at]!r}]"}
        for part in 1, 3:
            names |= {f"{name}[{part}][{at}]": f"{_PARTS[part]}[{at}]" for at in range(len(state[part]))}
        self._step.aliases = names
        totals = [metric.variables[0] for metric in model.metrics if metric.name == "loss" and metric.variables]
        self._tracker = next(
            (at for at, each in enumerate(model.metrics_variables) if totals and each is totals[0]), None
        )

    def _loss_of(self, call: StepCall, returned: float) -> float:
        """Keras logs the mean since the start of the epoch."""
        total, count = (now - before for now, before in zip(self._sums_in(call.result[1]), self._sums, strict=True))
        return total / count if count > 0 else returned

    def _sums_in(self, state: Any) -> tuple[float, float]:
        if self._tracker is None or not self._machine.options.spikes:
            return 0.0, 0.0
        total, count = jax.device_get(state[3][self._tracker : self._tracker + 2])
        return float(total), float(count)
