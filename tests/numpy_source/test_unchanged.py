"""Watching NumPy and pandas changes nothing that a program can see."""

import asyncio
import contextlib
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


def tables():
    df = pd.read_csv(io.StringIO("a,b\n1,\n0,0,0\n0,0"), on_bad_lines="warn")
    scaled = np.log(df / df.shift())
    return scaled.values.tobytes(), pickle.loads(pickle.dumps((pd.merge, pd.Series.shift)))[0] is pd.merge


@pytest.mark.parametrize("program", [errors, states, callbacks, failures, thread, lifetimes, tables])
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
    import ctypes

    compared, heights = [0], {}

    def step(frame, event, _):
        frame.f_trace_opcodes = True
        code = frame.f_code
        slots = heights[code] if code in heights else heights.setdefault(code, value_stack._operand_slots(code))
        if event == "opcode" and (span := slots.get(frame.f_lasti)):
            top = ctypes.c_int.from_address(value_stack._data_of(frame) + value_stack._TOP).value
            names = value_stack._instructions(code)[frame.f_lasti].opname == "CALL_KW"
            compared[0] += 1
            if span.stop + names != top:
                compared.append((code, frame.f_lasti))
        return step

    async def work():
        async def items():
            yield await asyncio.sleep(0, 1 + len(heights))

        with contextlib.suppress(KeyError):
            return [each * 2 async for each in items()], {}[max(1, 2, key=abs)]

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True
    sys.settrace(step)
    try:
        asyncio.run(work())
        traceback.format_stack(limit=3)
    finally:
        sys.settrace(before)
    assert compared[0] > 500 and not compared[1:]
    assert all(value_stack.stack_heights(code) for code in heights)
