"""The places in the user's program of a compiled graph's nodes.

Inductor's cache is keyed by the graph and not by its source. So after a cache hit the recorded lines may be those of
an older version of the file, or of another function that does the same, and they are looked up again by their text.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import difflib
import functools
import linecache
import os
import re
from collections.abc import Sequence
from types import CodeType
from typing import Any

from tensorsan._frontends.torch.call_sites import TORCH_CODE, Site
from tensorsan._frontends.torch.inductor import private
from tensorsan._frontends.torch.inductor.fx_graph import Node
from tensorsan._invocation import source_name
from tensorsan._report import Frame
from tensorsan._trace.frames import in_cell, is_users, printed_frames
from tensorsan._trace.places import Place

_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+)_at_\d+")
_FAR = 1 << 30


class NodePlace(Place):
    """The stack of a compiled call, with a node's own frames in the place of the compiler's."""

    # No Python number becomes a tensor here, so its bytecode has nothing to tell.
    constants: frozenset[float] = frozenset()
    is_item_assignment = False

    def __init__(self, call: Site, frames: tuple[Frame, ...]) -> None:
        self._call, self.frames, self.deliberate = call, frames, call.deliberate

    @functools.cached_property
    def ignored(self) -> NodePlace:
        """The same place inside `ts.ignore`."""
        return NodePlace(self._call.ignored, self.frames)

    def module(self) -> str | None:
        return self._call.module()

    def bad_weights(self) -> Sequence[tuple[str, Any]]:
        return self._call.bad_weights()


class SourceLines:
    """For the calls of one graph from one place."""

    def __init__(self, call: Site, stacks: Sequence[tuple[int, str]], nodes: Sequence[Node]) -> None:
        self._call = call
        self._stacks = [(line, frames) for line, text in stacks if (frames := printed_frames(text, TORCH_CODE))]
        self._places: dict[tuple[Frame, ...], Place] = {}
        self._known: dict[object, Place] = {}
        self._frames: dict[Frame, Frame] = {}
        self._code = code = _compiled_function(call)
        namesakes = (node.frame for node in nodes if code and node.frame and node.frame.function == code.co_name)
        self._root = self._stacks[0][1][0] if self._stacks else next(namesakes, None)
        """A frame of the compiled function, as it was recorded."""
        own = [at for at, frame in enumerate(call.frames) if code and frame.file == source_name(code.co_filename)]
        self._outer = call.frames[: own[-1]] if own else call.frames

    def noted_between(self, first: int, last: int) -> list[Place]:
        """The stacks that Inductor noted on these lines of the wrapper."""
        return [self._place(tuple(map(self._current, each))) for line, each in self._stacks if first < line <= last]

    def place_of(self, node: Node, near: int) -> Place:
        """`near` is the line of the wrapper on which the node's kernel is launched."""
        stack, frame = node.stack, node.frame
        key = stack or (frame, near)
        if key not in self._known:
            if stack:
                self._known[key] = self._place(printed_frames(stack, TORCH_CODE))
            else:
                self._known[key] = self._guessed(frame, near)[0] if frame else self._call
        return self._known[key]

    def doubt_about(self, node: Node, near: int) -> str | None:
        """If only a library's line is known of the node: the user's lines that may have led to it, likeliest first."""
        if node.borrowed and (line := self.place_of(node, near).line):
            return f"{line.file}:{line.line} or a line before it, which the compiler has rewritten"
        if node.stack or not node.frame or node.frame.user:
            return None
        places = self._guessed(node.frame, near)
        lines = list(dict.fromkeys(f"{each.line.file}:{each.line.line}" for each in places if each.line))
        if node.frame.function == "__torch_function__":
            lines.append("any other line of the compiled code")
        return " or ".join(lines) if len(lines) > 1 else None

    def _guessed(self, frame: Frame, near: int) -> list[Place]:
        """A lone frame gets the callers that Inductor noted nearest to the kernel's launch."""
        fitting = [
            (each.line != frame.line, near - line if line <= near else _FAR + line, frames[:depth])
            for line, frames in self._stacks
            for depth, each in enumerate(frames)
            if (each.file, each.function) == (frame.file, frame.function)
        ]
        callers = [each[2] for each in sorted(fitting, key=lambda each: each[:2])] or [self._stand_in_callers(frame)]
        return [self._place(tuple(map(self._current, (*each, frame)))) for each in dict.fromkeys(callers)]

    def _stand_in_callers(self, frame: Frame) -> tuple[Frame, ...]:
        """Without a noted caller, a line is shown beneath the compiled function's first."""
        return () if self._is_root(frame) else self._call.frames[len(self._outer) :][:1]

    def _is_root(self, frame: Frame) -> bool:
        return self._root is None or (frame.file, frame.function) == (self._root.file, self._root.function)

    def _place(self, frames: tuple[Frame, ...]) -> Place:
        if frames not in self._places:
            own = (in_cell(frame) for frame in frames if frame.user or frame.function != "__torch_function__")
            self._places[frames] = NodePlace(self._call, (*self._outer, *own))
        return self._places[frames]

    def _current(self, frame: Frame) -> Frame:
        if frame not in self._frames:
            self._frames[frame] = self._as_it_is_now(frame) if is_users(frame.file, TORCH_CODE) else frame
        return self._frames[frame]

    def _as_it_is_now(self, frame: Frame) -> Frame:
        code, root, file, function = self._code, self._root, frame.file, frame.function
        lines: Sequence[int] = ()
        if code and root and is_users(root.file, TORCH_CODE) and is_users(code.co_filename, TORCH_CODE):
            file = _moved(file, root.file, code.co_filename)
            if (frame.file, function) == (root.file, root.function):
                function, lines = code.co_name, _lines_of(file, _RESUMED.sub(r"\1", code.co_name), code.co_firstlineno)
        lines = lines or _lines_of(file, function) or range(1, len(linecache.getlines(file)) + 1)
        texts = {line: linecache.getline(file, line).strip() for line in lines}
        line = frame.line
        if texts.get(line) != frame.source and (alike := difflib.get_close_matches(frame.source, texts.values(), 1)):
            line = min((at for at, text in texts.items() if text == alike[0]), key=lambda at: abs(at - frame.line))
        source = linecache.getline(file, line).strip() or frame.source
        return dataclasses.replace(
            frame, file=file, line=line, function=function, source=source, user=is_users(file, TORCH_CODE)
        )


def _compiled_function(call: Site) -> CodeType | None:
    site: Site | None = call
    while site is not None:
        for code, _ in site.code:
            if private.calls_a_graph(code):
                return code
        site = site.scope.caller
    return None


def _moved(file: str, old_root: str, new_root: str) -> str:
    """Where a file is now, given where the compiled function's file was and is."""
    if file == old_root:
        return new_root
    beside = os.path.normpath(os.path.join(os.path.dirname(new_root), os.path.relpath(file, os.path.dirname(old_root))))
    return beside if old_root != new_root and is_users(file, TORCH_CODE) and os.path.exists(beside) else file


def _lines_of(file: str, function: str, within: int | None = None) -> list[int]:
    """Of the functions of this name, or of the one among them that holds a given line."""
    found: list[int] = []
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "<lambda>") == function:
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                lines = range(first, (node.end_lineno or first) + 1)
                found += lines if within is None or within in lines else ()
    return found
