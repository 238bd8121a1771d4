"""Reads a pickle into inert data. It imports nothing, calls nothing and hashes nothing that the pickle names.

Python's own unpickler cannot be made safe by stubs alone: a false memo index allocates gigabytes, a deep tuple as a key
overflows the C stack, and every array inside the pickle is copied.
"""

from __future__ import annotations

import ast
import struct
from collections.abc import Callable
from typing import Any

from tensorsan._files import errors, limits
from tensorsan._files.readers import tensor_record
from tensorsan._files.readers.pickled_values import Global, Object, Text
from tensorsan._files.regions import Cursor, Region

# Longer bytes and strings stay in the file.
_INLINE_BYTES = 4096
_MOST_PENDING = 1_000_000
_BATCH = 50_000


def load(cursor: Cursor, persistent: Callable[[Any], Any], most: int = limits.PICKLE_INSTRUCTIONS) -> Any:
    """Read up to the pickle's end. `persistent` turns a persistent id into what stands for it."""
    try:
        return _Machine(cursor, persistent, most).load()
    except (IndexError, KeyError, ValueError, SyntaxError, TypeError, AttributeError):
        if cursor.tell() >= cursor.region.size:
            raise errors.cut_short(1) from None
        raise errors.damaged(f"its pickle makes no sense at byte {cursor.tell():,}") from None


