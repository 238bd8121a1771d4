"""A program that follows the user docs keeps working. A line leaves public.txt only with a step in CHANGELOG.md."""

import inspect
import pickle
import re
import traceback
from operator import attrgetter
from pathlib import Path

import pytest

import tensorsan as ts
from release.surface import signature, surface


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned = Path(__file__).with_name("public.txt").read_text().splitlines()
    assert list(surface()) == pinned, "restore what was promised; for an addition, see surface.py"


@pytest.mark.parametrize("name", ["TensorsanError", "NumericsError", "status.StatusError", "status.CudaError"])
def test_errors_go_by_their_public_names(name):
    error = attrgetter(name)(ts)("text")
    assert traceback.format_exception_only(error) == [f"tensorsan.{name}: text\n"]
    assert type(pickle.loads(pickle.dumps(error))) is type(error)


def test_what_describes_memory_is_a_view():
    views = [ts.View(0, "float32", (0, 3)), ts.blas.vector([1.0, 2.0], 0), ts.blas.matrix(bytes(6), 2, 3, 2)]
    assert [(type(view), view.shape) for view in views] == [(ts.View, (0, 3)), (ts.View, (0,)), (ts.View, (2, 3))]


def test_the_page_of_the_api_has_each_name_with_its_signature():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text().replace('"', "'")
    for module in (ts, ts.blas, ts.formats, ts.integrations, ts.layout, ts.status, ts.tensorrt):
        for name in module.__all__:
            value = getattr(module, name)
            assert re.search(rf"[.`]{name}\b", page), name
            if inspect.isfunction(value) and value is not ts.checked:
                assert f".{name}{signature(value)}`" in page
