"""Watching NumPy and pandas changes nothing that a program can see."""

import asyncio
import contextlib
import ctypes
import io
import pickle
import sys
import threading
import traceback
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest

from tensorsan._frontends.numpy import value_stack
from tensorsan._frontends.numpy.frontend import watch

X = np.array([0.0, -1.0, 1e308, 2.0])


@contextlib.contextmanager
def watched():
    end = watch()
    try:
        yield
    finally:
        end()


def errors():
    return [(X / 0).tobytes(), np.log(X).tobytes(), (X * X).tobytes(), X.astype("f2").tobytes(), str(X[0] / X[0])]


def states():
    seen = [np.geterr(), np.geterrcall(), np.getbufsize(), np.seterr(over="ignore"), errors()]
    with np.errstate(all="ignore", divide="warn"):
        seen += [np.geterr(), errors()]
    return [*seen, np.seterr(over="warn"), np.geterr()]


def callbacks():
    heard, log = [], io.StringIO()
    with np.errstate(divide="call", call=lambda *what: heard.append(what)):
        errors()
    before = np.seterrcall(log)
    with np.errstate(invalid="log"):
        errors()
    errors()
    return heard, log.getvalue(), before, np.seterrcall(None) is log


def failures():
    def as_error():
        warnings.simplefilter("error")
        np.log(X)

    found = []
    strict = np.errstate(invalid="raise")(errors)
    for fail in (strict, lambda: np.seterr(all="loud"), lambda: pd.Series([1]).shift(1.5), as_error):
        try:
            fail()
        except Exception as error:
            found.append(
                (repr(error), [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)])
            )
    return found


def thread():
    seen = []
    with np.errstate(all="raise"):
        worker = threading.Thread(target=lambda: seen.extend([np.geterr(), errors()]))
        worker.start()
        worker.join()
    return seen


def lifetimes():
    operand = X.copy()
    result = operand / 0
    result.resize(8, refcheck=True)
    references = weakref.ref(operand), weakref.ref(result)
    del operand, result
    return [each() for each in references], sys.gettrace(), sys._getframe().f_trace


def vectorized():
    """NumPy warns again of the flags that the last call has left in the processor."""
    return np.vectorize(lambda x: np.float64(x) / 0, otypes="d")(X).tobytes()


def tables():
    df = pd.read_csv(io.StringIO("a,b\n1,\n0,0,0\n0,0"), on_bad_lines="warn")
    scaled = np.log(df / df.shift())
    return scaled.values.tobytes(), pickle.loads(pickle.dumps((pd.merge, pd.Series.shift)))[0] is pd.merge


@pytest.mark.parametrize("program", [errors, states, callbacks, failures, thread, lifetimes, vectorized, tables])
@pytest.mark.parametrize("action", ["always", "default"])
def test_program_sees_the_same(program, action):
    outcomes = []
    for context in (contextlib.nullcontext, watched):
        with warnings.catch_warnings(record=True) as caught, context():
            warnings.simplefilter(action)
            result = program(), program()
        outcomes.append((result, [(each.category, str(each.message), each.filename, each.lineno) for each in caught]))
    assert outcomes[0] == outcomes[1]


def test_state_that_was_set_in_a_trace_outlives_it():
    with np.errstate():
        with watched():
            np.seterr(divide="raise")
        assert (np.geterr()["divide"], np.geterr()["over"], np.geterrcall()) == ("raise", "warn", None)


def test_heights_of_the_stack_are_those_of_the_interpreter():
    """Reading a slot above the stack could crash, so the reckoning is held to the truth on all kinds of code."""
    compared, wrong = set(), []

    def step(frame, event, _):
        """The interpreter notes the top of the stack before a line, and in Python 3.11 before each instruction."""
        frame.f_trace_opcodes = sys.version_info < (3, 12)
        code, offset = frame.f_code, frame.f_lasti
        if event in ("line", "opcode"):
            top = ctypes.c_int.from_address(value_stack._data_of(frame) + value_stack._SLOTS - 8).value
            span = value_stack._operand_slots(code).get(offset)
            names = value_stack._instructions(code)[offset].opname == "CALL_KW"
            compared.add((code, offset))
            reckoned = value_stack._variables(code) + value_stack.stack_heights(code)[offset]
            if top != (span.stop + names if span else reckoned):
                wrong.append((code, offset))
        return step

    async def work():
        async def items():
            yield await asyncio.sleep(0, 1 + len(wrong))

        with contextlib.suppress(KeyError):
            return [each * 2 async for each in items()], {}[max(1, 2, key=abs)]

    before = sys.gettrace()
    sys.settrace(step)
    try:
        asyncio.run(work())
        traceback.format_stack(limit=3)
    finally:
        sys.settrace(before)
    assert len(compared) > 500 and not wrong, wrong
