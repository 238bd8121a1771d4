"""The examples in the docs give what the docs say."""

import doctest
import re
from pathlib import Path

import pytest

import tensorsan as ts
from commands import TENSORSAN, call

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["status.md", "from-cpp.md"])
def test_sessions(page):
    examples = doctest.DocTestParser().get_doctest(
        (DOCS / page).read_text().replace("```", ""), {"ts": ts}, page, "", 0
    )
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted and not results.failed


def test_the_explained_log():
    done = call(*TENSORSAN, "explain", "torch_embedding.log", cwd=Path(__file__).with_name("logs"))
    assert f"```\n{done.stdout}```" in (DOCS / "status.md").read_text() and done.returncode == 0


def test_the_first_example_of_tensorrt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_text("not a model")
    with pytest.raises(ts.status.TensorRTError, match=r"(?s)parsing model.onnx.*logged"):
        exec(re.search(r"(?s)```python\n(.*?)```", (DOCS / "tensorrt.md").read_text())[1], {})
