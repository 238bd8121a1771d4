"""Runs one node on ONNX Runtime.

In a whole graph the CPU provider computes chains of float16 nodes in float32, and so hides their overflow. A node by
itself must hand back its outputs in their declared formats.
"""

from __future__ import annotations

import ctypes
import itertools
import re
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, defs, helper

from tensorsan._census.cpu import thread_limit
from tensorsan._frontends.onnx import ops
from tensorsan._frontends.onnx.errors import ModelError, NodeError
from tensorsan._frontends.onnx.plan import PlanStep
from tensorsan._frontends.onnx.protos import is_standard, tensors_of_nodes
from tensorsan._frontends.onnx.schemas import constraints_of
from tensorsan._frontends.onnx.weights import Array, Weights, byte_size, from_bytes, to_bytes

# Each session has a pool of threads to itself, so only those with work to share get one.
_WORTH_THREADS = 1 << 16
_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_ELEMENTS: dict[type, int] = {str: TensorProto.STRING, int: TensorProto.INT64}
_BEYOND_NUMPY = re.compile(r"tensor\((bfloat16|float[468]e|u?int[24]\))")
_ERROR_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : (.*Status Message: )?(\S+\.(cc|h):\d+ )?", re.DOTALL)


class Kernels:
    """One session for each distinct op, attributes and operand types."""

    def __init__(self, model: ModelProto, weights: Weights) -> None:
        self.opsets = {"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import}
        self._ir_version = max(model.ir_version, 4)
        self._weights = weights
        self._kernels: dict[Hashable, _Kernel] = {}
        self._refused: dict[Hashable, str] = {}
        """Why a kernel cannot be built. A shadow asks for each that float64 lacks again and again."""
        self._random: dict[Hashable, _Kernel] = {}
        """One for each node, since a session keeps the state of its random numbers."""

    def restart(self) -> None:
        """Each run draws the same random numbers, so that two runs can be compared."""
        self._random.clear()

    def run(self, step: PlanStep, operands: Sequence[Any]) -> list[Any]:
        """`operands` are its inputs, with None for those left out, and then what its subgraphs capture."""
        threaded = any(isinstance(operand, np.ndarray) and operand.size >= _WORTH_THREADS for operand in operands)
        random = ops.is_random(step.op, len(step.inputs))
        kernels = self._random if random else self._kernels
        key = step.name if random else step.signature, threaded, *map(_kind, operands)
        kernel = kernels.get(key)
        if kernel is None or (kernel.shapes is not None and kernel.shapes != _shapes(operands)):
            kernel = kernels[key] = self._build(step, operands, threaded, (key, *_shapes(operands)))
        try:
            results = iter(kernel.run([operand for operand in operands if operand is not None]))
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise NodeError(f"the node {_described(step, operands)} failed: {_reason(error)}") from None
        return [next(results) if name else None for name in step.outputs]

    def _build(self, step: PlanStep, operands: Sequence[Any], threaded: bool, key: Hashable) -> _Kernel:
        what = f"the node {_described(step, operands)} is unsupported by ONNX Runtime {ort.__version__}"
        if key in self._refused:
            raise ModelError(f"{what}: {self._refused[key]}")
        node = NodeProto(op_type=step.node.op_type, name=step.name, attribute=step.node.attribute)
        node.domain = "" if is_standard(step.node) else step.node.domain
        node.input.extend("" if operands[index] is None else f"<in {index}>" for index in range(len(step.inputs)))
        node.output.extend(name and f"<out {index}>" for index, name in enumerate(step.outputs))
        if ops.is_random(step.op, len(step.inputs)) and "seed" not in step.attributes:
            seed = zlib.crc32(step.name.encode()) >> 8
            node.attribute.append(helper.make_attribute("seed", seed if step.op == "Dropout" else float(seed)))
        for tensor in tensors_of_nodes([node]):
            self._weights.put_back(tensor)
        given = [each for each in zip((*node.input, *step.captures), operands, strict=True) if each[1] is not None]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        reasons = []
        # A session that knows only ranks serves every shape, but a few ops cannot be set up without their lengths.
        for widen, exact in itertools.product((False, True), repeat=2):
            inputs = [helper.make_value_info(name, _type(operand, exact)) for name, operand in given]
            try:
                model = self._model(self._in_float32(node, inputs) if widen else [node], inputs, outputs)
                return _Kernel(model, threaded, _shapes(operands) if exact else None)
            except Exception as error:
                reasons.append(_reason(error))
        self._refused[key] = reasons[1]
        raise ModelError(f"{what}: {reasons[1]}")

    def _model(self, nodes: list[NodeProto], inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> bytes:
        # ONNX Runtime refuses a model that names an opset newer than it knows, so name only those in use.
        domains = {"", *(node.domain for node in nodes)}
        opsets = [helper.make_opsetid(*each) for each in self.opsets.items() if each[0] in domains]
        graph = helper.make_graph(nodes, "node", inputs, outputs)
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=self._ir_version).SerializeToString())

    def _in_float32(self, narrow_node: NodeProto, inputs: list[ValueInfoProto]) -> list[NodeProto]:
        """For a format that has no kernel on the CPU: compute in float32, and round the result."""
        node = NodeProto()
        node.CopyFrom(narrow_node)
        types = {each.name: each.type.tensor_type.elem_type for each in inputs}
        of_inputs, of_outputs = constraints_of(
            node, defs.get_schema(node.op_type, self.opsets[node.domain], node.domain)
        )
        before, after, narrow = [], [], {}
        for index, (name, constraint) in enumerate(zip(node.input, of_inputs, strict=True)):
            if types.get(name) in _NARROW:
                narrow[constraint], node.input[index] = types[name], f"{name} wide"
                before.append(helper.make_node("Cast", [name], [f"{name} wide"], to=TensorProto.FLOAT))
        for index, (name, constraint) in enumerate(zip(node.output, of_outputs, strict=True)):
            if name and constraint in narrow:
                node.output[index] = f"{name} wide"
                after.append(helper.make_node("Cast", [f"{name} wide"], [name], to=narrow[constraint]))
        return [*before, node, *after]


