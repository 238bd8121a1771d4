"""Keras 3, in a process for each backend. sweep_keras.py has more cases."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run(backend, folder, *cases):
    command = [sys.executable, Path(__file__).with_name("keras_program.py"), folder, *cases]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, check=True)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_run_that_skips_a_fault_and_a_spike_is_that_of_one_that_never_saw_them(backend, tmp_path):
    run(backend, tmp_path, "skipping", "raising", "refusing")
