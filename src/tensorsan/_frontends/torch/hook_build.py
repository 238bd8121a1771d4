"""Compiles the native hook against the PyTorch that is loaded, and keeps it in the cache."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tensorsan import _census
from tensorsan._cache import cache_directory
from tensorsan._errors import TensorsanError
from tensorsan._log import log
from tensorsan._streams import print_to_stderr

VARIABLE = "TENSORSAN_HOOK"
_SOURCES = Path(__file__).with_name("native")
_TORCH = Path(torch.__file__).parent
_LIBRARIES = "c10", "torch_cpu", "torch_python"
_MOST_SECONDS = 300
_RETRY_AFTER_SECONDS = 600
"""A run's other processes must not repeat a build that has failed."""


class Hook(NamedTuple):
    module: Any
    """None if the Python frontend serves."""
    why: str
    """Where it was loaded from, or why it was not."""


class _Unavailable(Exception):
    pass


_in_use: list[None] = []


@contextlib.contextmanager
def hook_in_use() -> Iterator[None]:
    """While `compare` records through the hook, a trace of the program's own runs in Python."""
    _in_use.append(None)
    try:
        yield
    finally:
        _in_use.pop()


def native_hook() -> Hook:
    if _in_use:
        return Hook(None, "compare is using it")
    match os.environ.get(VARIABLE, "").strip().lower():
        case "python":
            return Hook(None, f"{VARIABLE} is python")
        case "native" if _loaded().module is None:
            raise TensorsanError(f"{VARIABLE} is native, but {_loaded().why}")
        case "native" | "":
            return _loaded()
        case other:
            raise TensorsanError(f"{VARIABLE} is {other!r}; it must be native or python")


@functools.cache
def _loaded() -> Hook:
    try:
        path = _built()
        spec = importlib.util.spec_from_file_location("tensorsan_hook", path)
        assert spec is not None
        return Hook(importlib.util.module_from_spec(spec), str(path))
    except (_Unavailable, ImportError) as error:
        if not (os.environ.get("LOCAL_RANK", "0") != "0" or _is_worker()):
            print_to_stderr(f"tensorsan: tracing in Python, which is slower: {error}")
        return Hook(None, str(error))


def _is_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _built() -> Path:
    if sys.platform != "linux" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise _Unavailable("the native hook needs Linux, and a Python that has the GIL")
    import fcntl

    path = cache_directory() / f"hook-{_key()}.so"
    if path.exists():
        return path
    command = _command()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            # A file system without locks only builds more often, since the result is renamed into place.
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                log.debug("building the hook without a lock: %s", error)
            if not path.exists():
                _compile(command, path)
    except OSError as error:
        raise _Unavailable(
            f"the native hook cannot be kept in {path.parent} ({error.strerror}); set TENSORSAN_CACHE to another folder"
        ) from None
    return path


def _key() -> str:
    try:
        libraries = [(_TORCH / "lib" / f"lib{name}.so").stat().st_size for name in _LIBRARIES]
    except OSError as error:
        raise _Unavailable(f"the native hook needs {error.filename}") from None
    built_for = torch.__version__, torch.version.git_version, libraries, sys.version, os.environ.get("CXXFLAGS")
    digest = hashlib.sha256(repr(built_for).encode())
    for source in sorted((*_SOURCES.iterdir(), *Path(_census.__file__).with_name("native").glob("*.h"))):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def _command() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX", "")) or [next(filter(shutil.which, ("g++", "clang++")), "c++")]
    if not shutil.which(compiler[0]):
        raise _Unavailable(f"the native hook needs a C++ compiler, and there is no {compiler[0]} on PATH")
    python_headers = Path(sysconfig.get_path("include"))
    # Conda keeps PyTorch's headers beside those of its other packages.
    torch_headers = _TORCH / "include", Path(sys.base_prefix, "include")
    for header, folders in (("Python.h", (python_headers,)), ("ATen/record_function.h", torch_headers)):
        if not any((folder / header).exists() for folder in folders):
            raise _Unavailable(f"the native hook needs the header {folders[0] / header}")
    return [
        *compiler,
        f"-std=c++{20 if torch.__version__ >= '2.12' else 17}",
        *["-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-DNDEBUG"],
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        *(f"-I{folder}" for folder in (python_headers, torch_headers[0])),
        f"-idirafter{torch_headers[1]}",
        str(_SOURCES / "hook.cpp"),
        f"-L{_TORCH / 'lib'}",
        *(f"-l{name}" for name in _LIBRARIES),
    ]


def _compile(command: list[str], path: Path) -> None:
    errors = path.with_suffix(f".{hashlib.sha256(repr(command).encode()).hexdigest()[:8]}.log")
    failed = _Unavailable(f"the native hook failed to build; the compiler's errors are in {errors}")
    if errors.exists() and time.time() - errors.stat().st_mtime < _RETRY_AFTER_SECONDS:
        raise failed
    print_to_stderr(f"tensorsan: building the native hook for PyTorch {torch.__version__}, once (about 20 s)")
    draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        try:
            done = subprocess.run(
                [*command, "-o", draft], stdin=subprocess.DEVNULL, capture_output=True, timeout=_MOST_SECONDS
            )
        except subprocess.TimeoutExpired as error:
            errors.write_text(str(error))
            raise failed from None
        if done.returncode or not draft.exists():
            errors.write_bytes(os.fsencode(shlex.join(command)) + b"\n" + done.stderr)
            raise failed
        # The loader trusts the file, so a crash must not leave half of one under its name.
        with draft.open("rb") as written:
            os.fsync(written)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
