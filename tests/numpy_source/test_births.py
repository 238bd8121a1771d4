"""A NaN or an Inf that NumPy or pandas made is blamed on its own line, but only where the link is shown."""

import contextlib
import gc
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import tensorsan as ts
from tensorsan._tracers.replay import replay
from tracing import blamed, clean

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def small_heap():
    """Writing up a finding walks the heap, which earlier tests have filled with whole libraries."""
    gc.freeze()
    yield
    gc.unfreeze()


def train(x):
    x = torch.as_tensor(x, dtype=torch.float32)
    torch.nn.Linear(x.shape[-1], 1)(x).square().mean().backward()


def table(rows=64, columns=4, seed=0):
    return np.random.default_rng(seed).uniform(1, 2, (rows, columns))


def frame():
    return pd.DataFrame({"age": table()[:, 0], "income": table()[:, 1], "country": 7.0})


@contextlib.contextmanager
def as_input(words, fix=""):
    """The one finding is where the value came in."""
    with ts.trace(on_fault="record") as trace:
        yield trace
    (finding,) = trace.report.findings
    assert finding.cause == "bad_input", finding
    assert words in finding.explanation and fix in finding.fix, finding


def only(trace):
    return trace.report.findings[0]


ON_THE_WAY = {
    "as it is": lambda x: x,
    "cast": lambda x: x.astype(np.float32),
    "shuffled batch": lambda x: x[np.random.default_rng(0).permutation(64)[:8]],
    "one sample": lambda x: x[5].copy(),
    "fewer columns": lambda x: x[:, [0, 2, 3]],
    "more columns": lambda x: np.hstack([table(seed=1), x]),
    "transposed": lambda x: x.T.copy(),
    "list": lambda x: x.tolist(),
}


@pytest.mark.parametrize("way", ON_THE_WAY)
def test_constant_column_is_followed_through_copies(way):
    x = table()
    x[:, 2] = 7
    with blamed("division_by_zero", phase="input") as trace:
        centred, deviation = x - x.mean(0), x.std(0)
        x = centred / deviation  # origin
        train(ON_THE_WAY[way](x))
    finding = only(trace)
    assert (finding.origin.op, finding.evidence, finding.uncertain) == ("numpy.divide", "0 / 0 at [0, 2]", None)
    assert "all of column 2" in finding.explanation and "dropping samples cannot help" in finding.fix


def test_causes():
    x = table()
    x[3, 1] = 0
    with blamed("division_by_zero") as trace:
        train(np.log(x))  # origin
    assert only(trace).evidence == "log(0) at [3, 1]"
    with blamed("domain_error"):
        y = np.sqrt(x - 0.5)  # origin
        train(y)
    with blamed("overflow"):
        y = np.exp(1 / (x + 1e-3))  # origin
        train(y)
    with blamed("cast_overflow"):
        y = (1 / (x + 1e-6)).astype(np.float16)  # origin
        train(y)


def test_silenced_errors_ops_in_place_and_large_temporaries():
    x = table(20_000)
    x[7] = 0
    with blamed("division_by_zero") as trace, np.errstate(all="ignore"):
        y = (x * 2) / x.sum(1, keepdims=True)  # origin
        train(y[:16].copy())
    assert "all of row 7" in only(trace).explanation
    with blamed("division_by_zero"):
        x /= x.sum(1, keepdims=True)  # origin
        train(x[:16].copy())


def test_inf_that_became_nan_is_blamed_where_it_was_born():
    x = table()
    x[3, 1] = 0
    with blamed("division_by_zero"):
        y = np.log(x)  # origin
        y = y - y.mean(0)
        train(y)


def test_write_into_a_tensors_memory():
    x = table().astype(np.float32)
    x[6, 1] = 0
    with blamed("division_by_zero") as trace:
        batch = torch.zeros(x.shape)
        staging = batch.numpy()
        np.log(x, out=staging)  # origin
        train(batch)
    assert only(trace).uncertain is None


