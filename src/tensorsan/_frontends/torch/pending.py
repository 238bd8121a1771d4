"""Holds ops back until their censuses have arrived, and emits them in order."""

from __future__ import annotations

import collections
import time
import weakref
from collections.abc import Callable, Sequence

from tensorsan._frontends.torch.counter import Counter
from tensorsan._frontends.torch.tensor_values import PendingOp, TensorValue
from tensorsan._trace.inspector import Inspector
from tensorsan._trace.ops import RECOUNT
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import Use, UseKind
from tensorsan._trace.session import Session
from tensorsan._trace.values import UNCOUNTED, derive_counts

_POLL_EVERY = 64
_BEHIND = 256
_NAP, _MOST_NAPS = 1e-4, 10_000
_MOST_PENDING = 16_384
_READS = UseKind.READ, UseKind.EXPORT, UseKind.TO_NUMPY


class Backlog:
    """The ops that a native hook holds back until their censuses have arrived. Without a hook there are none."""

    def length(self) -> int:
        return 0

    def end(self) -> int:
        """The number that its next op will get."""
        return 0

    def flush(self) -> None:
        """Launch the censuses that were put off, and let go of their tensors."""

    def collect(self, wait: bool) -> None:
        """Flush, and take the results that have arrived, or wait for all."""

    def emit_before(self, number: int) -> bool:
        """Emit its ops in order, up to this one. Returns False if one of them is not ready."""
        return True

    def forget(self) -> None:
        """After a fork."""


class Queued(PendingOp):
    """Work that is done in its turn among the ops."""

    is_many = True

    def __init__(self, work: Callable[[], None]) -> None:
        self._work, self.outputs, self.is_done = work, (), False

    def unfold(self) -> None:
        self.is_done = True
        self._work()


class Pending:
    def __init__(self, session: Session, counter: Counter, *, sync: bool) -> None:
        self.session, self.counter = session, counter
        self.sync = sync or session.inspects_every_op
        """Whether each op is emitted while its tensors are alive, also on a GPU."""
        self.ops: collections.deque[PendingOp] = collections.deque()
        self.backlog = Backlog()
        self._poll_at = _POLL_EVERY
        self.has_followed = False
        self.non_finite: weakref.WeakSet[TensorValue] = weakref.WeakSet()
        """The non-finite values that some tensor may still hold."""

    @property
    def idle(self) -> bool:
        """Whether every value so far has been counted, and every op emitted."""
        return not (self.ops or self.counter.busy or self.backlog.length())

    def submit(self, op: PendingOp) -> None:
        if self.idle:
            self.emit(op)
        else:
            op.after = self.backlog.end()
            self.ops.append(op)

    def emit(self, op: PendingOp) -> None:
        """Each of the op's outputs has been counted, or is a copy, or holds integers."""
        if op.is_many:
            op.unfold()
            return
        if op.writer and op.writer.inputs:
            op.writer = op.writer._replace(inputs=tuple(resolved(op.writer.inputs)))
        op.inputs = resolved(op.inputs)
        suspect = False
        for value in op.inputs:
            if value.suspect:
                suspect = True
        for value in op.outputs:
            if not value.counted:
                value.settle(derive_counts(value, op.inputs) if value.format else UNCOUNTED)
                value.source = None
                if value.format is None:
                    value.suspect = suspect
            if not value.finite:
                suspect = True
                self.non_finite.add(value)
        if suspect:
            _mark_used(op)
        elif not self.session.wants(op.rule, op.inputs, op.outputs, op.scalars):
            return
        self.session.emit(op.record())
        for value in op.outputs if op.inspector else ():
            if self.session.follows(value):
                self.has_followed = value.followed = value.suspect = True

    def use(
        self,
        kind: UseKind,
        values: Sequence[TensorValue],
        how: str,
        at: tuple[Place, When],
        symptom: str = "read",
        answer: bool | None = None,
        inspector: Inspector | None = None,
    ) -> None:
        values = resolved(values)
        for value in values if kind in _READS else ():
            value.used = True
        if values:
            self.session.emit(Use(kind, values, how, *at, symptom, answer, inspector))

    def in_turn(self, work: Callable[[], None] = lambda: None) -> Queued:
        """Do it once all that was submitted before has been emitted. It may emit, but not submit."""
        self.submit(queued := Queued(work))
        return queued

    def settle_up_to(self, queued: Queued) -> None:
        """Wait for its turn, but not for what came after it."""
        self._collect(wait=False)
        deadline = time.monotonic() + _NAP * _MOST_NAPS
        while not queued.is_done and time.monotonic() < deadline:
            time.sleep(_NAP)
            self._collect(wait=False)
        if not queued.is_done:
            self.settle()

    def poll(self) -> None:
        """Emit what has finished, now and then."""
        if len(self.ops) >= self._poll_at:
            self.settle(wait=len(self.ops) >= _MOST_PENDING)

    def settle_if_sync(self) -> None:
        if self.sync and not self.counter.batching:
            self.settle()

    def settle(self, *, wait: bool = True) -> None:
        self._collect(wait=False)
        # While the GPU catches up there is time for the analyses; once it has, it idles until the host goes on.
        for _ in range(_MOST_NAPS if wait else 0):
            if self.counter.batching or len(self.ops) + self.backlog.length() < _BEHIND:
                break
            time.sleep(_NAP)
            self._collect(wait=False)
        if wait and not self.idle:
            self._collect(wait=True)
        self._poll_at = len(self.ops) + _POLL_EVERY

    def _collect(self, *, wait: bool) -> None:
        self.backlog.collect(wait)
        self.counter.collect(wait=wait)
        ops = self.ops
        while self.backlog.emit_before(ops[0].after if ops else self.backlog.end()) and ops:
            if not ops[0].is_ready(wait):
                return
            self.emit(ops.popleft())


def resolved(values: Sequence[TensorValue]) -> list[TensorValue]:
    """A stand-in for what a CUDA graph leaves gives way to the value of the last replay that was emitted."""
    return [value if value.counted else value.source or value for value in values]


def _mark_used(op: PendingOp) -> None:
    """Counting a tensor again is no use of it."""
    if op.rule is RECOUNT and op.inputs and op.inputs[0].size == op.outputs[0].size:
        op.outputs[0].used = op.inputs[0].used
    else:
        for value in op.inputs:
            value.used = True
