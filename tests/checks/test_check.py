"""Modes, containers, `checked`, and what a failure says."""

import asyncio
import collections
import dataclasses
import datetime
import logging
import subprocess
import sys

import numpy as np
import pytest
import torch

import tensorsan as ts
from tensorsan._checks import on_failure

GOOD, TINY, BAD = np.float32([0, 1]), np.float32([1, 1e-40]), np.float32([1, np.nan])


def failure(x, *arguments, **options):
    with pytest.raises(ts.NumericsError) as caught:
        ts.check(x, *arguments, **options)
    return caught.value


def reactions(caplog, **options):
    """For a good, a subnormal and a NaN array: I for info, W for a warning, F for failing."""
    seen = []
    for array in (GOOD, TINY, BAD):
        caplog.clear()
        try:
            assert ts.check(array, **options) is array
            failed = ""
        except ts.NumericsError:
            failed = "F"
        seen.append("".join(record.levelname[0] for record in caplog.records) + failed or "-")
    return " ".join(seen)


@pytest.mark.parametrize(
    ("spellings", "wanted"),
    [
        (["off", "OFF", 0, 8, "0x8", ts.Mode.OFF], "- - -"),
        (["fail", " Fail ", "0xC", "014", 12, ts.Mode.FAIL], "- - F"),
        (["fail,subnormal", "subnormal", 4, "4", ts.Mode.FAIL | ts.Mode.SUBNORMAL, ts.Mode.SUBNORMAL], "- F F"),
        (["warn", 10, ts.Mode.WARN], "- - W"),
        (["subnormal, WARN", 2], "- W W"),
        (["info", 9, 1], "I I I"),
        (["info|warn|fail", "0xf"], "I I WF"),
    ],
)
def test_modes(spellings, wanted, caplog, monkeypatch):
    for mode in spellings:
        monkeypatch.setenv("TENSORSAN_CHECK", "warn")
        assert reactions(caplog, mode=mode) == wanted, mode
        if not isinstance(mode, ts.Mode):
            monkeypatch.setenv("TENSORSAN_CHECK", str(mode))
            assert reactions(caplog) == wanted, mode


def test_the_default_is_fail(caplog, monkeypatch):
    assert reactions(caplog) == "- - F"
    monkeypatch.setenv("TENSORSAN_CHECK", "")
    assert reactions(caplog) == "- - F"


@pytest.mark.parametrize("mode", ["yes", "off,fail", "fail,", 16, -1, "08", "4.0"])
def test_other_modes_list_the_choices(mode, monkeypatch):
    with pytest.raises(ValueError, match=r"mode is .*off.*info, warn, fail and subnormal"):
        ts.check(GOOD, mode=mode)
    monkeypatch.setenv("TENSORSAN_CHECK", str(mode))
    with pytest.raises(ValueError, match="TENSORSAN_CHECK is"):
        ts.check(GOOD)


@pytest.mark.parametrize("mode", [True, False, 4.0, ["fail"]])
def test_modes_of_other_types_do_too(mode):
    with pytest.raises(TypeError, match="the choices"):
        ts.check(GOOD, mode=mode)


def test_info_shows_without_any_logging_set_up():
    program = "import tensorsan as ts; ts.check([1.0, 0.0], 'pair', mode='info')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pair in <module> (<string>:1): float64 [2] on cpu; 2 finite, 1 zero" in done.stderr


def test_the_message_and_the_report(backend):
    array = np.arange(24, dtype=np.float32).reshape(3, 8)
    array[1, 4], array[2, 4] = np.nan, -np.inf
    error = failure({"layer": [GOOD, backend.place(array)]}, "state")
    first, outline, *rest = str(error).splitlines()
    assert first.startswith("state['layer'][1] in failure (") and first.endswith("): 1 NaN, 1 -Inf in 24 values")
    assert outline.startswith("  array   float32 [3, 8] on ") and outline.endswith("largest finite magnitude 23")
    assert rest == [
        "  first   [1, 4]",
        "  around  [1, 1:8] = [9, 10, 11, nan, 13, 14, 15]",
        "  damage  only in [:, 4], one column",
    ]
    (finding,) = ts.Report.from_json(error.report.to_json()).findings
    assert (finding.origin.tensor, finding.origin.file) == ("state['layer'][1]", __file__)
    assert (finding.values.nan, finding.values.first_bad) == (1, (1, 4))


