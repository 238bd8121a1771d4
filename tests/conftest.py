"""Tests that need what a machine may lack. Once they are asked for, they fail rather than skip without it.

Those marked `gpu` run only with --gpu or --gpu-only. Those marked `chromium` run wherever it is on PATH, and --chromium
insists.
"""

import functools
import gc
import os
import re
import shutil
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="also run the tests that need an NVIDIA GPU")
    parser.addoption("--gpu-only", action="store_true", help="run only those, and need no other test's libraries")
    parser.addoption("--chromium", action="store_true", help="fail the browser tests if chromium is not on PATH")


def pytest_configure(config):
    # JAX would take three quarters of the GPU's memory from the other tests.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU; deselected without --gpu or --gpu-only")
    config.addinivalue_line("markers", "one_hook: too slow to run under both the native hook and the Python frontend")
    config.addinivalue_line("markers", "chromium: needs chromium on PATH; skipped without it, unless --chromium")


def needs_gpu(item):
    return item.get_closest_marker("gpu") is not None


@functools.cache
def may_hold_gpu_tests(path):
    """Told without importing it: the file sets the mark, or names a fixture of a conftest.py that does."""
    conftest = path.with_name("conftest.py")
    fixtures = conftest.read_bytes() if conftest != Path(__file__) and conftest.exists() else b""
    names = re.findall(rb"\b(?:backend|device|gpu|kernel)\b", fixtures) if b"gpu" in fixtures else []
    return any(re.search(rb"\b%s\b(?!=)" % word, path.read_bytes()) for word in (b"mark.gpu", *names))


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--gpu-only") and collection_path.match("test_*.py"):
        return not may_hold_gpu_tests(collection_path) or None
    return None


def pytest_collection_modifyitems(config, items):
    # Every ordinary run imports all the files, and so proves that --gpu-only passes over no GPU test.
    if hidden := sorted({str(item.path) for item in items if needs_gpu(item) and not may_hold_gpu_tests(item.path)}):
        raise pytest.UsageError(f"--gpu-only would miss the GPU tests of {hidden}: write pytest.mark.gpu in each")
    only = config.getoption("--gpu-only")
    if only or not config.getoption("--gpu"):
        config.hook.pytest_deselected(items=[item for item in items if needs_gpu(item) != only])
        items[:] = [item for item in items if needs_gpu(item) == only]


def pytest_collection_finish():
    if "torch" in sys.modules:
        # No test should meet the line that says that the hook is being built.
        from tensorsan._frontends.torch.hook_build import native_hook

        native_hook()
    # Several whole frameworks are loaded by now, and each full collection would walk them all.
    gc.freeze()


@pytest.fixture(autouse=True)
def small_heap():
    """Writing up a finding walks the heap, which earlier tests have filled with whole libraries."""
    gc.freeze()
    yield
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("chromium") and not shutil.which("chromium"):
        if item.config.getoption("--chromium"):
            pytest.fail("--chromium was passed, but there is no chromium on PATH", pytrace=False)
        pytest.skip("there is no chromium on PATH")
    if needs_gpu(item):
        import torch

        if not torch.cuda.is_available():
            pytest.fail("the GPU tests were asked for, but PyTorch sees no GPU", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return unskipped(report) if needs_gpu(item) else report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return unskipped(report) if collector.config.getoption("--gpu-only") else report


def unskipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"a GPU test may not be skipped: {report.longrepr[-1]}"
    return report
