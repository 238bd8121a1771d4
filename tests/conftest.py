"""Tests marked `gpu` run only with --gpu, and then fail rather than skip when there is no GPU."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="also run the tests that need an NVIDIA GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU; deselected unless --gpu is passed")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--gpu"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.fail("--gpu was passed, but PyTorch sees no GPU", pytrace=False)
