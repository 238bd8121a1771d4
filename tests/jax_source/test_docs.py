"""The example in the docs gives what the docs say."""

import re
import runpy
from pathlib import Path


def test_the_first_example(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/jax.md").read_text()
    program, output = re.findall(r"(?s)```\w*\n(.*?)```", page)[:2]
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(program)
    runpy.run_path("example.py")
    assert capsys.readouterr().out.split() == output.split()
