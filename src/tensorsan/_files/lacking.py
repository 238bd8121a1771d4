"""A save that stops between two files leaves each of them whole. The other steps of the run show what it lacks."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from tensorsan._files import counting, errors, series, state_files
from tensorsan._files.listing import Listing
from tensorsan._files.series import Member, unnumbered

_TEMPORARY = re.compile(r"(?<![a-z])(tmp|temp|partial|incomplete|unfinished)(?![a-z])|\.part$")
# These hold no tensors, and some are written last. A resume fails without them, or passes the checkpoint over.
_NEEDED = re.compile(
    r"((adapter_)?config|meta(data)?|(\w+_)?state)\.json|latest|\.snapshot_metadata"
    r"|[._]?(commit_success|success|done|commit(ted)?|completed?|finished)(\.txt|\.marker)?",
    re.I,
)
_STATE = re.compile(r"optim|sched|state|scaler|rank|ema")
_MAY_BE_EMPTY = re.compile(r"\.(log|out|err|lock)$")
_OF_A_STEP = re.compile(r"(model|optim\w*?)[-_]\D*\d+\.|.*(?<![a-z])rank[-_]?\d")


class _Step(NamedTuple):
    members: list[Member]
    kinds: dict[str, list[Listing]]
    """Its files, by a name that is the same at each step and for each rank."""
    sizes: dict[str, int]
    """The bytes of each other file in its folder."""

    @property
    def names(self) -> set[str]:
        return self.kinds.keys() | set(filter(_NEEDED.fullmatch, self.sizes))

    def __str__(self) -> str:
        return f"step {self.members[0].step:,}"


def lacking(run: list[Member]) -> Iterator[tuple[Member, str]]:
    """Yield each checkpoint that looks unfinished, with the sign."""
    steps = [_step(list(members)) for _, members in groupby(run, key=lambda member: member.step)]
    holders = Counter(name for step in steps for name in step.names)
    # What one step alone has among several, such as an exported model, is no part of a save.
    extras = {name for name, count in holders.items() if count == 1 and len(steps) > 2 and not _STATE.search(name)}
    marked = [member for member in run if _TEMPORARY.search(os.path.basename(member.path).lower())]
    # A word that is in every name of the run is only how its checkpoints are called.
    temporary = {member.path for member in marked} if len(marked) < len(run) else set()
    earlier: _Step | None = None
    filled: dict[str, Member] = {}
    for at, step in enumerate(steps):
        signs = [(member, "it still has a temporary name") for member in step.members if member.path in temporary]
        signs += _emptied(step, filled)
        why = earlier and (_absent(step, earlier, extras) or _broken(step, earlier))
        why = why or (earlier and _fewer(step, earlier, steps[at + 1 : at + 2]))
        # A step may have fewer kinds of file than a later one, but not fewer of the ranks' shares.
        why = why or next(filter(None, (_fewer(step, later, None) for later in steps[at + 1 : at + 3])), None)
        signs += [(member, why) for member in step.members] if why else []
        yield from signs
        if not signs and not any(listing.unchecked for member in step.members for listing in member.listings):
            earlier = step


def _step(members: list[Member]) -> _Step:
    step = _Step(members, {}, {})
    for member in members:
        for listing in member.listings:
            if listing.path != member.path:
                step.kinds.setdefault(unnumbered(os.path.relpath(listing.path, member.path)), []).append(listing)
            elif _OF_A_STEP.match(name := os.path.basename(member.path)):
                step.kinds.setdefault(unnumbered(name), []).append(listing)
        read = {os.path.basename(listing.path) for listing in member.listings}
        try:
            with os.scandir(member.path) as entries:
                step.sizes.update({e.name: e.stat().st_size for e in entries if e.is_file() and e.name not in read})
        except OSError:  # it is a file, or is noted as unreadable
            continue
    return step


def _absent(step: _Step, earlier: _Step, extras: set[str]) -> str | None:
    has_a_model = not all(map(_STATE.search, step.kinds))
    absent = earlier.names - step.names - (extras & earlier.kinds.keys() if has_a_model else set())
    return f"it has no {min(absent)}, as {earlier} does" if absent else None


def _broken(step: _Step, earlier: _Step) -> str | None:
    for name, size in sorted(step.sizes.items()):
        if not earlier.sizes.get(name) or _MAY_BE_EMPTY.search(name):
            continue
        if not size:
            return f"its {name} is empty, unlike that of {earlier}"
        if (
            name.endswith(".json")
            and not state_files.is_state(name)
            and not _parses(step, name)
            and _parses(earlier, name)
        ):
            return f"its {name} is not valid JSON, unlike that of {earlier}"
    return None


def _parses(step: _Step, name: str) -> bool:
    try:
        for path in filter(os.path.isfile, (os.path.join(member.path, name) for member in step.members)):
            state_files.read_json(path)
    except (OSError, errors.UnreadableError):
        return False
    return True


def _emptied(step: _Step, filled: dict[str, Member]) -> Iterator[tuple[Member, str]]:
    """Files that are whole and hold no values. `filled` has the last checkpoint in which each did."""
    for member in step.members:
        for listing in member.listings:
            place = series.place_in(member, listing)
            if any(part.bytes for tensor in listing.tensors for part in tensor.parts):
                filled[place] = member
            elif place in filled and not listing.unchecked and not listing.shards:
                which = "it" if listing.path == member.path else f"its {os.path.relpath(listing.path, member.path)}"
                yield member, f"{which} holds no values, unlike that of step {filled[place].step:,}"


def _fewer(step: _Step, other: _Step, following: list[_Step] | None) -> str | None:
    """A job that goes on with fewer ranks has fewer files too, but the same values in them.

    That does not hold for what each rank has whole, such as its random state. Those files are enough if the others were
    shared out anew, or if the `following` step has just as many. With None, they are not compared.
    """
    fewer = {kind: held for kind, held in step.kinds.items() if len(held) < len(other.kinds.get(kind, ()))}
    shares = {kind: [_float_bytes(listing) for listing in other.kinds[kind]] for kind in fewer}
    short = [
        kind
        for kind, held in fewer.items()
        if any(shares[kind]) and sum(map(_float_bytes, held)) < sum(shares[kind]) - min(shares[kind]) / 2
    ]
    if not short and following is not None and not any(map(any, shares.values())):
        short = [
            kind for kind in fewer if not any(len(each.kinds.get(kind, ())) == len(fewer[kind]) for each in following)
        ]
    if not short:
        return None
    kind = min(short)
    return f"it has {len(fewer[kind]):,} of the {len(other.kinds[kind]):,} files {kind} that {other} has"


def _float_bytes(listing: Listing) -> int:
    return counting.total_bytes([tensor for tensor in listing.tensors if "float" in tensor.dtype])
