"""Taking the secrets out of whatever is about to be saved."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tensorsan._report import secrets
from tensorsan._report.secrets import REDACTED, Span

T = TypeVar("T")

# Fields that hold one name or path. A field that is not listed is searched as prose, which is the safe side.
_NAMES = {"file", "name", "tensor", "module", "node", "op", "function", "layers", "keep", "path", "passed_over"}
_NAMES |= {"resume_from", "written", "log", "dtype", "cause", "role", "kind", "phase", "verdict", "unit", "library"}
_NAMES |= {"entry"}
_SHORTEST_KNOWN = 6
"""A shorter value would turn up in other texts by chance."""


class Redactor:
    """It replaces what `secrets` finds, and also each value that is known to be a secret, wherever that stands."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        values = {value for value in (*known, *_secrets_of_this_process()) if len(value) >= _SHORTEST_KNOWN}
        self._known = {spelling for value in values for spelling in (value, repr(value)[1:-1])}
        # A password such as "postgres" may be a folder's or a layer's name too.
        self._known_in_names = {value for value in self._known if not re.fullmatch(r"[a-z_.-]{1,19}", value)}

    def text(self, text: str, *, is_python: bool = False) -> str:
        return _replaced(text, [*secrets.marked_in_prose(text, is_python=is_python), *_places(self._known, text)])

    def name(self, name: str) -> str:
        return _replaced(name, [*secrets.marked_by_look(name), *_places(self._known_in_names, name)])

    def tree(self, value: T) -> T:
        """The same for each text in nested dataclasses and tuples. With no secret in it, `value` itself."""
        redacted: T = self._column([value], "")[0]
        return redacted

    def _column(self, values: list[Any], field: str) -> list[Any]:
        """All values of one field at once, which is quick for 100,000 rows. With no change, the list itself."""
        kinds: set[Any] = set(map(type, values))
        if len(kinds) > 1:
            groups = {kind: [value for value in values if type(value) is kind] for kind in kinds}
            changed = {kind: self._column(group, field) for kind, group in groups.items()}
            if all(changed[kind] is groups[kind] for kind in kinds):
                return values
            remaining = {kind: iter(group) for kind, group in changed.items()}
            return [next(remaining[type(value)]) for value in values]
        if not values:
            return values
        if isinstance(values[0], str):
            return self._texts(values, field)
        if isinstance(values[0], tuple | list):
            items = list(itertools.chain.from_iterable(values))
            if (new_items := self._column(items, field)) is items:
                return values
            rest = iter(new_items)
            return [tuple(itertools.islice(rest, len(value))) for value in values]
        for name in _fields_with_text(kinds.pop()):
            old = list(map(operator.attrgetter(name), values))
            if (new := self._column(old, name)) is not old:
                rows = zip(values, old, new, strict=True)
                values = [row if was is now else dataclasses.replace(row, **{name: now}) for row, was, now in rows]
        return values

    def _texts(self, texts: list[str], field: str) -> list[str]:
        distinct = set(texts)
        if field not in _NAMES:
            changes = {text: self.text(text, is_python=field == "source") for text in distinct}
        elif self.name(joined := "\n".join(distinct)) != joined:
            changes = {name: self.name(name) for name in distinct}
        else:
            return texts
        changes = {old: new for old, new in changes.items() if new != old}
        return [changes.get(text, text) for text in texts] if changes else texts


def redacted(value: T) -> T:
    return Redactor().tree(value)


@functools.cache
def _fields_with_text(kind: type) -> list[str]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    numbers = {"int", "float", "bool", "tuple", "None"}
    return [field.name for field in fields if not numbers.issuperset(re.findall(r"\w+", str(field.type)))]


def _secrets_of_this_process() -> Iterator[str]:
    """Those of the environment and of the command line, which a program may repeat with no name beside them."""
    for name, value in list(os.environ.items()):
        # PWD, and many a variable with CREDENTIALS in its name, holds a path.
        if secrets.is_secret(name, value) and not (os.path.isabs(value) and os.path.exists(value)):
            yield value
        else:
            yield from (value[start:end] for start, end in secrets.marked_by_look(value))
    words = [str(word) for word in getattr(sys, "argv", ())]
    for before, word in itertools.pairwise(["", *words]):
        if (
            before.startswith("-")
            and "=" not in before
            and not word.startswith("-")
            and secrets.is_secret(before, word)
        ):
            yield word
    command = shlex.join(words)
    yield from (command[start:end].strip("'") for start, end in secrets.marked_in_prose(command))


def _places(values: Iterable[str], text: str) -> Iterator[Span]:
    for value in values:
        if value in text:
            whole = rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])" if len(value) < 16 else re.escape(value)
            yield from (match.span() for match in re.finditer(whole, text))


def _replaced(text: str, spans: list[Span]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*pieces, text[done:]])
