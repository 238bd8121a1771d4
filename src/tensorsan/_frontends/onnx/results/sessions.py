"""Every use of ONNX Runtime's private API. tests/compare/test_onnx_results.py fails when one of them moves."""

from __future__ import annotations

import sys
from typing import Any

import onnxruntime as ort

from tensorsan._frontends.onnx import kernels
from tensorsan._frontends.onnx.model import OnnxModel, load

Session = ort.capi.onnxruntime_inference_collection.Session
RUNS = tuple(name for name in vars(Session) if name.startswith("run"))
WATCHED = ("run", "run_with_ort_values")


def name_of(session: Any) -> str:
    return getattr(session, "_model_path", None) or "an ONNX model in memory"


def model_of(session: Any) -> OnnxModel:
    return load(name_of(session), session._model_bytes)


def is_own() -> bool:
    """Whether the session that is running is one of tensorsan's. Other wrappers may lie between."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename != kernels.__file__:
        frame = frame.f_back
    return frame is not None