def test_link_by_positions_says_so():
    x = table()
    x[3, 1] = -1
    with blamed("domain_error") as trace:
        y = np.sqrt(x)  # origin
        train(y * 2 + 1)
    assert "only the positions" in only(trace).uncertain


def test_harmless_nan_is_no_finding():
    with clean() as trace:
        y = np.log(table() - 1.5)
        train(np.nan_to_num(y))
    assert trace.report.warnings == trace.report.ignored == ()


def spoiled_after_cleaning(x, y):
    y = np.nan_to_num(y)
    y[3, 2] = y[9, 1] = -np.nan
    return y


def spoiled_by_hand(x, y):
    return np.where(x < 0, -y, x)[:, :3]


def other_data(x, y):
    z = table(seed=1)
    z[5, 0] = np.nan
    return z


@pytest.mark.parametrize("make", [spoiled_after_cleaning, spoiled_by_hand, other_data])
def test_unrelated_nan_is_only_a_candidate(make):
    x = table()
    x[3, 1] = -1
    with as_input("cell") as trace:
        y, line = np.sqrt(x), sys._getframe().f_lineno
        train(make(x, y))
    assert f"{__file__}:{line} (numpy.sqrt)" in only(trace).uncertain


def test_nan_that_an_op_only_passed_on_is_not_blamed_on_it():
    x = table()
    x[3, 1], x[40, 2] = -1, -np.nan
    with as_input("one cell"):
        y = np.sqrt(x)
        train(y[32:])


def test_a_sole_candidate_is_shown_with_its_own_fix():
    high = np.full(4, np.finfo(np.float32).max)
    with as_input("every value", "If numpy.subtract made it: an operand is the largest float32") as trace:
        span = high - -high
        train(np.full((3, 2), float(span[0]) * 0))
    suspect = only(trace).chain[0]
    assert (suspect.role, suspect.source) == ("wrote", "span = high - -high")


def test_two_lines_that_fit_alike_are_both_candidates():
    x = table() - 1.5
    with as_input("scattered cells") as trace:
        first = np.sqrt(x)
        second = np.sqrt(x)
        train(np.vstack([first, first]))
    assert only(trace).uncertain.count("numpy.sqrt") == 2 and second is not first


def test_pandas_names_the_line_and_the_column():
    df = frame()
    with blamed("division_by_zero") as trace:
        df = (df - df.mean()) / df.std()  # origin
        train(df.sample(8, random_state=0).to_numpy(copy=True))
    assert "all of column 2 ('country')" in only(trace).explanation and only(trace).uncertain is None


def test_series_is_followed_into_a_frame_and_out_of_it():
    df = frame().assign(visits=np.arange(64) % 9, flag=True)
    with blamed("division_by_zero") as trace:
        df["spend"] = df["income"] / df["visits"]  # origin
        train(df.values.astype(np.float32)[9])
    assert "'spend'" in only(trace).explanation
    with blamed("domain_error"):
        logs = np.log(frame() - 1.5)  # origin
        train(logs.to_numpy(copy=True))


def test_gaps_that_pandas_leaves():
    df = frame().assign(city=list("abcd") * 16)
    df.loc[5, "income"] = np.nan
    with blamed("bad_input") as trace:
        df["before"] = df["age"].shift(2)  # origin
        train(df[["age", "before"]].to_numpy(copy=True)[:8])
    assert "pandas.shift had no value" in only(trace).explanation and "'before'" in only(trace).explanation
    with blamed("bad_input"):
        both = df.merge(pd.DataFrame({"city": list("abc"), "rent": [0.3, 0.7, 1.1]}), how="left")  # origin
        train(both[["age", "rent"]].to_numpy(copy=True))
    with as_input("'income'") as trace:
        train(df.reindex(columns=["age", "income"]).to_numpy(copy=True))
    assert only(trace).origin.op == "from_numpy"


