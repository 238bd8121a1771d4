"""Run programs one after another, each in a fork of this process, so that PyTorch is imported only once."""

import multiprocessing
import runpy
import sys

import torch._dynamo  # noqa: F401  (every optimizer imports it, which takes as long again)

for program in sys.argv[1:]:
    process = multiprocessing.get_context("fork").Process(target=runpy.run_path, args=(program, None, "__main__"))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{program} ended with status {process.exitcode}")
