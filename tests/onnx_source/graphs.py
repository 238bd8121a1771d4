"""Small models, written in ONNX's own text format."""

import numpy as np
import onnx
from onnx import numpy_helper

from tensorsan._frontends.onnx import feeds
from tensorsan._frontends.onnx.model import load
from tensorsan._tracers.onnx import trace


def saved(folder, text, *, opset=21, name="model.onnx", **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1, "com.microsoft": 1, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), key) for key, array in weights.items())
    onnx.save(model, folder / name)
    return folder / name


def strictly(path, feed):
    """The report and the outputs, with every value rounded to its format."""
    model = load(path)
    return trace(model, feeds.prepare(model, feed)[0])


def half(*values):
    return np.array(values, np.float16)


def single(*values):
    return np.array(values, np.float32)


def distance(got, right):
    return np.linalg.norm(got.astype(float) - right) / np.linalg.norm(right.astype(float))
