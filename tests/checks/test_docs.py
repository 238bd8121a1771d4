"""The examples in the docs give what the docs say."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import tensorsan as ts

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["check.md", "formats.md"])
def test_sessions(page):
    text = (DOCS / page).read_text().replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, {"ts": ts, "np": np}, page, None, None)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


def test_the_first_example():
    program, output = re.findall(r"(?s)```\w*\n(.*?)```", (DOCS / "check.md").read_text())[:2]
    with pytest.raises(ts.NumericsError) as caught:
        exec(compile(program, "example.py", "exec"), {})
    assert f"NumericsError: {caught.value}\n" == output
