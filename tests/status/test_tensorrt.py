"""`tensorsan.tensorrt`, against the real dispatch and RTX flavours. Neither needs a GPU for this."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
import tensorrt_dispatch_bindings as dispatch
import tensorrt_rtx as rtx

import tensorsan as ts
from commands import call
from tensorsan import tensorrt

flavours = pytest.mark.parametrize("trt", [dispatch, rtx], ids=["dispatch", "rtx"])
SEVERITIES = ["INTERNAL_ERROR", "ERROR", "WARNING", "INFO", "VERBOSE"]
LEVELS = [logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG]


@pytest.fixture(autouse=True)
def no_earlier_errors():
    with pytest.raises(ts.status.TensorRTError):
        ts.status.require(None, "")
    with pytest.raises(ts.status.TensorRTError):
        ts.status.require(None, "")


@flavours
def test_each_severity_is_one_record(trt, caplog):
    caplog.set_level(logging.DEBUG)
    for name in SEVERITIES:
        tensorrt.logger(trt).log(getattr(trt.ILogger.Severity, name), "100% of\ntwo lines\n")
    assert caplog.record_tuples == [("tensorsan.tensorrt", level, "100% of\ntwo lines") for level in LEVELS]


def test_threads_lose_and_mix_nothing(caplog):
    logger = tensorrt.logger(dispatch, to=logging.getLogger("engine"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: logger.log(logger.ERROR, str(number)), range(1000)))
    assert sorted(int(record.message) for record in caplog.records if record.name == "engine") == list(range(1000))


def test_a_runtime_with_no_gpu_logs_through_the_bridge(tmp_path):
    program = """if True:
        import logging, os, tensorrt_dispatch_bindings as trt, tensorsan as ts, tensorsan.tensorrt
        logging.basicConfig(format="%(levelname)s %(name)s %(message)s")
        runtime = trt.Runtime(tensorsan.tensorrt.logger())
        try:
            ts.status.require(None, "starting")
        except ts.status.TensorRTError:
            logging.exception("")
        os._exit(0)  # TensorRT crashes when it frees a runtime that has no driver
    """
    printed = call(sys.executable, "-c", program, cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stderr
    assert printed.startswith("ERROR tensorsan.tensorrt ") and "TensorRTError: starting (got None)" in printed
    assert ts.status.explain(printed)[0].name in ("cudaErrorInsufficientDriver", "cudaErrorNoDevice")
    assert "\n  cause   CUDA error " in printed


def parser():
    builder = rtx.Builder(tensorrt.logger(rtx))
    network = builder.create_network()
    return builder, network, rtx.OnnxParser(network, tensorrt.logger(rtx))


def model(body):
    header = '<ir_version: 9, opset_import: ["": 17]> g (float[2, 3] x, float[4, 5] y) => (float[2, 3] z)'
    return onnx.parser.parse_model(f"{header} {{ {body} }}").SerializeToString()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"not a model", "Failed to parse"),
        (model("z = NoSuchOp(x)"), "NoSuchOp"),
        (model("z = Add(x, y)"), "conformable"),
    ],
    ids=["bytes", "op", "shapes"],
)
def test_rtx_refuses_a_bad_onnx_file(tmp_path, content, complaint):
    (tmp_path / "bad.onnx").write_bytes(content)
    *_keep, reader = parser()
    with pytest.raises(
        ts.status.TensorRTError, match=f"(?s)^parsing bad.onnx .got False.*logged.*{complaint}"
    ) as caught:
        ts.status.require(reader.parse_from_file(str(tmp_path / "bad.onnx")), "parsing bad.onnx")
    assert (caught.value.file, caught.value.status.library) == (__file__, "tensorrt")


def test_errors_before_a_success_are_not_blamed_later():
    *_keep, reader = parser()
    assert not reader.parse(model("z = NoSuchOp(x)"))
    *_keep, reader = parser()
    assert ts.status.require(reader.parse(model("z = Relu(x)")), "parsing") is True
    with pytest.raises(ts.status.TensorRTError) as caught:
        ts.status.require(None, "building")
    assert "NoSuchOp" not in str(caught.value)


def test_the_recorder_gets_real_errors(caplog):
    builder, network, _ = parser()
    builder.error_recorder = recorder = tensorrt.error_recorder(rtx)
    with pytest.raises(ts.status.TensorRTError, match="at least one output") as caught:
        ts.status.require(builder.build_serialized_network(network, builder.create_builder_config()), "building")
    ((status, text),) = recorder.errors
    assert caught.value.status == status and status.failure and caplog.text.count("at least one output") == 1
    # Through the base class, these go to C++ and back.
    interface = rtx.IErrorRecorder
    assert (interface.num_errors(recorder), interface.get_error_desc(recorder, 0)) == (1, text)
    assert int(interface.get_error_code(recorder, 0)) == status.code
    interface.clear(recorder)
    assert recorder.errors == [] and recorder.get_error_desc(0) == ""


@flavours
def test_the_recorder_is_bounded(trt, caplog):
    caplog.set_level(logging.CRITICAL, "tensorsan.tensorrt")
    recorder = tensorrt.error_recorder(trt)
    for _ in range(1025):
        assert not recorder.has_overflowed()
        recorder.report_error(trt.ErrorCodeTRT.FAILED_ALLOCATION, "no room")
    assert recorder.has_overflowed() and recorder.num_errors() == 1024
    with pytest.raises(MemoryError, match="FAILED_ALLOCATION"):
        ts.status.require(False, "building")


@flavours
def test_a_handler_writes_into_the_applications_logger(trt):
    class Application(trt.ILogger):
        def log(self, severity, msg):
            seen.append((severity.name, msg))

    seen, plugin = [], logging.Logger("plugin")
    plugin.addHandler(tensorrt.Handler(Application()))
    for level in (*LEVELS, 25, 1):
        plugin.log(level, "at %d", level)
    assert seen == [*zip(SEVERITIES, map("at {}".format, LEVELS), strict=True), ("INFO", "at 25"), ("VERBOSE", "at 1")]


def test_a_handler_and_the_bridge_make_no_loop(caplog, monkeypatch):
    bridge = tensorrt.logger(dispatch)
    monkeypatch.setattr(logging.root, "handlers", [*logging.root.handlers, tensorrt.Handler(bridge)])
    bridge.log(bridge.WARNING, "once")
    assert caplog.messages == ["once"]


def test_two_flavours_must_be_told_apart():
    with pytest.raises(ts.TensorsanError, match="pass the module that you mean"):
        tensorrt.logger()
    assert tensorrt.logger(rtx) is tensorrt.logger(rtx) is not tensorrt.logger(dispatch)


def stored_as(x, layout):
    """As NvInferRuntime.h defines the layouts, with NaN in the padding."""
    if layout == "LINEAR":
        return x
    vector = int(layout.lstrip("CDHW") or 1)
    axis = x.ndim - (4 if "D" in layout else 3)
    padding = [(0, -x.shape[axis] % vector * (each == axis)) for each in range(x.ndim)]
    x = np.pad(x, padding, constant_values=np.nan)
    if layout.startswith("C"):
        x, axis = x.reshape(*x.shape[:axis], -1, vector, *x.shape[axis + 1 :]), axis + 1
    return np.ascontiguousarray(np.moveaxis(x, axis, -1))


@pytest.mark.parametrize("layout", [name for name in rtx.TensorFormat.__members__ if not name.startswith("DLA")])
@pytest.mark.parametrize("channels", [1, 32, 35])
def test_a_view_reads_every_layout(layout, channels):
    x = np.random.default_rng(0).normal(size=(2, channels, *[3] * ("D" in layout), 4, 5)).astype(np.float16)
    x[1, -1, ..., 2, 3], x[1, channels // 2, ..., 3, 1] = np.nan, np.inf
    descriptor, memory = rtx.PluginTensorDesc(), stored_as(x, layout)
    descriptor.type, descriptor.dims, descriptor.format = rtx.float16, x.shape, getattr(rtx.TensorFormat, layout)
    view = tensorrt.view(descriptor, memory.ctypes.data, device="cpu")
    assert ts.census(view) == ts.census(x)
    with pytest.raises(ts.NumericsError) as caught:
        ts.check(view)
    assert caught.value.report.findings[0].values.first_bad == ts.census(x).first_bad


def test_a_view_says_what_it_cannot_know(caplog):
    descriptor, x = dispatch.PluginTensorDesc(), np.float32([1, 2])
    descriptor.dims = x.shape
    assert ts.census(tensorrt.view(descriptor, x.ctypes.data, device="cpu")).max_abs == 2
    assert "taken as LINEAR" in caplog.text
    for options, complaint in [
        ({"layout": "dla_linear"}, "cannot be read"),
        ({"layout": "HWC"}, "cannot have the layout"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            tensorrt.view(descriptor, x.ctypes.data, device="cpu", **options)
    with pytest.raises(ValueError, match="needs the stream"):
        tensorrt.view(descriptor, x.ctypes.data)


@flavours
def test_the_listener_reports_the_first_bad_tensor(trt, caplog):
    listener = tensorrt.debug_listener(trt, ignore=["*mask"])
    assert isinstance(listener, trt.IDebugListener) and listener.report.verdict == "incomplete"

    def show(name, x, kind):
        listener.process_debug_tensor(x.ctypes.data, trt.TensorLocation.HOST, kind, trt.Dims(x.shape), name, 0)

    show("ids", np.int64([1, 2]), trt.int64)
    show("causal_mask", np.float32([0, -np.inf]), trt.float32)
    listener.check()
    assert listener.report.verdict == "clean"
    show("scores", np.array([[1, 2], [np.inf, 3]], ml_dtypes.bfloat16), trt.bfloat16)
    show("weights", np.float16([np.nan]), trt.float16)
    with pytest.raises(ts.NumericsError, match=r"scores in the engine: 1 \+Inf in 4 values") as caught:
        listener.check()
    (finding,) = caught.value.report.findings
    assert (finding.origin.tensor, finding.values.first_bad) == ("scores", (1, 0)) and len(caplog.records) == 1
    assert [name for name, census in listener.censuses.items() if census.finite] == ["ids"]
    listener.clear()
    listener.process_debug_tensor(0, trt.TensorLocation.HOST, trt.float32, trt.Dims([3]), "lost", 0)
    assert [gap.what for gap in listener.report.unchecked] == ["the tensor lost"]
