"""`%%tensorsan`: a notebook's cell under `ts.trace`."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from tensorsan import _invocation

_CALL = "get_ipython().run_cell_magic('tensorsan', "


def register(shell: Any) -> None:
    def tensorsan(line: str, cell: str) -> Any:
        """Run the cell under `ts.trace`. The line takes its arguments, such as `sync=True, on_fault="record"`."""
        return (_await_cell if _awaits(shell, cell) else _run_cell)(shell, line, cell)

    shell.register_magic_function(tensorsan, "cell")
    if _await_the_magic not in shell.input_transformers_post:
        shell.input_transformers_post.append(_await_the_magic)


def _await_the_magic(lines: list[str]) -> list[str]:
    """IPython makes a plain call of a magic, which could not wait for the event loop that it is running in."""
    if len(lines) == 1 and lines[0].startswith(_CALL):
        _, cell = ast.literal_eval("(" + lines[0].removeprefix(_CALL))
        if _awaits(_invocation.shell(), cell):
            return [f"await {lines[0]}"]
    return lines


def _awaits(shell: Any, cell: str) -> bool:
    return bool(shell.should_run_async(cell, transformed_cell=shell.transform_cell(cell)))


def _run_cell(shell: Any, line: str, cell: str) -> Any:
    parts, value = _compiled(shell, cell), None
    with _traced(shell, line):
        for code in parts:
            value = eval(code, shell.user_ns)
    return value


async def _await_cell(shell: Any, line: str, cell: str) -> Any:
    parts, value = _compiled(shell, cell), None
    with _traced(shell, line):
        for code in parts:
            value = eval(code, shell.user_ns)
            if code.co_flags & inspect.CO_COROUTINE:
                value = await value
    return value


@contextlib.contextmanager
def _traced(shell: Any, line: str) -> Iterator[None]:
    from IPython.core.error import UsageError

    from tensorsan._api.trace import trace
    from tensorsan._render import plain_text
    from tensorsan._report import NumericsError

    try:
        watch = trace(**eval(f"(lambda **options: options)({line}\n)", shell.user_ns))
    except (SyntaxError, NameError, TypeError, ValueError) as error:
        usage = 'takes the arguments of ts.trace, such as `sync=True, on_fault="record"`'
        raise UsageError(f"%%tensorsan {usage}: {error}") from None
    try:
        with watch:
            yield
    except NumericsError as error:
        # The report has the lines, and a traceback would push it off the screen.
        error._render_traceback_ = str(error).splitlines  # type: ignore[attr-defined]
        raise
    print(plain_text(watch.report), file=sys.stderr)


def _compiled(shell: Any, cell: str) -> list[CodeType]:
    """The statements, and the last expression, whose value a cell shows. Lines count from the magic's own."""
    source = f"pass\n{shell.transform_cell(cell)}" if cell.strip() else ""
    blank = len(cell) - len(cell.lstrip("\n"))
    source = source.replace("\n", "\n" * (1 + blank), 1)
    name = shell.compile.cache(source, _number_of_cell(shell), raw_code=source)
    tree = shell.compile.ast_parse(source, filename=name)
    last = [ast.Expression(tree.body.pop().value)] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
    # The shell's compiler has the notebook's `__future__` imports, and not this file's.
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if shell.autoawait else 0):
        return [shell.compile(tree, name, "exec"), *(shell.compile(each, name, "eval") for each in last)]


def _number_of_cell(shell: Any) -> int:
    """Versions of IPython differ in when they advance `execution_count`. The history has this cell by now."""
    return len(shell.history_manager.input_hist_raw) - 1
