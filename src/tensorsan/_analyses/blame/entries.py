"""The entry of `[tool.tensorsan] ignore` that would suppress a finding, and as little else as possible."""

from __future__ import annotations

import dataclasses
import re

from tensorsan._invocation import is_cell
from tensorsan._render.phrases import installed_path, is_frameworks
from tensorsan._report import Finding, Frame
from tensorsan._trace.patterns import paths_of
from tensorsan._trace.project import Project

# Wildcards, and the spaces that `parse` would strip.
_SPECIAL_IN_PATHS = re.compile(r"[*?[]|\A\s|\s\Z")
# Also what would make a name read as a file or a line.
_SPECIAL_IN_NAMES = re.compile(rf"{_SPECIAL_IN_PATHS.pattern}|:|(?<=\.p)y\Z")
_STRAY_BYTES = re.compile(r"[\ud800-\udfff]")


def with_entry(finding: Finding, project: Project | None) -> Finding:
    return dataclasses.replace(finding, entry=_entry(finding, project.folder)) if project else finding


def _entry(finding: Finding, folder: str) -> str | None:
    origin, stack = finding.origin, finding.stack
    if origin.node or not stack:
        name = origin.node or origin.module or origin.op
        return name and _literal(name, _SPECIAL_IN_NAMES)
    # A cell's number changes each time that it runs, so it cannot go into pyproject.toml.
    if is_cell(origin.file or ""):
        return None
    # A line covers all that it calls, so the line that starts a trainer would suppress the whole run.
    last = max((index for index, frame in enumerate(stack) if _is_model_code(frame)), default=len(stack) - 1)
    # For the same reason a layer of PyTorch's own is named by its path, unless it has only the name of its class.
    in_layer = any(frame.function == "forward" for frame in stack[last + 1 :])
    if in_layer and origin.module and not origin.module[0].isupper() and origin.tensor is None:
        return _literal(origin.module, _SPECIAL_IN_NAMES)
    return f"{_literal(paths_of(stack[last].file, folder)[0], _SPECIAL_IN_PATHS)}:{stack[last].line}"


def _is_model_code(frame: Frame) -> bool:
    return frame.user or (installed_path(frame.file) is not None and not is_frameworks(frame))


def _literal(text: str, special: re.Pattern[str]) -> str:
    """A pattern for just this text. TOML cannot hold a byte that is not UTF-8, so a wildcard stands for it."""
    return _STRAY_BYTES.sub("?", special.sub(r"[\g<0>]", text))
