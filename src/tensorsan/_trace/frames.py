"""The frames of a Python stack, and which of them are the user's own."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import os
import re
import sysconfig
from types import CodeType

from tensorsan._invocation import source_name
from tensorsan._report import Frame

OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHON_FOLDERS = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib", "scripts"))
_GENERATED = "<frozen ", "<eval_with_key>"
_PRINTED = re.compile(r'File "(.+)", line (\d+), in (.+)(?:\n {4}(.*))?')


@functools.lru_cache(maxsize=4096)
def is_users(file: str, framework: str = OWN_CODE) -> bool:
    """`framework` is the folder of the traced library, which may be a checkout and not an installed package."""
    installed = any(part in ("site-packages", "dist-packages") for part in file.split(os.sep))
    return not installed and not file.startswith((OWN_CODE, framework, *_PYTHON_FOLDERS, *_GENERATED))


def frame_at(code: CodeType, offset: int, framework: str) -> Frame:
    """The frame whose running instruction is at this offset."""
    line = next((line for start, stop, line in code.co_lines() if start <= offset < stop), None) or code.co_firstlineno
    file = code.co_filename
    source = linecache.getline(file, line).strip()
    return Frame(source_name(file), line, code.co_name, source, is_users(file, framework))


def in_cell(frame: Frame) -> Frame:
    """A frame that was read from text, named as `frame_at` would name it."""
    return dataclasses.replace(frame, file=source_name(frame.file))


def printed_frames(stack: str, framework: str) -> tuple[Frame, ...]:
    """The frames of a stack in the form of a traceback, as a compiler keeps it for each node."""
    found = _PRINTED.findall(stack)
    return tuple(
        Frame(file, int(line), name, text.strip(), is_users(file, framework)) for file, line, name, text in found
    )


def hide_own_frames(error: BaseException) -> None:
    """Leave the traceback as it would be without the tracer. A bare `raise` must follow, which adds no frame."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_code.co_filename.startswith(OWN_CODE):
        traceback = traceback.tb_next
    error.__traceback__ = traceback
