"""`check`, `errcheck`, `require`, `expect` and `returns_status`, and the two variables."""

import ctypes
import logging
import pickle
import sys

import numpy as np
import pytest
from cuda.bindings import nvrtc, runtime
from cuda.pathfinder import load_nvidia_dynamic_lib

import tensorsan as ts
from commands import call
from tensorsan import status
from tensorsan.status._libraries import LIBRARIES

SUCCESS = runtime.cudaError_t.cudaSuccess


def error_of(function, *args, **kwargs):
    with pytest.raises(status.StatusError) as caught:
        function(*args, **kwargs)
    return caught.value


@pytest.mark.parametrize("_again_by_the_short_way", range(2))
def test_success_returns_the_values(_again_by_the_short_way):
    results = [SUCCESS, (SUCCESS,), (SUCCESS, 0), (SUCCESS, 1, 2), 0, np.int32(0), ctypes.c_int(0)]
    assert [status.check(result) for result in results] == [None, None, 0, (1, 2), None, None, None]
    assert status.check(nvrtc.nvrtcVersion())[0] >= 12


def test_a_call_with_no_driver_or_no_such_device():
    with pytest.raises(status.CudaError) as caught:
        status.check(runtime.cudaSetDevice(999), message="picking a GPU")
    error, line = caught.value, sys._getframe().f_lineno - 1
    assert error.status.name in ("cudaErrorInsufficientDriver", "cudaErrorNoDevice", "cudaErrorInvalidDevice")
    function = "test_a_call_with_no_driver_or_no_such_device"
    assert (error.message, error.file, error.function, error.line) == ("picking a GPU", __file__, function, line)
    assert str(error).startswith(f"picking a GPU: CUDA error {error.status.code}: {error.status.name} (")
    assert f"{__file__}:{line} in {function}" in str(error) and error.status.advice in str(error)
    assert isinstance(error, ts.TensorsanError) and not isinstance(error, MemoryError)


def test_a_compile_error():
    program = status.check(nvrtc.nvrtcCreateProgram(b"__global__ void k() { oops; }", b"k.cu", 0, [], []))
    error = error_of(status.check, nvrtc.nvrtcCompileProgram(program, 0, []))
    assert type(error) is status.NvrtcError and error.status.name == "NVRTC_ERROR_COMPILATION"
    status.check(nvrtc.nvrtcDestroyProgram(program))


def test_errcheck_on_a_real_library():
    version = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path).nvrtcVersion
    version.errcheck = status.errcheck("nvrtc")
    major = ctypes.c_int()
    assert version(ctypes.byref(major), ctypes.byref(ctypes.c_int())) == 0 and major.value >= 12
    error = error_of(version, None, None)
    assert (error.status.name, error.message, error.function) == (
        "NVRTC_ERROR_INVALID_INPUT",
        "nvrtcVersion",
        "error_of",
    )


@pytest.mark.parametrize(
    ("library", "code"),
    [("cuda", 600), ("cuda_driver", 600), ("hip", 600), ("nccl", 7), ("rocblas", 7), ("rocblas", 12)],
)
def test_what_is_no_failure_does_not_raise(library, code):
    assert status.check((code, "value"), library) == "value"


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("code", [98765, -1])
def test_an_unknown_code_raises_with_its_number(library, code):
    error = error_of(status.check, code, library)
    assert type(error) is LIBRARIES[library].error and error.status.code == code and f" {code}: " in str(error)


@pytest.mark.parametrize(("library", "code", "memory"), [("cuda", 2, True), ("cublas", 3, True), ("cudnn", 3, False)])
def test_errors_pickle(library, code, memory):
    error = error_of(status.check, code, library, message="step 3")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert isinstance(copy, LIBRARIES[library].error) and isinstance(copy, MemoryError) == memory
    assert str(type(error)("as a DataLoader makes it")) == "as a DataLoader makes it"


def test_logging_says_the_same_and_goes_on(caplog):
    for on_fault in ("log", "raise"):
        try:
            assert status.check((700, "value"), "cuda", message="100%", on_fault=on_fault) == "value"
        except status.CudaError as error:
            (record,) = caplog.records
            assert (record.message, record.levelname, record.lineno) == (str(error), "ERROR", error.line)
    assert "must restart" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "options", "error", "complaint"),
    [
        ((False,), {}, TypeError, "use require"),
        ((None, "cuda"), {}, TypeError, "use require"),
        (((),), {}, TypeError, "a status is an enum"),
        ((0.0, "cuda"), {}, TypeError, "a status is an enum"),
        ((13,), {}, ValueError, "returned 13, which means something else in each library"),
        ((0, "cublass"), {}, ValueError, "unknown library 'cublass'"),
        ((SUCCESS, "cublas"), {}, ValueError, "is a status of cuda, not of cublas"),
        ((SUCCESS,), {"on_fault": "abort"}, ValueError, "must be 'raise' or 'log'"),
    ],
)
def test_a_wrong_call_never_passes_for_a_success(arguments, options, error, complaint):
    status.check(0), status.check(0, "cuda"), status.check(SUCCESS)
    for _ in range(2):
        with pytest.raises(error, match=complaint):
            status.check(*arguments, **options)


