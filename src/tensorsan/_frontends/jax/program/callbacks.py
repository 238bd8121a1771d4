"""Keeps what a call's callbacks returned, so that its replay need not call them again."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tensorsan._frontends.jax import kernels
from tensorsan._frontends.jax.control import Params

Path = tuple[int, ...]
"""Names an equation by the id of its parameters, after those of the calls and loops around it."""
Answers = dict[Path, collections.deque[Sequence[Any]]]

_MOST_CALLS = 128
"""More than can be pending. Only a call that is not watched leaves its answers here."""

_tickets = itertools.count()
_answers: dict[int, Answers] = {}


def new_ticket() -> Any:
    """For a trace: a number that is new in each call, by which the callbacks file their answers."""
    return jax.pure_callback(lambda: np.int32(next(_tickets) % 2**31), np.int32(0))


def bind_recording(primitive: Any, params: Params, operands: Sequence[Any], ticket: Any, path: Path) -> list[Any]:
    recording = functools.partial(_call_and_record, params["callback"], path)
    return kernels.bind(primitive, {**params, "callback": recording}, [ticket, *operands])


def take_answers(ticket: int) -> Answers:
    return _answers.pop(ticket, {})


def _call_and_record(callback: Any, path: Path, ticket: Any, *operands: Any) -> Any:
    results = callback(*operands)
    for stale in list(_answers)[:-_MOST_CALLS]:
        _answers.pop(stale, None)
    answers = _answers.setdefault(int(np.asarray(ticket)), {})
    # The callback may fill the same array again.
    answers.setdefault(path, collections.deque()).append(jax.tree.map(np.array, list(results)))
    return results
