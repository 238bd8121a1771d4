"""Keeps what replays have explained, so that a later call whose bad values came about in the same way needs none."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Hashable

from tensorsan._frontends.jax.arrays import ArrayState
from tensorsan._frontends.jax.program.calls import Call
from tensorsan._frontends.jax.program.codes import Hit, Reading
from tensorsan._frontends.jax.program.infinities import Seen
from tensorsan._frontends.jax.program.rewriting import Rewriter

_MOST_KEYS = 64

Outcome = dict[int, ArrayState]
"""The states of the results that are followed, by their positions."""


class Precedents:
    """For one function. A `key` says what a call took and gave."""

    def __init__(self, is_rare: bool) -> None:
        self._is_rare = is_rare
        self._outcomes: dict[Hashable, dict[frozenset[Hit], Outcome]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._outcomes

    def add(self, call: Call, key: Hashable, reading: Reading, outcome: Outcome, seen: Seen) -> None:
        """The function gets probes for whatever could hide behind the bad values that were `seen`."""
        if len(self._outcomes) >= _MOST_KEYS:
            self._outcomes.clear()
        kept = {at: dataclasses.replace(state) for at, state in outcome.items()}
        self._outcomes.setdefault(key, {})[reading.hits] = kept
        with call.settings():
            if rewriter := self._rewriter_of(call):
                rewriter.learn(call.primitive, call.params, seen)

    def latest(self, call: Call, reading: Reading) -> Reading | None:
        """What today's probes say of a call that may have run with fewer. None if only a replay can tell."""
        rewriter = self._rewriter_of(call)
        # Only a failure of the call's own probes is listed as unchecked.
        if rewriter and rewriter is not call.rewriter and rewriter.current.failure:
            return None
        if not rewriter or rewriter.current.probes == reading.probes:
            return reading
        # A `jax.Ref` has changed since, and must not be written again.
        if not call.before:
            with contextlib.suppress(Exception), call.settings():
                return rewriter.probe_again(call.primitive, call.params, call.args)
        return None

    def nearest(self, key: Hashable, reading: Reading) -> Outcome | None:
        """None unless some replay has explained each hit. Twenty probes could fire in a million combinations."""
        outcomes, hits = self._outcomes.get(key, {}), reading.hits
        if hits in outcomes or not hits:
            return outcomes.get(hits)
        return None if hits.difference(*outcomes) else outcomes[min(outcomes, key=lambda other: len(other ^ hits))]

    def _rewriter_of(self, call: Call) -> Rewriter | None:
        # Probes may change a result's last bits, and the whole program shares a function such as `log_softmax`.
        if not (call.rewriter and (self._is_rare or call.rewriter.is_library)):
            return call.rewriter
        call.rewriter.spare = call.rewriter.spare or Rewriter(call.primitive, call.params)
        return call.rewriter.spare