def test_require_refuses_only_none_and_false():
    for fine in (0, "", [], True, np.zeros(3)):
        assert status.require(fine, "making it") is fine
    assert str(error_of(status.require, None, "the engine")).startswith("the engine (got None): TensorRT error")


def test_expect():
    assert status.expect([0], "not empty") is True
    assert error_of(status.expect, 0, "size must be positive").status == status.lookup("plugin", 2)
    assert error_of(status.expect, False, "no FP8", "not_supported").status.code == 3
    assert type(error_of(status.expect, False, "", status=status.lookup("cublas", 7))) is status.CublasError
    assert status.expect(False, "only logged", on_fault="log") is False
    with pytest.raises(TypeError, match="the condition first"):
        status.expect("size must be positive", False)
    with pytest.raises(ValueError, match="is not a failure"):
        status.expect(False, "never", 0)


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("body", "code", "logged"),
    [
        (lambda: None, 0, None),
        (lambda: True, 0, None),
        (lambda: False, 1, None),
        (lambda: 4, 4, None),
        (lambda: "fine", 1, TypeError),
        (lambda: status.expect(False, "bad"), 2, status.PluginError),
        (lambda: status.check(700, "cuda"), 1, status.CudaError),
        (lambda: throw(NotImplementedError()), 3, NotImplementedError),
        (lambda: throw(KeyboardInterrupt()), 1, KeyboardInterrupt),
    ],
)
def test_a_callback_from_c_returns_a_status(body, code, logged, caplog):
    assert ctypes.CFUNCTYPE(ctypes.c_int)(status.returns_status(body))() == code
    assert [record.exc_info[0] for record in caplog.records] == ([logged] if logged else [])


def python(tmp_path, program, *flags, **options):
    (tmp_path / "program.py").write_text(program)
    return call(sys.executable, *flags, "program.py", cwd=tmp_path, **options)


def test_it_needs_no_other_package_and_survives_optimisation(tmp_path):
    program = """if True:
        import sys, tensorsan as ts
        try:
            ts.status.expect(False, "still checked")
        finally:
            print([name for name in sys.modules if name.startswith(("cuda", "nvmath", "tensorrt", "numpy", "torch"))])
    """
    done = python(tmp_path, program, "-O")
    assert done.stdout == "[]\n" and "PluginError: still checked" in done.stderr


@pytest.mark.parametrize("failure", ['ts.status.check(2, "cuda")', 'ts.check(float("nan"))'])
def test_the_debugger_opens_in_the_callers_frame(tmp_path, failure):
    program = f"import tensorsan as ts\ndef step(secret):\n    {failure}\nstep(41)"
    done = python(tmp_path, program, stdin="p secret + 1\nc\n", TENSORSAN_BREAK="1")
    assert "program.py(3)step()" in done.stdout and "(Pdb) 42" in done.stdout and done.returncode == 1


def test_an_editors_debugger_is_respected(monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(setting))
    for setting in ("0", "1"):
        monkeypatch.setenv("TENSORSAN_BREAK", setting)
        error_of(status.check, 2, "cuda")
    assert stops == ["1"]


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ("", ""),
        ("DEBUG", "polling returned cudaErrorNotReady, which is not a failure\n"),
        ("loud", "TENSORSAN_LOG is 'loud'"),
    ],
)
def test_the_log_variable_adds_no_handler(tmp_path, level, expected):
    program = """if True:
        import logging, tensorsan as ts, tensorsan.tensorrt
        ts.status.check(600, "cuda", message="polling")
        loggers = [logging.root, *map(logging.getLogger, logging.root.manager.loggerDict)]
        print(logging.root.level, [each.name for each in loggers if each.handlers])
    """
    done = python(tmp_path, program, TENSORSAN_LOG=level)
    assert done.stdout == f"{logging.WARNING} []\n"
    assert done.stderr.startswith(expected) and done.stderr.count("\n") == bool(level)


def test_no_kind_of_false_passes_for_a_success():
    assert [status.returns_status(lambda each=each: each)() for each in (np.True_, np.False_)] == [0, 1]
    assert status.require(np.True_, "parsing") and status.require(0, "counting") == 0
    with pytest.raises(status.TensorRTError):
        status.require(np.False_, "parsing")
    with pytest.raises(TypeError, match="use require"):
        status.errcheck("cuda")(False, None, ())