class RuntimeSession:
    """A session on the CPU that also takes and gives the formats that NumPy lacks."""

    def __init__(self, model: bytes | str, options: Any) -> None:
        self._session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]
        declared = (*self._session.get_inputs(), *self._session.get_outputs())
        self._raw = any(_BEYOND_NUMPY.match(each.type) for each in declared)

    def run(self, operands: list[Any]) -> list[Any]:
        return self.run_by_name(dict(zip(self._inputs, operands, strict=True)))

    def run_by_name(self, feed: Mapping[str, Any]) -> list[Any]:
        if not self._raw:
            return list(self._session.run(self._outputs, feed))
        raw = {name: _to_runtime(array) for name, array in feed.items()}
        return [from_runtime(value) for value in self._session.run_with_ort_values(self._outputs, raw)]


class _Kernel(RuntimeSession):
    def __init__(self, model: bytes, threaded: bool, shapes: list[object] | None) -> None:
        self.shapes = shapes
        """The only ones that it takes, if it is so particular."""
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        # An arena would hold on to the largest output that this session ever made.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.intra_op_num_threads = thread_limit() if threaded else 1
        options.add_session_config_entry("session.force_spinning_stop", "1")
        super().__init__(model, options)


def _to_runtime(array: Array) -> Any:
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, helper.np_dtype_to_tensor_dtype(array.dtype))
    if array.size:
        raw = to_bytes(array)
        ctypes.memmove(value.data_ptr(), raw.ctypes.data, raw.size)
    return value


def from_runtime(value: Any) -> Array:
    data_type, shape = value.element_type(), tuple(value.shape())
    raw = np.empty(byte_size(data_type, shape), np.uint8)
    if raw.size:
        ctypes.memmove(raw.ctypes.data, value.data_ptr(), raw.size)
    return from_bytes(raw, data_type, shape)


def _kind(operand: Any) -> Hashable:
    if isinstance(operand, np.ndarray):
        return operand.dtype, operand.ndim
    return operand is not None and _type(operand).SerializeToString()


def _type(operand: Any, exact: bool = False) -> TypeProto:
    if isinstance(operand, np.ndarray):
        shape = operand.shape if exact else [None] * operand.ndim
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(operand.dtype), shape)
    if isinstance(operand, dict):
        key, value = (_ELEMENTS.get(type(each), TensorProto.FLOAT) for each in next(iter(operand.items()), ("", 0.0)))
        return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, None))
    element = helper.np_dtype_to_tensor_dtype(operand[0].dtype) if operand else TensorProto.FLOAT
    return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))


def _shapes(operands: Sequence[Any]) -> list[object]:
    return [getattr(operand, "shape", None) for operand in operands]


def _described(step: PlanStep, operands: Sequence[Any]) -> str:
    given = (
        f"{each.dtype.name} {list(each.shape)}" if isinstance(each, np.ndarray) else f"a {type(each).__name__}"
        for each in operands
        if each is not None
    )
    return f"{step.name}, {step.op}({', '.join(given)}),"


def _reason(error: Exception) -> str:
    return " ".join(_ERROR_PREFIX.sub("", str(error)).split())
