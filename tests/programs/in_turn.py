"""Run programs one after another, each in a fork of this process, so that PyTorch is imported only once.

Prints a JSON object: for each program's name, its exit status and what it wrote to stdout.
"""

import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch._dynamo  # noqa: F401  (every optimizer imports it, which takes as long again)


def run(program, output):
    os.dup2(output.fileno(), 1)
    sys.path[0] = str(Path(program).parent)
    runpy.run_path(program, run_name="__main__")


results = {}
for program in sys.argv[1:]:
    with tempfile.TemporaryFile("w+") as output:
        process = multiprocessing.get_context("fork").Process(target=run, args=(program, output))
        process.start()
        process.join()
        output.seek(0)
        results[Path(program).name] = {"status": process.exitcode, "stdout": output.read()}
print(json.dumps(results))
