"""Holds events back until their censuses have arrived, and hands them to the judge in order."""

from __future__ import annotations

import collections
import time

from tensorsan._analyses.blame.judge import Judge
from tensorsan._frontends.torch.counter import Counter
from tensorsan._trace.values import Event

_POLL_EVERY = 64
_NAP, _MOST_NAPS = 1e-4, 1000
_MOST_PENDING = 16_384


class Tape:
    def __init__(self, judge: Judge, counter: Counter) -> None:
        self.judge = judge
        self.counter = counter
        self.pending: collections.deque[Event] = collections.deque()
        self.poll_at = _POLL_EVERY

    @property
    def idle(self) -> bool:
        """Whether every value so far has been counted and judged."""
        return not self.pending and not self.counter.busy

    def submit(self, event: Event) -> None:
        if self.pending or self.counter.busy:
            self.pending.append(event)
        else:
            self.judge.event(event)

    def poll(self) -> None:
        """Judge what has finished, now and then."""
        if len(self.pending) >= self.poll_at:
            self.settle(wait=len(self.pending) >= _MOST_PENDING)

    def settle(self, *, wait: bool = True) -> None:
        counter = self.counter
        counter.collect(wait=False)
        self._judge_ready()
        # While the GPU catches up there is time to judge; once it has, it idles until the host goes on.
        for _ in range(_MOST_NAPS if wait else 0):
            if not counter.busy or len(self.pending) < _POLL_EVERY:
                break
            time.sleep(_NAP)
            counter.collect(wait=False)
            self._judge_ready()
        if wait and counter.busy:
            counter.collect(wait=True)
            self._judge_ready()
        self.poll_at = len(self.pending) + _POLL_EVERY

    def _judge_ready(self) -> None:
        pending, judge = self.pending, self.judge.event
        while pending:
            for value in pending[0].outputs:
                if value.waiting:
                    return
            judge(pending.popleft())
