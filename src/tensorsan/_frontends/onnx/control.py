"""Runs the ops that have subgraphs or only regroup tensors, so that the nodes inside them are recorded too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Protocol

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from tensorsan._frontends.onnx.plan import GraphPlan, PlanStep
from tensorsan._frontends.onnx.recorder import GraphRecorder
from tensorsan._frontends.onnx.reruns import NumpyRerunner
from tensorsan._frontends.onnx.tensors import GraphTensor, Item, Rerunner

Items = list[Any]


class Caller(Protocol):
    """The graph in which a control op stands, and which runs its subgraphs."""

    recorder: GraphRecorder
    opset: int

    def call(self, body: GraphPlan, arguments: Sequence[Item]) -> list[Item]: ...


def _if(scope: Caller, step: PlanStep, inputs: Items) -> Items:
    return scope.call(step.bodies["then_branch" if _holds(scope, step, inputs[0]) else "else_branch"], ())


def _loop(scope: Caller, step: PlanStep, inputs: Items) -> Items:
    body = step.bodies["body"]
    most, condition, *carried = inputs + [None] * (2 - len(inputs))
    going = condition or _made(scope, step, np.array(True))
    if most is not None:
        scope.recorder.decides(step, most)
    turns: list[Items] = []
    while (most is None or len(turns) < most.array.item()) and _holds(scope, step, going):
        turn = np.full([1] * len(body.graph.input[0].type.tensor_type.shape.dim), len(turns), np.int64)
        going, *results = scope.call(body, [_made(scope, step, turn), going, *carried])
        carried = results[: len(carried)]
        turns.append(results[len(carried) :])
    gathered = enumerate(body.graph.output[1 + len(carried) :])
    return carried + [_stacked(scope, step, [turn[index] for turn in turns], declared) for index, declared in gathered]


def _scan(scope: Caller, step: PlanStep, inputs: Items) -> Items:
    if scope.opset < 9:
        return _scan_of_batches(scope, step, inputs)
    return _scan_once(scope, step, inputs, step.attributes.get("scan_input_directions"))


def _scan_once(
    scope: Caller, step: PlanStep, inputs: Items, backwards: Sequence[int] | None, most: int | None = None
) -> Items:
    body, given = step.bodies["body"], step.attributes
    split = len(inputs) - given["num_scan_inputs"]
    state, scanned = inputs[:split], inputs[split:]
    axes = [_at(given.get("scan_input_axes"), index) for index in range(len(scanned))]
    orders = [
        range(whole.array.shape[axis])[:most][:: -1 if _at(backwards, index) else 1]
        for index, (whole, axis) in enumerate(zip(scanned, axes, strict=True))
    ]
    if len(set(map(len, orders))) > 1:
        raise ValueError(f"the operands that it scans differ in length: {list(map(len, orders))}")
    turns: list[Items] = []
    for turn in zip(*orders, strict=True):
        rows = [_row(scope, step, *each) for each in zip(scanned, axes, turn, strict=True)]
        results = scope.call(body, [*state, *rows])
        state = results[:split]
        turns.append(results[split:])
    for index, declared in enumerate(body.graph.output[split:]):
        parts = [turn[index] for turn in turns][:: -1 if _at(given.get("scan_output_directions"), index) else 1]
        state.append(_stacked(scope, step, parts, declared, _at(given.get("scan_output_axes"), index)))
    return state


def _scan_of_batches(scope: Caller, step: PlanStep, inputs: Items) -> Items:
    """Before opset 9 each operand had a batch axis, and each row a length of its own."""
    lengths, *batched = inputs
    split, rows = len(batched) - step.attributes["num_scan_inputs"], []
    for row in range(len(batched[-1].array)):
        operands = [_row(scope, step, whole, 0, row) for whole in batched]
        results = _scan_once(scope, step, operands, step.attributes.get("directions"), lengths and lengths.array[row])
        for index, short in enumerate(results[split:], split):
            padding = [(0, batched[-1].array.shape[1] - len(short.array))] + [(0, 0)] * (short.array.ndim - 1)
            results[index] = _moved(scope, step, "Pad", partial(np.pad, pad_width=padding), [short])
        rows.append(results)
    declared = enumerate(step.bodies["body"].graph.output)
    return [_stacked(scope, step, [row[index] for row in rows], each) for index, each in declared]


def _sequence_map(scope: Caller, step: PlanStep, inputs: Items) -> Items:
    turns = [
        scope.call(step.bodies["body"], [item[index] if isinstance(item, list) else item for item in inputs])
        for index in range(len(inputs[0]))
    ]
    return [[turn[index] for turn in turns] for index in range(len(step.outputs))]


def _sequence_insert(scope: Caller, step: PlanStep, inputs: Items) -> Items:
    sequence, tensor, *position = inputs
    index = position[0].array.item() if any(position) else len(sequence)
    if abs(index) > len(sequence):
        raise IndexError(f"a sequence of {len(sequence)} has no position {index}")
    return [[*sequence[:index], tensor, *sequence[index:]]]


def _sequence_erase(scope: Caller, step: PlanStep, inputs: Items) -> Items:
    sequence, position = list(inputs[0]), (*inputs, None)[1]
    del sequence[-1 if position is None else position.array.item()]
    return [sequence]


def _optional_element(scope: Caller, step: PlanStep, inputs: Items) -> Items:
    if inputs[0] is None:
        raise ValueError("its operand is empty")
    return inputs


def _holds(scope: Caller, step: PlanStep, condition: GraphTensor) -> bool:
    scope.recorder.decides(step, condition)
    return bool(condition.array.item())


def _made(scope: Caller, step: PlanStep, array: Any) -> GraphTensor:
    tensor = GraphTensor(array)
    scope.recorder.ran(step, "Slice", (), [tensor], Rerunner())
    return tensor


def _moved(
    scope: Caller, step: PlanStep, op: str, function: Callable[..., Any], sources: Sequence[GraphTensor]
) -> GraphTensor:
    tensor = GraphTensor(function(*(source.array for source in sources)))
    scope.recorder.ran(step, op, sources, [tensor], NumpyRerunner(function, sources))
    return tensor


def _row(scope: Caller, step: PlanStep, whole: GraphTensor, axis: int, index: int) -> GraphTensor:
    before = [slice(None)] * (axis % whole.array.ndim)
    return _moved(scope, step, "Slice", itemgetter((*before, index, ...)), [whole])


def _stacked(
    scope: Caller, step: PlanStep, parts: list[GraphTensor], declared: ValueInfoProto, axis: int = 0
) -> GraphTensor:
    if parts:
        return _moved(scope, step, "Concat", lambda *arrays: np.stack(arrays, axis), parts)
    element = declared.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(element.elem_type or TensorProto.FLOAT)
    return _made(scope, step, np.moveaxis(np.empty([0, *(dim.dim_value for dim in element.shape.dim)], dtype), 0, axis))


def _at(settings: Sequence[int] | None, index: int) -> int:
    return settings[index] if settings else 0


CONTROL: dict[str, Callable[[Caller, PlanStep, Items], Items]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "Identity": lambda scope, step, inputs: inputs,
    "Optional": lambda scope, step, inputs: inputs or [None],
    "OptionalGetElement": _optional_element,
    "OptionalHasElement": lambda scope, step, inputs: [_made(scope, step, np.array((*inputs, None)[0] is not None))],
    "SequenceAt": lambda scope, step, inputs: [inputs[0][inputs[1].array.item()]],
    "SequenceConstruct": lambda scope, step, inputs: [inputs],
    "SequenceEmpty": lambda scope, step, inputs: [[]],
    "SequenceErase": _sequence_erase,
    "SequenceInsert": _sequence_insert,
    "SequenceLength": lambda scope, step, inputs: [_made(scope, step, np.array(len(inputs[0]), np.int64))],
    "SequenceMap": _sequence_map,
}