@pytest.mark.parametrize(
    ("shape", "where", "damage"),
    [
        ((4, 5), np.s_[...], "every value"),
        ((4, 5), np.s_[2], "all of [2, :], one row"),
        ((2, 3, 4, 5), np.s_[:, 1], "all of [:, 1, :, :], one channel"),
        ((2, 3, 4), np.s_[..., 3], "all of [:, :, 3], one channel"),
        ((2, 3, 4), np.s_[1, 2], "all of [1, 2, :], one row"),
        ((2, 3, 4), np.s_[1, ::2], "only in [1, :, :], one sample"),
        ((1, 3, 4), np.s_[0, 1], "all of [0, 1, :], one row"),
        ((9,), np.s_[6:], "every value from [6] on"),
        ((4, 5), np.s_[::2, ::2], None),
    ],
)
def test_the_shape_of_the_damage(shape, where, damage):
    array = np.ones(shape)
    array[where] = np.inf
    rows = dict(line.split(maxsplit=1) for line in str(failure(array)).splitlines()[1:])
    assert rows.get("damage") == damage


def test_masked_places_do_not_pass_for_damage():
    message = str(failure(np.ma.array([np.nan, np.nan, 1, np.nan], mask=[1, 0, 0, 0])))
    assert message.endswith("around  [0:4] = [--, nan, 1, nan]")


def test_a_subnormal_is_located_too():
    array = np.ones((5, 7), np.float16)
    array[3, 2] = array[4, 0] = 1e-7
    assert "first   [3, 2]" in str(failure(array, mode=4))


@dataclasses.dataclass
class Batch:
    pixels: object
    label: str = "cat"


def test_paths_in_containers():
    pair = collections.namedtuple("Pair", "left right")
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
    model[1].running_var.fill_(torch.inf)
    tree = {"a": pair(GOOD, (None, "text", BAD)), 7: Batch([1.0, np.inf]), "model": model, "loss": np.nan, "step": 3}
    paths = [finding.origin.tensor for finding in failure(tree).report.findings]
    assert paths == ["x['a'].right[2]", "x[7].pixels", "x['model'].1.running_var", "x['loss']"]


def test_real_state_dicts_pass():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "dtype": torch.float16}
    assert ts.check(checkpoint) is checkpoint


def test_many_failures_are_all_reported_and_few_spelled_out():
    error = failure([BAD] * 40)
    assert len(error.report.findings) == 40
    assert str(error).count("1 NaN") == 5 and str(error).endswith("and 35 more that failed")


def test_names_stay_text():
    assert "\x1b" not in str(failure({"\x1b[2J": BAD}, "\x1b[31m"))


def cyclic():
    items = [GOOD]
    items.append({"again": items})
    return items


def deep():
    nest = GOOD
    for _ in range(5000):
        nest = [nest]
    return nest


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: "nan", TypeError, "a string is not an array"),
        (lambda: None, TypeError, "None is not an array"),
        (lambda: ["a", "b"], TypeError, "strings"),
        (lambda: np.array([1.0, None]), TypeError, "an object array"),
        (lambda: np.array(["a"]), TypeError, "array of <U1"),
        (lambda: {"k": logging.root}, TypeError, r"x\['k'\]: a RootLogger is not an array"),
        (lambda: (item for item in [BAD]), TypeError, "generator"),
        (cyclic, ValueError, r"cyclic container: x\[1\]\['again'\] is x itself"),
        (deep, ValueError, "nested more than"),
    ],
)
def test_bad_input_is_named(make, error, words):
    for call in (ts.check, ts.describe):
        with pytest.raises(error, match=words):
            call(make())
    with pytest.raises((TypeError, ValueError)):
        ts.census(make())


def test_a_hook_sees_the_failing_array_first():
    seen = []
    remove = on_failure(lambda array, path: seen.append((array is BAD, path)))
    try:
        failure([GOOD, BAD])
    finally:
        remove()
    failure(BAD)
    assert seen == [(True, "x[1]")]


def test_checked_stops_at_a_bad_input_and_says_which():
    calls = []

    @ts.checked
    def axpy(alpha, x, *more, limit=np.inf, **named):
        calls.append(alpha)
        return {"y": x * alpha}

    assert axpy(2, GOOD, limit=np.inf, names=np.array(["a"]), file=sys.stdout)["y"].tolist() == [0, 2]
    for call, words in [
        (lambda: axpy(1, BAD), r"input x of .*axpy \(.*test_check.py:\d+\): 1 NaN"),
        (lambda: axpy(1, GOOD, GOOD, [BAD]), r"input more\[1\]\[0\] of"),
        (lambda: axpy(1, GOOD, bias=BAD), "input bias of"),
        (lambda: axpy(np.nan, x=GOOD), r"output <result>\['y'\] of"),
    ]:
        with pytest.raises(ts.NumericsError, match=words):
            call()
    assert len(calls) == 2


