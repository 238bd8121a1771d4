"""`checked`: checks a function's array arguments before it runs, and its results after."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar, overload

from tensorsan._census import has_kernel
from tensorsan._checks.check import beside_tracers
from tensorsan._checks.counting import run
from tensorsan._checks.mode import Setting, bits_of, is_off
from tensorsan._checks.verdict import Call
from tensorsan._invocation import source_name
from tensorsan._views import NoDataError
from tensorsan._views.containers import WALKS
from tensorsan._views.dynamo import is_compiling, with_own_code

P = ParamSpec("P")
R = TypeVar("R")

# Not a name that an argument can have.
_RESULT = "<result>"


@overload
def checked(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def checked(
    *, mode: Setting = None, write_only: Iterable[str] = (), defer: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def checked(
    function: Any = None, /, *, mode: Setting = None, write_only: Iterable[str] = (), defer: bool = False
) -> Any:
    """Check the arrays that a function is given, and only then call it and check what it returns.

    Arguments named in `write_only` hold nothing yet, and are checked afterwards, as outputs.
    `mode` and `defer` are as for `check`.
    """
    if mode is not None:
        bits_of(mode)
    if function is None:
        return functools.partial(checked, mode=mode, write_only=write_only, defer=defer)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(checked(mode=mode, write_only=write_only, defer=defer)(function.__func__))
    if not callable(function):
        raise TypeError(f"checked decorates a function, not {function!r}; pass a mode as mode=")
    bodies = function, type(function).__call__
    if inspect.isclass(function) or any(
        inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in bodies
    ):
        raise TypeError(f"checked cannot see the results of {_name_of(function)}; call check() inside it")
    checks = _Checks(function, mode, {write_only} if isinstance(write_only, str) else set(write_only), defer)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        outputs = checks.before(args, kwargs)
        return checks.after(function(*args, **kwargs), outputs)

    @functools.wraps(function)
    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        outputs = checks.before(args, kwargs)
        return checks.after(await function(*args, **kwargs), outputs)

    return awaiting if any(map(inspect.iscoroutinefunction, bodies)) else with_own_code(wrapper)


def _name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


class _Checks:
    def __init__(self, function: Callable[..., Any], mode: Setting, write_only: set[str], defer: bool) -> None:
        self._mode, self._write_only, self._defer = mode, tuple(write_only), defer
        self._name = _name_of(function)
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._file: str | None = source_name(code.co_filename) if code else None
        self._line: int | None = code.co_firstlineno if code else None
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # a builtin need not have a signature
            parameters = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "args")
        self._keywords = [
            each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        ]
        self._options = next((each.name for each in parameters if each.kind == each.VAR_KEYWORD), None)
        unknown = write_only - {each.name for each in parameters}
        if unknown and self._options is None:
            raise ValueError(f"write_only names {sorted(unknown)}, which {self._name} does not take")

    def before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Check the inputs, and return the write-only arguments."""
        if is_off(self._mode):
            return {}
        rest = args[len(self._positional) :]
        inputs: dict[str, Any] = {}
        outputs: dict[str, Any] = {}
        # Dynamo 2.8 takes any `strict=` for True, so the lengths are made equal.
        named = zip(self._positional[: len(args)], args[: len(self._positional)], strict=True)
        for name, value in [*named, *([(self._rest, rest)] if rest else [])]:
            (outputs if name in self._write_only else inputs)[name] = value
        for name, value in kwargs.items():
            # `**options` may take a keyword that is also the name of a positional argument.
            path = f"{self._options}[{name!r}]" if name in inputs or name in outputs else name
            written = path in self._write_only or (self._options in self._write_only and name not in self._keywords)
            (outputs if written else inputs)[path] = value
        self._check("input", inputs)
        return outputs

    def after(self, result: R, outputs: dict[str, Any]) -> R:
        if is_off(self._mode):
            return result
        returned = {} if any(result is output for output in outputs.values()) else {_RESULT: result}
        self._check("output", {**returned, **outputs})
        return result

    def _check(self, role: str, values: dict[str, Any]) -> None:
        if is_compiling():
            from tensorsan._checks import compiled

            for name, value in values.items():
                compiled.check(value, name, self._mode, self._name, role)
        elif bits := bits_of(self._mode):
            walk = WALKS[role](has_kernel)
            call = Call(bits, self._name, self._file, self._line, role)
            try:
                for name, value in values.items():
                    walk.visit(value, name)
            except NoDataError as error:
                walk.leaves = beside_tracers(values, type(walk), call, error)
            run(walk.leaves, call, self._defer)
