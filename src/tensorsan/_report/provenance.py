"""Adds to a report what was run, where and when."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec

from tensorsan._invocation import shell
from tensorsan._report.model import Run
from tensorsan._report.report import Report
from tensorsan._unwatched import jax_has_started

_LIBRARIES = "torch", "jax", "onnxruntime", "keras", "flax", "transformers", "lightning", "deepspeed", "numpy"
_P = ParamSpec("_P")


def stamped(report: Report) -> Report:
    """The report with this process as its `run`, unless it has one."""
    if report.run is not None:
        return report
    date = datetime.datetime.now().astimezone().isoformat(" ", "seconds")
    run = Run(command(), date, tuple(_versions()), _device())
    return dataclasses.replace(report, run=run)


def stamping(function: Callable[_P, Report]) -> Callable[_P, Report]:
    @functools.wraps(function)
    def stamp(*args: _P.args, **kwargs: _P.kwargs) -> Report:
        return stamped(function(*args, **kwargs))

    return stamp


def as_launched(report: Report) -> Report:
    """For the launcher of a program, whose own processes know its versions and device."""
    run = stamped(report).run
    return dataclasses.replace(report, run=run and dataclasses.replace(run, command=command()))


def command() -> str:
    """As it was typed, without the folder of the executable. Its secrets go when the report is saved."""
    if shell() is not None:
        return "a notebook"
    executable, *words = sys.orig_argv or ["python"]
    if words and os.path.basename(words[0]) == "tensorsan":
        executable, *words = words
    return shlex.join([os.path.basename(executable), *words])


def _versions() -> Iterator[str]:
    yield f"tensorsan {_own_version()}"
    yield f"Python {platform.python_version()}"
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"):
            yield f"{name} {version}"


@functools.cache
def _own_version() -> str:
    # Loaded late, since most scans save nothing and should start quickly.
    from importlib.metadata import version

    return version("tensorsan")


def _device() -> str:
    """A GPU is named only if the program has used it: asking would start its driver."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        return _gpu_name()
    if jax_has_started():
        device = sys.modules["jax"].local_devices()[0]
        if device.platform != "cpu":
            return str(device.device_kind)
    return _cpu_name()


@functools.cache
def _gpu_name() -> str:
    try:
        return str(sys.modules["torch.cuda"].get_device_name())
    except RuntimeError:  # the report may be of the very error that has killed the context
        return "a CUDA GPU"


@functools.cache
def _cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", listing.read_text(), re.MULTILINE) if listing.exists() else None
    return found[1] if found else f"{platform.machine()} CPU"