class _Machine:
    def __init__(
        self, cursor: Cursor, persistent: Callable[[Any], Any], most: int, outer: _Machine | None = None
    ) -> None:
        self.cursor = cursor
        self.persistent = persistent
        self.most = most
        self.is_inner = outer is not None
        self.done: int = outer.done if outer else 0
        """The instructions so far, with those of the pickle around this one."""
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.effects: list[Object] = []

    def load(self) -> Any:
        while True:
            limits.within(self.most, self.done + 1, "instructions in a pickle")
            limits.within(_MOST_PENDING, len(self.stack), "values on a pickle's stack")
            limits.within(10 * limits.NESTING, len(self.marks), "open containers in a pickle")
            if self.run(_BATCH):
                return _with_effects(self.stack.pop(), self.effects)

    def run(self, instructions: int) -> bool:
        """Return whether the pickle has ended. The commonest instructions are here, to spare each a call."""
        stack, memo, read, push, number = self.stack, self.memo, self.cursor.read, self.stack.append, int.from_bytes
        for done in range(instructions):
            code = read(1)
            if code == b"r":
                memo[number(read(4), "little")] = stack[-1]
            elif code == b"K":
                push(read(1)[0])
            elif code == b"h":
                push(memo[read(1)[0]])
            elif code == b"(":
                if record := tensor_record.match(self.cursor.peek()):
                    self.tensor(*record)
                else:
                    self.marks.append(len(stack))
            elif code == b"t":
                start = self.marks.pop()
                stack[start:] = (tuple(stack[start:]),)
            elif code == b"R":
                arguments = stack.pop()
                stack[-1] = Object(stack[-1], arguments)
            elif code == b"X":
                push(self.text(number(read(4), "little")))
            elif code in _VALUES:
                push(_VALUES[code](self))
            elif code == b".":
                self.done += done
                return True
            else:
                _ACTIONS[code](self)
        self.done += instructions
        return False

    def tensor(self, size: int, key: str, common: tensor_record.Common, places: tuple[int, ...]) -> None:
        word, kind, device, length, layout, hooks_class = common
        memo = self.memo
        self.cursor.read(size)
        identity, hooks = (memo[word], memo[kind], key, memo[device], length), Object(memo[hooks_class])
        arguments = (self.persistent(identity), *layout, hooks)
        self.stack[-1] = made = Object(self.stack[-1], arguments)
        memo.update(zip(places, (key, identity, layout[1], layout[2], hooks, arguments, made), strict=True))
        self.done += tensor_record.INSTRUCTIONS

    def number(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(
            self.cursor.take(limits.within(_INLINE_BYTES, size, "bytes in a number")), "little", signed=signed
        )

    def line(self) -> str:
        return self.cursor.readline(_INLINE_BYTES).decode("raw-unicode-escape").removesuffix("\n")

    def data(self, size: int) -> bytes | Region:
        return self.cursor.take(size) if size <= _INLINE_BYTES else self.cursor.skip(size)

    def text(self, size: int) -> str | Text:
        if size > _INLINE_BYTES:
            return Text(self.cursor.skip(size))
        return self.cursor.take(size).decode(errors="surrogatepass")

    def old_text(self, size: int) -> str | Region:
        """Python 2's str, which is a name or an array's data."""
        data = self.data(size)
        return data.decode("latin-1") if isinstance(data, bytes) else data

    def last(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self.stack):
            raise IndexError
        values = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return values

    def marked(self) -> list[Any]:
        return self.last(len(self.stack) - self.marks.pop())

    def extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is Object:
            target.items = target.items or []
            target = target.items
        target.extend(items)

    def update(self, pairs: list[Any]) -> None:
        if len(pairs) % 2:
            raise ValueError
        target = self.stack[-1]
        target.pairs = target.pairs or []
        target.pairs += pairs

    def build(self) -> None:
        state = self.stack.pop()
        made = self.stack[-1]
        made.state = state
        # joblib writes an array's data into the pickle's stream, after the object that describes it.
        if made.name == "NumpyArrayWrapper" and made.maker.module.endswith("numpy_pickle") and not self.is_inner:
            from tensorsan._files.readers.pickled_arrays import from_joblib

            self.stack[-1] = from_joblib(made.fields(), self.cursor, self.inner_pickle)

    def inner_pickle(self) -> Any:
        inner = _Machine(self.cursor, self.persistent, self.most, self)
        content = inner.load()
        self.done = inner.done
        return content

    def remember(self, index: int) -> None:
        self.memo[index] = self.stack[-1]

    def drop(self) -> None:
        dropped = (self.marks if self.marks and self.marks[-1] == len(self.stack) else self.stack).pop()
        # A call whose result is dropped changes something, as when cloudpickle and dill fill in a closure or a class.
        if type(dropped) is Object:
            self.effects.append(dropped)


def _with_effects(content: Any, effects: list[Object]) -> Any:
    if not effects:
        return content
    if type(content) is Object and content.pairs:  # a checkpoint's dict, whose fields must stay where they are
        content.pairs += ["closures", effects]
        return content
    whole = Object(None, (content,))
    whole.state = _dict(["closures", effects])
    return whole


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str:
        raise ValueError
    return Global(module, name)


def _dict(pairs: list[Any]) -> Object:
    made = Object()
    made.pairs = pairs[: len(pairs) // 2 * 2]
    return made


def _call(maker: Any, *arguments: Any) -> Object:
    return Object(maker, arguments)


def _with_keywords(maker: Any, arguments: Any, keywords: Any) -> Object:
    return Object(maker, (arguments, keywords))


# The instructions that push one value, by their codes in the pickle module.
_VALUES: dict[bytes, Callable[[_Machine], Any]] = {
    b"N": lambda m: None,
    b"\x88": lambda m: True,
    b"\x89": lambda m: False,
    b"J": lambda m: m.number(4, signed=True),
    b"M": lambda m: m.number(2),
    b"\x8a": lambda m: m.number(m.number(1), signed=True),
    b"\x8b": lambda m: m.number(m.number(4), signed=True),
    b"I": lambda m: int(m.line()),
    b"L": lambda m: int(m.line().removesuffix("L")),
    b"F": lambda m: float(m.line()),
    b"G": lambda m: struct.unpack(">d", m.cursor.take(8))[0],
    b"S": lambda m: str(ast.literal_eval(m.line())),
    b"V": lambda m: m.line(),
    b"U": lambda m: m.old_text(m.number(1)),
    b"T": lambda m: m.old_text(m.number(4)),
    b"\x8c": lambda m: m.text(m.number(1)),
    b"\x8d": lambda m: m.text(m.number(8)),
    b"C": lambda m: m.data(m.number(1)),
    b"B": lambda m: m.data(m.number(4)),
    b"\x8e": lambda m: m.data(m.number(8)),
    b"\x96": lambda m: m.data(m.number(8)),
    b")": lambda m: (),
    b"\x85": lambda m: (m.stack.pop(),),
    b"\x86": lambda m: tuple(m.last(2)),
    b"\x87": lambda m: tuple(m.last(3)),
    b"]": lambda m: [],
    b"\x8f": lambda m: [],
    b"l": lambda m: m.marked(),
    b"\x91": lambda m: m.marked(),
    b"}": lambda m: Object(),
    b"d": lambda m: _dict(m.marked()),
    b"2": lambda m: m.stack[-1],
    b"j": lambda m: m.memo[m.number(4)],
    b"g": lambda m: m.memo[int(m.line())],
    b"c": lambda m: Global(m.line(), m.line()),
    b"\x93": lambda m: _global(*m.last(2)),
    b"\x82": lambda m: Global("copyreg", str(m.number(1))),
    b"\x83": lambda m: Global("copyreg", str(m.number(2))),
    b"\x84": lambda m: Global("copyreg", str(m.number(4))),
    b"\x81": lambda m: Object(*m.last(2)),
    b"\x92": lambda m: _with_keywords(*m.last(3)),
    b"o": lambda m: _call(*m.marked()),
    b"i": lambda m: _call(Global(m.line(), m.line()), *m.marked()),
    b"Q": lambda m: m.persistent(m.stack.pop()),
    b"P": lambda m: m.persistent(m.line()),
}
_ACTIONS: dict[bytes, Callable[[_Machine], object]] = {
    b"\x80": lambda m: m.number(1),
    b"\x95": lambda m: m.number(8),
    b"\x98": lambda m: None,
    b"q": lambda m: m.remember(m.number(1)),
    b"p": lambda m: m.remember(int(m.line()) & 0xFFFFFFFF),
    b"\x94": lambda m: m.remember(len(m.memo)),
    b"a": lambda m: m.extend(m.last(1)),
    b"e": lambda m: m.extend(m.marked()),
    b"\x90": lambda m: m.extend(m.marked()),
    b"s": lambda m: m.update(m.last(2)),
    b"u": lambda m: m.update(m.marked()),
    b"b": _Machine.build,
    b"0": _Machine.drop,
    b"1": _Machine.marked,
}
