"""Pins a GPU error on the op that caused it."""

import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tensorsan._pytorch.whereabouts import Whereabouts


@contextlib.contextmanager
def waited_for(whereabouts: Whereabouts, op: str, args: Any, kwargs: Any, frame: FrameType | None) -> Iterator[None]:
    yield


def op_raised(whereabouts: Whereabouts, op: str, frame: FrameType | None, error: BaseException) -> None:
    pass
