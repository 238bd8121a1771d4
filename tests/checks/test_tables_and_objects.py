"""DataFrames, SciPy's sparse arrays, and plain objects."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from torch import distributions

import tensorsan as ts

TEXT_AND_TIME = {
    "name": ["a", None, "c"],
    "objects": pd.Series(["a", np.nan, "c"], dtype=object),
    "arrow text": pd.array(["a", None, "c"], pd.ArrowDtype(pa.string())),
    "day": pd.to_datetime(["2020-01-01", None, "2020-01-03"]),
    "kind": pd.Categorical(["x", "y", None]),
    "words": [["a"], ["b", "c"], []],
}
COLUMNS = {
    "float32": lambda bad: np.float32([1, bad or 2, 3]),
    "nullable float": lambda bad: pd.array([1, bad and None, 3], "Float32"),
    "nullable integer": lambda bad: pd.array([1, bad and None, 3], "Int64"),
    "nullable boolean": lambda bad: pd.array([True, None if bad else False, True], "boolean"),
    "arrow float": lambda bad: pd.array([1, bad, 3], "float64[pyarrow]"),
    "arrow integer": lambda bad: pd.array([1, bad and None, 3], "int32[pyarrow]"),
    "arrow lists": lambda bad: pd.array([[1.0], [bad, 2.0], []], pd.ArrowDtype(pa.list_(pa.float32()))),
    "categories": lambda bad: pd.Categorical([1.5, bad, 1.5]),
    "sparse": lambda bad: pd.arrays.SparseArray([0.0, bad, 1.0], fill_value=0.0),
    "numbers among text": lambda bad: pd.Series(["n/a", bad, 3], dtype=object),
    "embeddings": lambda bad: [np.ones(2), np.array([bad, 1]), np.ones(2)],
}


def failures(x):
    with pytest.raises(ts.NumericsError) as caught:
        ts.check(x)
    return [(each.origin.tensor, each.values.first_bad) for each in caught.value.report.findings]


@pytest.mark.parametrize("kind", COLUMNS)
def test_frame_of_mixed_types_names_its_bad_column(kind):
    good, bad = (pd.DataFrame({**TEXT_AND_TIME, "n": [1, 2, 3], "dose": COLUMNS[kind](each)}) for each in (0, np.inf))
    assert ts.check(good) is good
    ts.check({"labels": good["name"], "text": good[["name"]], "dose": good["dose"]})
    for x in (bad, bad["dose"]):
        ((name, first),) = failures(x)
        assert (name, first[0]) == ("x['dose']", 1)
    assert ts.census(bad).first_bad == (1, bad.shape[1] - 1)
    assert [line.partition(":")[0] for line in ts.describe(bad).splitlines()] == ["['n']", "['dose']"]
    with pytest.raises(ts.NumericsError, match=r"input df\['dose'\]"):
        ts.checked(lambda df: None)(bad)


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (pd.DataFrame(TEXT_AND_TIME), "no column of numbers"),
        (pd.Series(["a"]), "holds no numbers"),
        (pd.DataFrame({"n": [1], "extra": [{"a": np.nan}]}), "the column 'extra' holds dict"),
    ],
)
def test_table_that_cannot_be_read_does_not_pass(x, words):
    with pytest.raises(TypeError, match=words):
        ts.check(x)


@pytest.mark.parametrize(
    "kind", ["csr_array", "csc_array", "coo_array", "csr_matrix", "lil_array", "dok_array", "dia_array", "bsr_array"]
)
def test_sparse_array_has_the_census_of_its_dense_form(kind):
    dense = np.array([[0, 1, np.inf], [np.nan, 0, 0], [0, 2, 0]], np.float32)
    sparse = getattr(scipy.sparse, kind)(dense)
    assert ts.census(sparse) == ts.census(dense)
    assert failures({"graph": sparse}) == [("x['graph']", (0, 2))]
    assert ts.describe(sparse).startswith("float32 [3, 3] (sparse) on cpu; 0 to 2")


def test_sparse_duplicates_are_summed_in_a_copy():
    sparse = scipy.sparse.coo_array((np.float32([3e38, 3e38]), ([1, 1], [0, 0])), shape=(2, 2))
    assert failures(sparse) == [("x", (1, 0))]
    assert sparse.nnz == 2


def test_distribution():
    normal = distributions.Normal(torch.zeros(2), torch.ones(2), validate_args=False)
    squashed = distributions.TransformedDistribution(normal, [distributions.TanhTransform().inv.inv])
    assert ts.check(squashed) is squashed
    assert [line.partition(":")[0] for line in ts.describe(normal).splitlines()] == ["loc", "scale"]
    normal.scale[1] = torch.nan
    assert failures({"policy": squashed}) == [("x['policy'].base_dist.scale", (1,))]


def test_object_with_slots_numbers_and_cycles():
    class Result:
        __slots__ = ("library", "loss", "parts", "scores")

    result = Result()
    result.library, result.loss, result.scores, result.parts = np, float("nan"), np.ones(2), [result, object()]
    assert failures(result) == [("x.loss", ())]
    result.scores = None
    with pytest.raises(TypeError, match="a Result is not an array"):
        ts.check(result)
