"""Checkpoints over time: which files make up each, their order, and the last healthy one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tensorsan._files import roles
from tensorsan._files.listing import Listing
from tensorsan._files.names import is_below

_STEP = re.compile(r"(?<![a-z])(?:globalstep|steps?|iter(?:ation)?s?|updates?|ba)[-_=. ]?(\d+)(k?)(?![a-z\d])")
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep|checkpoint|ckpt|chkpt|snapshot)[-_=. ]?(\d+)(k?)(?![a-z\d])")
# With no word for it, as Orbax names its folders. Keras' manual has cp-0001.weights.h5 and model.01-0.57.keras.
_BARE = re.compile(
    r"^(?:(?:model|weights|state|optim(?:izer)?|ema|cp)[-_]|(?:model|weights)\.(?=\d+-))?"
    r"(\d+)(k?)(?:-\d+\.\d+)?(?:\.[a-z].*)?$"
)
_OF_A_MODEL = r"model|weight|param|state|optim|ckpt|checkpoint|\.(eqx|flax|keras|onnx|gguf)$"
STATE = re.compile(r"optim|sched|state|scaler|rank|ema")
"""In the name of what a save holds besides the model."""


class Member(NamedTuple):
    """One checkpoint: a file, or a folder of them."""

    path: str
    step: int
    listings: list[Listing]


def step_in(name: str, *, bare: bool = True) -> int | None:
    for pattern in (_STEP, _EPOCH, _BARE) if bare else (_STEP, _EPOCH):
        if match := pattern.search(name.lower()):
            return int(match[1]) * (1000 if match[2] else 1)
    return None


def runs_among(listings: Sequence[Listing], roots: Sequence[str]) -> list[list[Member]]:
    """A run is a folder whose entries have two steps or more. Each is returned in the order of its steps."""
    entries: dict[str, dict[str, list[Listing]]] = {}
    # `run/*/model.pt` names no folder, but its matches share one.
    top = os.path.commonpath(roots) if len(set(map(os.path.isabs, roots))) == 1 else ""
    for listing in listings:
        for path in _way_to(listing.path, top):
            entries.setdefault(os.path.dirname(path), {}).setdefault(path, []).append(listing)
    runs = [_run(entries[folder]) for folder in sorted(entries)]
    runs = [run for run in runs if len({member.step for member in run}) > 1 and not _is_data(run)]
    # Numbered folders around runs are seeds or trials. Bare numbers inside a checkpoint are ranks or layers.
    named = [run for run in runs if not _is_bare(run)]
    runs = [run for run in runs if not (_is_bare(run) and any(_holds(other, run) for other in named))]
    return [run for run in runs if not any(_holds(run, other) for other in runs)]


def _way_to(path: str, top: str) -> Iterator[str]:
    """The path and the folders around it, as far as `top`."""
    while True:
        yield path
        path, last = os.path.dirname(path), path
        if path in ("", last) or not (top in ("", ".") or is_below(path, top)):
            return


def _run(entries: dict[str, list[Listing]]) -> list[Member]:
    named = {path: step_in(os.path.basename(path)) for path in entries}
    recorded = {path: held[0].step if held[0].path == path else None for path, held in entries.items()}
    # A name may count epochs, which cannot be compared with the steps that files record.
    counts_steps = all(_STEP.search(os.path.basename(path).lower()) for path, step in named.items() if step is not None)
    if all(recorded[path] is not None for path, step in named.items() if step is not None):
        steps = recorded
    else:
        steps = {path: recorded[path] if step is None and counts_steps else step for path, step in named.items()}
    members = [Member(path, step, entries[path]) for path, step in steps.items() if step is not None]
    # The steps may start again with each epoch.
    epochs = {member.path: _EPOCH.search(os.path.basename(member.path).lower()) for member in members}
    first = {path: int(epoch[1]) for path, epoch in epochs.items() if epoch and epoch[0].startswith("ep")}
    first = first if counts_steps and len(first) == len(members) else {}
    members.sort(key=lambda member: (first.get(member.path, 0), member.step, member.path))
    copied = copies(members)
    return sorted(members, key=lambda member: (first.get(member.path, 0), member.step, member.path in copied))


def copies(run: list[Member]) -> set[str]:
    """The folders that were made from another of the same step, such as checkpoint-500-merged."""
    found: set[str] = set()
    for _, members in groupby(run, key=lambda member: member.step):
        names = {member.path: os.path.basename(member.path).removesuffix(".ckpt").lower() for member in members}
        original = min(names.values(), key=len)
        added = {path: name.replace(original, "") for path, name in names.items() if original in name}
        found |= {path for path, words in added.items() if words and not STATE.search(words) and os.path.isdir(path)}
    return found


def _is_data(run: list[Member]) -> bool:
    """Samples, classes and shards of a data set are numbered too. A checkpoint shows some sign of a model."""
    if not _is_bare(run):
        return False
    around = os.path.dirname(os.path.dirname(os.path.abspath(run[0].path)))
    return not any(
        each.step is not None
        or re.search(_OF_A_MODEL, os.path.relpath(each.path, around).lower())
        or os.path.isdir(each.path)
        or any(roles.is_weight(tensor.name) or re.search(_OF_A_MODEL, tensor.name) for tensor in each.tensors)
        for member in run
        for each in member.listings
    )


def _is_bare(run: list[Member]) -> bool:
    return all(_BARE.search(os.path.basename(member.path).lower()) for member in run)


def _holds(outer: list[Member], inner: list[Member]) -> bool:
    return any(is_below(os.path.dirname(inner[0].path), member.path) for member in outer)


def unnumbered(name: str) -> str:
    return re.sub(r"\d+", "N", name)


def place_in(member: Member, listing: Listing) -> str:
    """A file's name in a way that is the same at each step, and differs from rank to rank."""
    if listing.path != member.path:
        return _STEP.sub("step", os.path.relpath(listing.path, member.path))
    return unnumbered(os.path.basename(member.path)) + ranks_in(member.path)


def ranks_in(path: str) -> str:
    return "".join(re.findall(r"rank[-_]?\d+", os.path.basename(path)))


def way_up(path: str) -> list[str]:
    """The path, and each folder around it."""
    way = [path]
    while (outer := os.path.dirname(way[-1]) or ".") != way[-1]:
        way.append(outer)
    return way


def model_files(member: Member) -> Iterator[str]:
    """All but the optimizer's own. Megatron's `model_optim_rng.pt` holds both."""
    for listing in member.listings:
        folder, name = os.path.dirname(listing.path).removeprefix(member.path), os.path.basename(listing.path)
        in_its_folder = listing.path != member.path and not roles.is_of_the_model(f"{folder}/")
        if not in_its_folder and ("model" in name or roles.is_of_the_model(name)):
            yield listing.shown
