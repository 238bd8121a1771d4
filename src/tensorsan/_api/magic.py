"""`%%tensorsan`: a notebook's cell under `ts.trace`."""

from __future__ import annotations

import ast
import sys
from typing import Any


def register(shell: Any) -> None:
    def tensorsan(line: str, cell: str) -> Any:
        """Run the cell under `ts.trace`. The line takes its arguments, such as `sync=True, on_fault="record"`."""
        return _run(shell, line, cell)

    shell.register_magic_function(tensorsan, "cell")


def _run(shell: Any, line: str, cell: str) -> Any:
    from IPython.core.error import UsageError

    from tensorsan._api.trace import trace
    from tensorsan._render import plain_text
    from tensorsan._report import NumericsError

    try:
        watch = trace(**eval(f"(lambda **options: options)({line}\n)", shell.user_ns))
    except (SyntaxError, NameError, TypeError, ValueError) as error:
        usage = 'takes the arguments of ts.trace, such as `sync=True, on_fault="record"`'
        raise UsageError(f"%%tensorsan {usage}: {error}") from None
    statements, result = _compiled(shell, cell)
    try:
        with watch:
            exec(statements, shell.user_ns)
            value = result and eval(result, shell.user_ns)
    except NumericsError as error:
        # The report has the lines, and a traceback would push it off the screen.
        error._render_traceback_ = str(error).splitlines  # type: ignore[attr-defined]
        raise
    print(plain_text(watch.report), file=sys.stderr)
    return value


def _compiled(shell: Any, cell: str) -> tuple[Any, Any]:
    """The statements, and the last expression, whose value a cell shows. Lines count from the magic's own."""
    source = f"pass\n{shell.transform_cell(cell)}" if cell.strip() else ""
    blank = len(cell) - len(cell.lstrip("\n"))
    source = source.replace("\n", "\n" * (1 + blank), 1)
    name = shell.compile.cache(source, _number_of_cell(shell), raw_code=source)
    tree = shell.compile.ast_parse(source, filename=name)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    # The shell's compiler has the notebook's `__future__` imports, and not this file's.
    return shell.compile(tree, name, "exec"), last and shell.compile(ast.Expression(last.value), name, "eval")


def _number_of_cell(shell: Any) -> int:
    """Versions of IPython differ in when they advance `execution_count`. The history has this cell by now."""
    return len(shell.history_manager.input_hist_raw) - 1
