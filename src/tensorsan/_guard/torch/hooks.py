"""Where a guard meets a loop on its way to the update: at a model's call, backward, clipping and the schedule."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import clip_grad
from torch.optim import Optimizer, lr_scheduler, swa_utils

from tensorsan._frontends.torch.leaves import leaves
from tensorsan._frontends.torch.private import BACKWARD, dense_parts, is_capturing, running_node, uncompiled
from tensorsan._guard.torch import choices, compiled_calls, private, update_hooks
from tensorsan._guard.torch.call import Listener, current_call
from tensorsan._guard.torch.outputs import Reading
from tensorsan._guard.torch.thread_flag import ThreadFlag
from tensorsan._patching import SharedPatches, wrap

if TYPE_CHECKING:
    from tensorsan._guard.torch.watched import Watched
    from tensorsan._patching import Undo


class Owner(Listener, Protocol):
    """A guard of either form. A replay is only a listener."""

    def owns(self, weight: Tensor | None) -> bool: ...

    def begin_graph_reading(self) -> Reading:
        """For a call of the model that is compiled or captured, and that no gradient will reach."""


class Loop(Listener, Protocol):
    """A guard with no step function, which hears of all that happens outside one."""

    watched: Watched

    def is_trained_by(self, optimizer: Optimizer) -> bool: ...

    def add_optimizer(self, optimizer: Optimizer) -> None: ...

    def scaled(self, scaler: Any, losses: list[Tensor]) -> None: ...

    def backward(self, losses: list[Tensor]) -> None: ...

    def holds_schedule(self, scheduler: object, optimizer: Optimizer) -> bool: ...

    def holds_average(self, average: Module, model: Module) -> bool: ...

    def called_without_gradients(self, module: Module) -> None: ...

    def zeroed(self, owner: Module | Optimizer) -> None: ...


class _Thread(threading.local):
    in_model = False
    reading: Reading | None = None
    """That of the model's call under way."""


class _Graphs:
    """Hands what compiled graphs have summed to the guards."""

    def is_in_model(self) -> bool:
        return _thread.in_model

    def is_guarded(self, weight: Tensor) -> bool:
        return any(guard.owns(weight) for guard in list(_guards))

    def read(self, weight: Tensor | None, returned: compiled_calls.Returned, why_unread: str | None) -> None:
        if unwatched.is_set or ((call := current_call()) is not None and call.replay) or private.is_transformed():
            return
        if _thread.in_model:
            # What a part of the model returns is no output of the model.
            reading, returned = _thread.reading, [each for each in returned if each[0]]
        else:
            reading = next((each.begin_graph_reading() for each in list(_guards) if each.owns(weight)), None)
        if reading is not None and is_capturing():
            reading.leave_unread(_CAPTURED)
        elif reading is not None:
            reading.read_results(returned, why_unread)


_CAPTURED = "it is in a CUDA graph"
_GRAPHS = _Graphs()
loops: weakref.WeakSet[Loop] = weakref.WeakSet()
_guards: weakref.WeakSet[Owner] = weakref.WeakSet()
_thread = _Thread()
unwatched = ThreadFlag()
"""For the guard's own calls of the model."""


def listen(listener: Owner) -> Undo:
    choices.install(_note_choice)
    compiled_calls.install(_GRAPHS)
    _PATCHES.acquire()
    _guards.add(listener)
    stop = weakref.finalize(listener, _PATCHES.release)
    stop.atexit = False
    return stop


def note_scaled(scaler: Any, outputs: Any) -> None:
    losses = _losses_in(leaf for _, leaf in leaves(outputs, ""))
    if (call := current_call()) is not None:
        call.scaler = scaler
        call.losses += losses
    elif not unwatched.is_set:
        for loop in list(loops):
            loop.scaled(scaler, losses)