@pytest.mark.parametrize(
    ("text", "words", "fix"),
    [
        ("0.3,1.2,0.7\n0.5,,0.9\n0.8,0.4,0.6", "one cell in 1 of 3 rows, in column 1 ('dose')", "fillna"),
        ("0.3,,0.7\n0.5,,0.9\n0.8,,0.6", "all of column 1 ('dose')", "dropna(axis=1"),
    ],
)
def test_missing_values_of_a_file_are_input(text, words, fix):
    with as_input(words, fix) as trace:
        df = pd.read_csv(io.StringIO(f"age,dose,weight\n{text}"))
        train((df * 1).values.tolist())
    assert "missing values, which pandas.read_csv read" in only(trace).explanation
    assert "pd.read_csv" in only(trace).chain[0].source


def test_frame_from_before_the_trace_gives_its_names():
    df = frame().assign(country=np.nan)
    with as_input("all of column 2 ('country')", "dropping samples cannot help"):
        train(df.to_numpy(copy=True)[4])


SHAPES = {
    "all of column 2": ((8, 4), np.s_[:, 2], "dropping samples cannot help"),
    "all of rows 1 and 2": ((8, 4), np.s_[1:3], "Drop those samples"),
    "scattered cells in 2 of 8 rows, in columns 0 and 3": ((8, 4), ([1, 5], [0, 3]), "Fill those cells"),
    "all of index 1 on axis 1": ((2, 3, 4, 4), np.s_[:, 1], "Drop that channel"),
    "every value": ((8, 4), np.s_[:], "nanmean"),
}


@pytest.mark.parametrize("words", SHAPES)
def test_shape_of_the_damage_picks_the_advice(words):
    shape, where, fix = SHAPES[words]
    x = np.ones(shape, np.float32)
    x[where] = np.nan
    with as_input(words, fix):
        train(x)


def test_guard_gives_the_same_shape_and_advice():
    model, x = torch.nn.Linear(4, 1), torch.ones(8, 4)
    x[:, 2] = torch.nan
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(ts.NumericsError) as caught, ts.guard(model, optimizer):
        model(x).sum().backward()
        optimizer.step()
    (finding,) = caught.value.report.findings
    assert "all of column 2" in finding.explanation and "dropping samples cannot help" in finding.fix


class Images:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        image = table(8, 8).astype(np.float32) * (index != 2)
        image = image / image.max()  # origin
        return torch.from_numpy(image)


def test_worker_of_a_data_loader():
    with blamed("division_by_zero") as trace:
        for batch in DataLoader(Images(), batch_size=2, num_workers=1):
            train(batch)
    assert only(trace).uncertain is None


def test_jax_takes_the_same_records():
    import jax.numpy as jnp

    with blamed("domain_error"):
        x = np.sqrt(table() - 1.5)  # origin
        float((jnp.asarray(x) @ jnp.ones(4)).sum())


def test_thread():
    with blamed("division_by_zero"), ThreadPoolExecutor(1) as pool:
        train(pool.submit(Images().__getitem__, 2).result())


def test_either_line_may_be_ignored():
    x = table() - 1.5
    with ts.trace(on_fault="record") as trace:
        y = np.sqrt(x)
        train(y)
    entry = only(trace).chain[1]
    for line in (only(trace).origin.line + 6, entry.line):
        with clean(ignore=[f"test_births.py:{line}"]):
            # Six lines below the first.
            y = np.sqrt(x)
            train(y)


def test_under_a_debugger_the_line_is_a_candidate():
    def debugger(*_):
        return None

    before = sys.gettrace()
    with as_input("scattered cells") as trace:
        sys.settrace(debugger)
        try:
            y = np.sqrt(table() - 1.5)
            assert sys.gettrace() is debugger
        finally:
            sys.settrace(before)
        train(y)
    assert "numpy.sqrt" in only(trace).uncertain


def test_saved_tape_gives_the_same_report(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSAN_TAPES", str(tmp_path))
    with blamed("domain_error"):
        train(np.sqrt(table() - 1.5))  # origin
    (reports,) = map(replay, tmp_path.iterdir())
    assert reports.replayed == reports.saved
