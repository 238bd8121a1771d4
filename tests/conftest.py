"""Tests that need what a machine may lack. Once they are asked for, they fail rather than skip without it.

Those marked `gpu` run only with --gpu. Those marked `chromium` run wherever it is on PATH, and --chromium insists.
"""

import gc
import shutil

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="also run the tests that need an NVIDIA GPU")
    parser.addoption("--chromium", action="store_true", help="fail the browser tests if chromium is not on PATH")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU; deselected unless --gpu is passed")
    config.addinivalue_line("markers", "chromium: needs chromium on PATH; skipped without it, unless --chromium")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--gpu"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_collection_finish():
    # Several whole frameworks are loaded by now, and each full collection would walk them all.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("chromium") and not shutil.which("chromium"):
        if item.config.getoption("--chromium"):
            pytest.fail("--chromium was passed, but there is no chromium on PATH", pytrace=False)
        pytest.skip("there is no chromium on PATH")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.fail("--gpu was passed, but PyTorch sees no GPU", pytrace=False)