def _install(undos: list[Undo]) -> None:
    # A trace may keep a wrapper beneath its own, and the next guard's wrapper must not see each event noted twice.
    active = [True]

    def noting(note: Callable[..., object]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """The function is left out if `note` returns something true."""

        def make_wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def noted(*args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_compiling() and active and not unwatched.is_set and note(*args, **kwargs):
                    return None
                return original(*args, **kwargs)

            return uncompiled(noted, callees_too=False)

        return make_wrapper

    undos += active.clear, private.intercept_module_calls(_intercept)
    undos.append(wrap(importlib.import_module(BACKWARD[0]), BACKWARD[1], noting(_note_pass)))
    undos.append(wrap(clip_grad, private.CLIP_WITH_NORM, noting(_note_clipping)))
    undos.append(wrap(torch.nn.utils, "clip_grads_with_norm_", noting(_note_clipping)))
    undos.append(wrap(clip_grad, private.CLIP_GROUPING, noting(_note_grouping)))
    undos += (wrap(owner, "zero_grad", noting(_note_zeroing)) for owner in (Module, Optimizer))
    undos.append(wrap(swa_utils.AveragedModel, "update_parameters", noting(_holds_average)))
    for kind in vars(lr_scheduler).values():
        if isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler) and "step" in vars(kind):
            undos.append(wrap(kind, "step", noting(_holds_schedule)))


_PATCHES = SharedPatches(_install)


def _intercept(module: Module, compiled: Any) -> Any:
    """Only the outermost call of a model is noted. This runs for every module, so it turns most away at once."""
    if _thread.in_model or unwatched.is_set:
        return compiled
    call = current_call()
    if not (call or _guards) or running_node() is not None or private.is_transformed():
        return compiled
    if is_capturing():
        if not (torch.is_grad_enabled() and module.training):
            _GRAPHS.read(next(module.parameters(), None), [], None)
        return compiled
    has_graph = call is not None or torch.is_grad_enabled()
    listeners = [call.listener] if call is not None else list(loops) if has_graph or module.training else []
    listeners = [listener for listener in listeners if listener.is_model(module)]
    readers = listeners if listeners or call is not None else _guards
    reading = next(filter(None, (each.begin_reading(module) for each in list(readers))), None)
    if not (listeners or reading):
        return compiled
    if not has_graph:
        _note_call_without_gradients(module, listeners)
        listeners = []
    return functools.partial(_call_model, module, compiled or private.call_of(module), listeners, reading)


def _call_model(
    module: Module,
    run: Callable[..., Any],
    listeners: list[Listener],
    reading: Reading | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    kept = _note_model_call(module, listeners, args, kwargs)
    _thread.in_model, _thread.reading = True, reading
    try:
        output = run(*args, **kwargs)
    finally:
        _thread.in_model, _thread.reading = False, None
    _note_output(kept, reading, output)
    return output


uncompiled(_call_model, callees_too=False)


@uncompiled
def _note_model_call(module: Module, listeners: list[Listener], args: Any, kwargs: Any) -> list[Any]:
    if (call := current_call()) is not None:
        call.note_inputs(args, kwargs)
    return [listener.model_called(module, args, kwargs) for listener in listeners]


@uncompiled
def _note_call_without_gradients(module: Module, guards: list[Any]) -> None:
    for loop in guards:
        loop.called_without_gradients(module)


@uncompiled
def _note_zeroing(owner: Module | Optimizer, *args: Any, **kwargs: Any) -> None:
    for loop in list(loops):
        loop.zeroed(owner)


@uncompiled
def _note_output(kept: list[Any], reading: Reading | None, output: object) -> None:
    for model_call in filter(None, kept):
        model_call.keep_gradients_of(output)
    if reading is not None:
        reading.read_output(output)


def _note_choice(op: str, scores: Tensor) -> None:
    if (reading := _thread.reading) is not None and not (private.is_transformed() or is_capturing()):
        reading.read_choice(op, scores)


@uncompiled
def _note_pass(roots: Any, *args: Any, accumulate_grad: bool = True, **kwargs: Any) -> None:
    call = current_call()
    # A compiler differentiates too, with tensors that hold no data.
    has_data = (call or loops) and any(not isinstance(root, Tensor) or dense_parts(root) != [] for root in roots)
    if not has_data or running_node() is not None:
        return
    if call is not None:
        call.passes += 1
        call.fills_gradients |= accumulate_grad
        if call.scaler is None:
            call.losses += _losses_in(roots)
    elif accumulate_grad and not is_capturing():
        for loop in list(loops):
            loop.backward(_losses_in(roots))


@uncompiled
def _note_clipping(parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any) -> None:
    call = current_call()
    weights = [parameters] if isinstance(parameters, Tensor) else parameters
    # A generator is the clipping's to consume.
    if isinstance(weights, list | tuple) and not (call and call.replay) and not is_capturing():
        for guard in list(_guards):
            guard.clipped(weights, total_norm)


@uncompiled
def _note_grouping(lists: Any, *args: Any, **kwargs: Any) -> None:
    if sys._getframe(2).f_code.co_name == "clip_grad_value_" and not is_capturing():
        for guard in [call.listener] if (call := current_call()) is not None else list(_guards):
            guard.clipping_values(lists[0])


@uncompiled
def _holds_schedule(scheduler: Any, *args: Any, **kwargs: Any) -> bool:
    optimizer = update_hooks.innermost(getattr(scheduler, "optimizer", None))
    if not loops or not isinstance(optimizer, Optimizer):
        return False
    guards = update_hooks.listeners_of(optimizer)
    return any(loop.holds_schedule(scheduler, optimizer) for loop in list(loops) if loop in guards)


@uncompiled
def _holds_average(average: Module, model: Module, *args: Any, **kwargs: Any) -> bool:
    return any(loop.holds_average(average, model) for loop in list(loops))


def _losses_in(roots: Iterable[object]) -> list[Tensor]:
    """A root with many values may hold a mask, and is judged by the gradients that it gives."""
    found = (root for root in roots if isinstance(root, Tensor) and root.numel() == 1)
    return [root.detach() for root in found if torch.func.debug_unwrap(root) is root]