def test_write_only_arguments_are_checked_as_outputs():
    @ts.checked(write_only=("out",))
    def fill(out, count):
        out[:count] = 0
        return out

    assert fill(BAD.copy(), 2).tolist() == [0, 0]
    with pytest.raises(ts.NumericsError, match="output out of") as caught:
        fill(out=BAD.copy(), count=1)
    assert len(caught.value.report.findings) == 1
    with pytest.raises(ValueError, match="output"):
        ts.checked(write_only=["output"])(fill)


def test_checked_methods_coroutines_and_builtins(caplog):
    class Model(torch.nn.Module):
        @ts.checked(mode="warn")
        def forward(self, x):
            return x.sum().item()

    @ts.checked
    async def fetch():
        return BAD

    Model()(torch.tensor(BAD))
    assert [record.message.split(" of ")[0] for record in caplog.records] == ["input x", "output <result>"]
    with pytest.raises(ts.NumericsError):
        asyncio.run(fetch())
    with pytest.raises(ts.NumericsError, match="output"):
        ts.checked(torch.log)(torch.zeros(1))
    with pytest.raises(TypeError, match="mode="):
        ts.checked("warn")


def test_doctor():
    done = subprocess.run([sys.executable, "-m", "tensorsan", "doctor"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert np.__version__ in done.stdout and done.stdout.count("self-test passed") >= 3


@pytest.mark.parametrize("mode", ["info", "warn", "warn,subnormal"])
def test_a_hook_is_not_called_when_the_mode_only_logs(mode):
    seen = []
    remove = on_failure(lambda array, path: seen.append(path))
    try:
        ts.check(BAD, mode=mode)
        ts.checked(mode=mode)(lambda x: x)(BAD)
    finally:
        remove()
    assert seen == []


def test_labels_and_dates_in_a_container_are_passed_over_but_not_alone():
    batch = {"ids": np.array(["a"]), "day": np.datetime64("2020"), "at": datetime.date.min, "none": np.zeros(2, "V0")}
    assert "x['x']" in str(failure({**batch, "x": BAD}))
    for text in (batch["ids"], batch.keys()):
        with pytest.raises(TypeError, match="cannot check x"):
            ts.check(text)


def test_checked_keeps_static_and_class_methods():
    class Ops:
        static = ts.checked(staticmethod(lambda x: x))
        bound = ts.checked(classmethod(lambda cls, x: x))

    for method in (Ops().static, Ops().bound):
        assert method(GOOD) is GOOD
        with pytest.raises(ts.NumericsError, match="input x"):
            method(BAD)


def test_checked_keeps_a_keyword_apart_from_a_positional_argument_of_its_name():
    for function, name in ((lambda x, /, **options: None, "x"), (lambda *args, **options: None, "args")):
        with pytest.raises(ts.NumericsError, match=f"^input {name}"):
            ts.checked(function)(BAD, **{name: GOOD})
        with pytest.raises(ts.NumericsError, match=rf"^input options\['{name}'\]"):
            ts.checked(function)(GOOD, **{name: BAD})


def test_all_the_extra_keywords_may_be_write_only():
    @ts.checked(write_only="outs")
    def fill(*, value, **outs):
        outs["y"][:] = 1 / value

    fill(value=np.ones(2), y=BAD.copy())
    with pytest.raises(ts.NumericsError, match=r"^input value"):
        fill(value=BAD, y=GOOD.copy())
    with np.errstate(divide="ignore"), pytest.raises(ts.NumericsError, match=r"^output y"):
        fill(value=GOOD, y=GOOD.copy())


def test_a_callable_object_is_checked_as_its_method_would_be():
    class Fetch:
        async def __call__(self):
            return BAD

    class Stream:
        def __call__(self):
            yield BAD

    with pytest.raises(ts.NumericsError, match=r"^output <result> of Fetch"):
        asyncio.run(ts.checked(Fetch())())
    with pytest.raises(TypeError, match="cannot see the results of Stream"):
        ts.checked(Stream())
