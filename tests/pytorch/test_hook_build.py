"""Whatever keeps the native hook from being built or loaded gives one line, and the Python frontend serves."""

import concurrent.futures
import shutil
import sysconfig

import pytest
import torch

import tensorsan as ts
from tensorsan._frontends.torch import hook_build
from tracing import blamed

pytestmark = pytest.mark.one_hook


@pytest.fixture(autouse=True)
def built(hook, monkeypatch, tmp_path):
    """The real hook's path. The test starts with an empty cache, and with nothing loaded."""
    path = hook_build._built()
    monkeypatch.delenv("TENSORSAN_HOOK")
    monkeypatch.setenv("TENSORSAN_CACHE", str(tmp_path / "cache"))
    hook_build._loaded.cache_clear()
    yield path
    hook_build._loaded.cache_clear()


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a script the compiler. Its last argument is the output, and each run adds a line to `runs`."""

    def use(script):
        (path := tmp_path / "c++").write_text(f"#!/bin/sh\necho >> {tmp_path}/runs\nfor out; do :; done\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("CXX", str(path))
        return lambda: (tmp_path / "runs").read_text().count("\n")

    return use


def lines_of_two_traces(capsys):
    for _ in range(2):
        with blamed("domain_error"):
            (torch.rand(2) - 2).log().tolist()  # origin
    return capsys.readouterr().err.splitlines()


def test_no_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (line,) = lines_of_two_traces(capsys)
    assert "tracing in Python" in line and "no no-such-compiler on PATH" in line


def test_no_headers(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    (line,) = lines_of_two_traces(capsys)
    assert f"needs the header {tmp_path}/Python.h" in line


def test_a_failed_build_keeps_its_errors_and_is_not_repeated(compiler, capsys):
    runs = compiler("echo no such member >&2; exit 1")
    progress, line = lines_of_two_traces(capsys)
    assert "building" in progress and "failed to build" in line
    with open(line.rpartition(" ")[2]) as errors:
        assert "no such member" in errors.read()
    hook_build._loaded.cache_clear()
    assert (lines_of_two_traces(capsys), runs()) == ([line], 1)


def test_a_cache_that_cannot_be_written(monkeypatch, capsys, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORSAN_CACHE", str(tmp_path / "file" / "cache"))
    (line,) = lines_of_two_traces(capsys)
    assert "cannot be kept" in line and "TENSORSAN_CACHE" in line


def test_a_hook_that_does_not_load(compiler, capsys):
    compiler('echo not a library > "$out"')
    assert "tracing in Python" in lines_of_two_traces(capsys)[-1]


def test_a_cached_hook_needs_no_compiler(built, monkeypatch, capsys, tmp_path):
    (tmp_path / "cache").mkdir()
    shutil.copy(built, tmp_path / "cache")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert hook_build._built().name == built.name and not capsys.readouterr().err


def test_many_at_once_build_once_and_another_pytorch_again(built, compiler, monkeypatch, capsys):
    runs = compiler(f'sleep 0.2; cp {built} "$out"')
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: hook_build._built(), range(4)))
    assert runs() == 1 and path.read_bytes() == built.read_bytes()
    monkeypatch.setattr(torch.version, "git_version", "another")
    assert hook_build._built() != path and runs() == 2
    assert capsys.readouterr().err.count(f"building the native hook for PyTorch {torch.__version__}") == 2


@pytest.mark.parametrize(("value", "words"), [("native", "no-such-compiler"), ("fast", "must be native or python")])
def test_a_choice_that_cannot_be_met_is_refused(monkeypatch, value, words):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TENSORSAN_HOOK", value)
    with pytest.raises(ts.TensorsanError, match=words), ts.trace():
        pass
