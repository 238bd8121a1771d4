"""Keras on PyTorch: its optimizer and its state are shown to the guard as a torch optimizer and as buffers."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorsan._errors import TensorsanError
from tensorsan._patching import wrap
from tensorsan.integrations import _keras_variables
from tensorsan.integrations._late import LateGuard

_MOST_OVERFLOWS = 30
"""In a row under Keras's loss scaler. After that, the gradients are a fault at any scale."""
_OTHER_OPTIMIZER = (
    "guard_trainer cannot hold this model's update back, since its train_step does not call model.optimizer.apply; "
    "give that optimizer to compile, or use `tensorsan run`"
)


def guarding(model: Any, train_function: Callable[..., Any], late: LateGuard) -> Callable[..., Any]:
    if model.jit_compile and not model.run_eagerly:
        raise TensorsanError(
            "guard_trainer cannot hold back an update that torch.compile has fused into Keras's step; compile the "
            "model with jit_compile=False"
        )
    if model.optimizer is None:
        raise TensorsanError(_OTHER_OPTIMIZER)
    return _KerasGuard(model, train_function, late).train


def guard_saves(model: Any, late: LateGuard) -> None:
    """The harm that an update does to the weights is found only by the next step, and there may be none."""

    def checking(original: Callable[..., Any], *, saving: bool) -> Callable[..., Any]:
        @functools.wraps(original)
        def checked(*args: Any, **kwargs: Any) -> Any:
            result = None if saving else original(*args, **kwargs)
            late.check_state(model, all_ranks=False, saving=saving)
            return original(*args, **kwargs) if saving else result

        return checked

    for name in "save", "save_weights", "fit":
        wrap(model, name, functools.partial(checking, saving=name != "fit"))


class KerasOptimizer(torch.optim.Optimizer):
    """Its step runs the update that Keras has asked for."""

    def __init__(self, weights: Sequence[Any]) -> None:
        super().__init__([weight.value for weight in weights], {})
        self.update: Callable[[], object] | None = None

    def step(self, closure: Any = None) -> Any:
        update, self.update = self.update, None
        return update and update()


class _State(torch.nn.Module):
    """Keras makes every variable a parameter, also one that the forward pass moves, such as a moving mean."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = getattr(model, "ddp_model", None) or model
        names: Counter[str] = Counter()
        frozen = {id(weight) for weight in _frozen_weights(model)}
        moving = [each for each in model.non_trainable_variables if id(each) not in frozen]
        for variable in (*moving, *model.metrics_variables):
            names[name := variable.path.replace(".", "_")] += 1
            self.register_buffer(name if names[name] == 1 else f"{name}_{names[name]}", variable.value.detach())


def _frozen_weights(layer: Any) -> list[Any]:
    """They may be most of a model, and are not worth a copy at each step. Statistics are small."""
    if not layer.trainable:
        return [weight for weight in layer.weights if len(weight.shape) > 1]
    return [weight for inner in getattr(layer, "layers", ()) for weight in _frozen_weights(inner)]


class _KerasGuard:
    def __init__(self, model: Any, train_function: Callable[..., Any], late: LateGuard) -> None:
        self._model, self._train_function, self._late = model, train_function, late
        self._made: tuple[list[int], _State, KerasOptimizer] | None = None
        self._step = self._overflows = 0
        self._has_applied = False

    def train(self, batches: Sequence[Any]) -> Any:
        logs = {}
        for data in batches:
            state, optimizer = self._parts()
            guard = self._late.of(state, [optimizer], None, self._step)
            self._step += 1
            logs = guard.call(self._train_step, (data,), {})
        return self._model.get_metrics_result() if logs is None else logs

    def _parts(self) -> tuple[_State, KerasOptimizer]:
        """Metrics and moments may be built only by the first step."""
        model, keras = self._model, self._model.optimizer
        variables = [*map(id, model.variables), *map(id, model.metrics_variables), *map(id, keras.variables)]
        if self._made is None or self._made[0] != variables:
            if self._made is None:
                self._step = max((int(keras.variables[at].value) for at in _keras_variables.counters(keras)), default=0)
            weights, moments = model.trainable_weights, [each.value for each in keras.variables]
            optimizer = KerasOptimizer(weights)
            for at, first, second in _keras_variables.moments(keras, weights):
                optimizer.state[weights[at].value] = {"exp_avg": moments[first], "exp_avg_sq": moments[second]}
            self._made = variables, _State(model), optimizer
        return self._made[1:]

    def _train_step(self, data: Any) -> Any:
        assert self._made is not None
        optimizer, keras = self._made[2], self._model.optimizer
        applied: list[bool] = []
        undo = wrap(getattr(keras, "inner_optimizer", keras), "apply", functools.partial(_applying, optimizer, applied))
        try:
            logs = self._train_function([data])
        finally:
            undo()
        if not (applied or hasattr(keras, "inner_optimizer") or self._has_applied):
            raise TensorsanError(_OTHER_OPTIMIZER)
        self._has_applied = True
        self._overflows = 0 if applied else self._overflows + 1
        # The guard takes gradients that a step has discarded for a loss scaler's.
        if not applied and hasattr(keras, "inner_optimizer") and self._overflows < _MOST_OVERFLOWS:
            optimizer.zero_grad()
        return logs


def _applying(optimizer: KerasOptimizer, applied: list[bool], apply: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        weights = [each.value for each in trainable_variables or ()] or optimizer.param_groups[0]["params"]
        for weight, gradient in zip(weights, grads, strict=True):
            weight.grad = gradient if gradient is None else gradient.to(weight.dtype)
        applied.append(True)
        optimizer.update = functools.partial(apply, grads, trainable_variables)
        optimizer.step()

    return guarded
