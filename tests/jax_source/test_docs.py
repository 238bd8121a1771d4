"""The example in the docs gives what the docs say."""

import re
import runpy
from pathlib import Path

from tensorsan._render import plain_text


def test_the_first_example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/jax.md").read_text()
    program, output = re.findall(r"(?s)```\w*\n(.*?)```", page)[:2]
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(program)
    assert plain_text(runpy.run_path("example.py")["report"]).split() == output.split()
