"""The hook that waits for a module."""

import importlib
import importlib.util
import runpy
import sys
from importlib.machinery import SourceFileLoader

import pytest

from tensorsan import _imports
from tensorsan._imports import when_imported


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The file of a module named `awaited`, not yet imported."""
    path = tmp_path / "awaited.py"
    path.write_text("loader_while_running = __loader__\nready = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield path
    sys.modules.pop("awaited", None)


def test_loaded_module_is_handed_over_at_once():
    seen = []
    when_imported("sys", seen.append)
    assert seen == [sys]


def test_callbacks_run_once_in_order_after_the_module_has_run(source):
    seen = []
    when_imported("awaited", lambda module: seen.append(("first", module.ready)))
    when_imported("awaited", lambda module: seen.append(("second", module.ready)))
    importlib.reload(importlib.import_module("awaited"))
    assert seen == [("first", True), ("second", True)]


def test_module_keeps_its_own_loader(source):
    when_imported("awaited", id)
    module = importlib.import_module("awaited")
    assert type(module.__loader__) is SourceFileLoader
    assert module.__spec__.loader is module.__loader__ is module.loader_while_running


def test_probe_does_not_use_the_hook_up(source):
    seen = []
    when_imported("awaited", seen.append)
    assert importlib.util.find_spec("awaited").loader.get_filename("awaited") == str(source)
    assert not seen
    assert [importlib.import_module("awaited")] == seen


def test_failed_import_does_not_use_the_hook_up(source):
    seen = []
    when_imported("awaited", seen.append)
    source.write_text("raise ImportError")
    with pytest.raises(ImportError):
        importlib.import_module("awaited")
    source.write_text("")
    assert [importlib.import_module("awaited")] == seen


def test_cancelled_callback_is_not_called(source):
    seen = []
    when_imported("awaited", seen.append)()
    importlib.import_module("awaited")
    assert not seen


def test_two_copies_of_the_hook_work_together(source):
    seen = []
    when_imported("awaited", seen.append)
    runpy.run_path(_imports.__file__)["when_imported"]("awaited", seen.append)
    module = importlib.import_module("awaited")
    assert seen == [module, module]
    assert type(module.__loader__) is SourceFileLoader
