"""Keras 3, in a process for each backend, which is too slow for every run of the tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = "skipping", "raising", "refusing", "scaling", "harming", "mixed"
BY_BACKEND = {"jax": CASES, "torch": (*CASES, "with_another_optimizer"), "numpy": ("on_another_backend",)}


@pytest.mark.parametrize("backend", BY_BACKEND)
def test_the_cases_of_a_backend(backend, tmp_path):
    command = [sys.executable, Path(__file__).with_name("keras_program.py"), tmp_path, *BY_BACKEND[backend]]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, check=True)
