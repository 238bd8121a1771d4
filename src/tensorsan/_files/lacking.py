"""A save that stops between two files leaves each of them whole. The other steps of the run show what it lacks."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from tensorsan._files import counting, errors, roles, series, state_files
from tensorsan._files.listing import Listing
from tensorsan._files.series import STATE, Member, unnumbered

# rsync copies to a hidden name.
_TEMPORARY = re.compile(r"(?<![a-z])(tmp|temp|partial|incomplete|unfinished)(?![a-z])|\.part$|^\.")
# These hold no tensors, and some are written last. A resume fails without them, or passes the checkpoint over.
_NEEDED = re.compile(
    r"((adapter_)?config|meta(data)?|(\w+_)?state)\.json|latest|\.snapshot_metadata"
    r"|[._]?(commit_success|success|done|commit(ted)?|completed?|finished)(\.txt|\.marker)?",
    re.I,
)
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

    @property
    def is_a_folder(self) -> bool:
        return any(os.path.isdir(member.path) for member in self.members)

    def __str__(self) -> str:
        return f"step {self.members[0].step:,}"


def lacking(run: list[Member]) -> Iterator[tuple[Member, str]]:
    """Yield each checkpoint that looks unfinished, with the sign."""
    marked = [member for member in run if _TEMPORARY.search(os.path.basename(member.path).lower())]
    # A word that is in every name of the run is only how its checkpoints are called.
    temporary = marked if len(marked) < len(run) else []
    yield from ((member, "it still has a temporary name") for member in temporary)
    # A merged or converted copy is compared only with others of its kind.
    copies, skipped = series.copies(run), {member.path for member in temporary}
    alike: dict[str, list[Member]] = {}
    for member in (member for member in run if member.path not in skipped):
        alike.setdefault(unnumbered(member.path) if member.path in copies else "", []).append(member)
    for members in alike.values():
        yield from _compared([_step(list(step)) for _, step in groupby(members, key=lambda member: member.step)])


def _compared(steps: list[_Step]) -> Iterator[tuple[Member, str]]:
    holders = Counter(name for step in steps for name in step.names)
    # What one step alone has, such as an exported model, may be no part of a save.
    rare = {name for name, count in holders.items() if count == 1 and not STATE.search(name)}
    # A step that was packed into one file is not compared with the folders.
    last_whole: dict[bool, _Step] = {}
    filled: dict[str, Member] = {}
    for at, step in enumerate(steps):
        earlier, following = last_whole.get(step.is_a_folder), steps[at + 1 : at + 2]
        # Of two steps, the later may just as well be the odd one, unless it has the file that the Trainer writes last.
        extras = rare if len(steps) > 2 or "trainer_state.json" in step.sizes else set()
        signs = list(_emptied(step, filled))
        why = earlier and (_absent(step, earlier, extras) or _broken(step, earlier) or _fewer(step, earlier, following))
        # A step may have fewer kinds of file than a later one, but not fewer of the ranks' shares.
        why = why or next(filter(None, (_fewer(step, later, None) for later in steps[at + 1 : at + 3])), None)
        why = why or (earlier and _lost_weights(step, earlier, following))
        signs += [(member, why) for member in step.members] if why else []
        yield from signs
        if not signs and not any(listing.unchecked for member in step.members for listing in member.listings):
            last_whole[step.is_a_folder] = step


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
    has_a_model = not all(map(STATE.search, step.kinds.keys() - {"training_args.bin"}))
    extras = extras | {kind for kind in earlier.kinds if kind.endswith((".gguf", ".onnx"))}
    absent = earlier.names - step.names - (extras & earlier.kinds.keys() if has_a_model else set())
    return f"it has no {min(absent)}, as {earlier} does" if absent else None


def _lost_weights(step: _Step, earlier: _Step, following: list[_Step]) -> str | None:
    """A model that was changed on purpose has new names too, or stays without those weights in the `following` step."""
    held, before = _names_by_model(step), _names_by_model(earlier)
    for kind, names in held.items():
        lost = set(filter(roles.is_weight, before[kind] - names)) if names < before.get(kind, set()) else None
        if lost and not any(_names_by_model(each).get(kind) == names for each in following):
            more = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
            return f"it lacks the weight {min(lost)}{more}, which {earlier} has"
    return None


def _names_by_model(step: _Step) -> dict[str, set[str]]:
    """The tensors' names in each kind of file, with its shards and ranks taken together."""
    held: dict[str, set[str]] = {}
    for member in step.members:
        for listing in (listing for listing in member.listings if listing.tensors):
            names = held.setdefault(unnumbered(series.place_in(member, listing)), set())
            names.update(tensor.name for tensor in listing.tensors)
    return held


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
