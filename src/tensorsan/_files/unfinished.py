"""Signs that a save did not finish: commit markers, temporary names and missing ranks."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from tensorsan._files import errors, series
from tensorsan._files.folders import Folders
from tensorsan._files.listing import Listing
from tensorsan._files.state_files import read_json

Sign = tuple[str, str]
"""A path, and what is wrong with it."""
_DISK = Folders()
_UNFINISHED = "the save did not finish"
# The names under which Orbax, Hugging Face's Trainer and Flax write until they are done.
_LIBRARYS_TEMPORARY = r".*\.(orbax-checkpoint-tmp.*|partial_save)|tmp-checkpoint-\d+.*|checkpoint_tmp"
_TEMPORARY = r".+\.(tmp|temp|part|partial|incomplete|crdownload)"
# Once every rank is done, Megatron and verl write the step into the first, and DeepSpeed the tag into the other.
_TRACKERS = "latest_checkpointed_iteration.txt", "latest"
# In Megatron's mp_rank_00_001, the second number is a rank too.
_RANK = (
    r"(?:(?<![a-z])rank[-_]?|(?<=^mp_rank_\d\d)_(?=\d{3}$)|fsdp_shard_|^rng_state_|^random_states_|^consolidated\.)"
    r"(\d{1,6})(?!\d)"
)
# Elsewhere a rank may be that of a LoRA, so only a rank 0 shows that processes are meant.
_SURELY_A_RANK = r"[dmpt]p_rank_|^rng_state_|^random_states_|^consolidated\.|world_size_"
_TRAINERS_STATE = r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)\w*\.\w+"
_WORLD_SIZE = r"world_size[-_]?(\d{1,6})(?!\d)|rank[-_]?\d+[-_]of[-_](\d{1,6})(?!\d)"


def signs(
    paths: Sequence[str],
    listings: Sequence[Listing],
    roots: Sequence[str],
    runs: list[list[series.Member]],
    broken: dict[str, str],
) -> dict[str, str]:
    """Say by path why each checkpoint is unfinished. One that is already known to be incomplete needs no more reasons.

    `paths` are those around the listings, and `broken` has the state files that cannot be read.
    """
    failed = {listing.path for listing in listings if listing.unchecked}
    found = {path: why for path, why in broken.items() if path not in failed}
    known = {outer for path in (*failed, *found) for outer in series.way_up(path)}
    for path, why in (*own_signs(paths, listings, roots, _DISK), *_inferred_signs(runs)):
        if path not in known:
            found[path] = why
            known.update(series.way_up(path))
    return found


def _inferred_signs(runs: list[list[series.Member]]) -> Iterator[Sign]:
    for run in runs:
        from tensorsan._files.lacking import lacking

        yield from ((member.path, f"it may be unfinished: {why}") for member, why in lacking(run))


def own_signs(
    paths: Sequence[str], listings: Sequence[Listing], roots: Sequence[str], around: Folders
) -> Iterator[Sign]:
    """Those that a checkpoint shows without being compared with other steps."""
    for path in paths:
        if why := _temporary(path, named=[path] == list(roots)) or _uncommitted(path, around):
            yield path, why
    yield from _without_weights(paths, listings, around)
    folders: dict[str, list[str]] = {}
    for path in paths:
        folders.setdefault(os.path.dirname(path), []).append(path)
    declared = {listing.path: listing.ranks for listing in listings if listing.ranks}
    among, named = set(paths), Counter(map(os.path.dirname, roots))
    for folder, held in folders.items():
        yield from _past_the_tracker(folder, held, around)
        # One file that is named by itself says nothing of its neighbours.
        if (folder or ".") in among or named[folder] > 1:
            yield from _missing_ranks(folder, held, declared, around)


def paths_around(listings: Sequence[Listing], roots: Sequence[str]) -> list[str]:
    """The files that were read, and the folders around them as far as the paths that were named."""
    tops, paths = set(roots), dict[str, None]()
    for listing in listings:
        way = series.way_up(listing.path)
        last = max((at for at, path in enumerate(way) if path in tops), default=0)
        paths.update(dict.fromkeys(way[: last + 1]))
    return list(paths)


def _temporary(path: str, *, named: bool) -> str | None:
    """A program may well scan its own temporary file, to decide whether to rename it."""
    name = os.path.basename(os.path.abspath(path))
    if re.fullmatch(_LIBRARYS_TEMPORARY, name) or (not named and re.fullmatch(_TEMPORARY, name)):
        return f"it still has a temporary name: {_UNFINISHED}"
    return None


def _uncommitted(path: str, around: Folders) -> str | None:
    whole = os.path.abspath(path)
    # NeMo's marker stands for all ranks, and lies beside their folders.
    folder, name = os.path.split(whole)
    if re.search(r"[mt]p_rank|fsdp_shard", os.path.basename(folder)):
        folder = os.path.dirname(folder)
    marker = re.sub(r"(-EMA)?(\.ckpt)?(\.nemo)?$", "", name, count=1) + "-unfinished"
    if around.is_file(os.path.join(folder, marker)):
        return f"NeMo has not removed {marker}: {_UNFINISHED}"
    if not around.is_folder(path):
        return None
    if _is_trainers(whole, around) and not around.has(f"{path}/trainer_state.json"):
        return f"it has no trainer_state.json, which the Trainer writes last: {_UNFINISHED}"
    # Inside an archive, an Orbax checkpoint is unchecked in any case.
    return _uncommitted_by_orbax(whole) if around is _DISK else None


def _uncommitted_by_orbax(whole: str) -> str | None:
    # A step's items are committed one by one, and then the step.
    if _orbax_is_writing(whole) or (os.path.exists(f"{whole}/_METADATA") and _orbax_is_writing(os.path.dirname(whole))):
        return f"Orbax has not committed it with a commit_success.txt: {_UNFINISHED}"
    return _broken_orbax_item(whole)


def _is_trainers(path: str, around: Folders) -> bool:
    is_named_so = re.fullmatch(r"checkpoint-\d+", os.path.basename(os.path.abspath(path)))
    return bool(is_named_so) and around.has(f"{path}/training_args.bin")


def _without_weights(paths: Sequence[str], listings: Sequence[Listing], around: Folders) -> Iterator[Sign]:
    with_a_model = set()
    for listing in listings:
        name = os.path.basename(listing.path)
        if listing.tensors and not re.fullmatch(_TRAINERS_STATE, name):
            with_a_model.update(series.way_up(listing.path))
        # ZeRO-3 and FSDP leave these in the model, and keep the values in the ranks' files.
        hollow = (each.name for each in listing.tensors if each.shape == (0,) and each.name.endswith(".weight"))
        if (first := next(hollow, None)) and not re.search(_RANK, name):
            yield listing.path, f"{first} has the shape [0]: a sharded model was saved without gathering its weights"
    for path in paths:
        if path not in with_a_model and _is_trainers(path, around):
            yield path, "it has the Trainer's state, but no weights"


def _broken_orbax_item(folder: str) -> str | None:
    """_CHECKPOINT_METADATA names the items of a step, each with the class that saved it."""
    try:
        handlers = dict(read_json(f"{folder}/_CHECKPOINT_METADATA")["item_handlers"])
    except (OSError, errors.UnreadableError, LookupError, TypeError, ValueError):
        return None
    for item, handler in handlers.items():
        place, kind = f"{folder}/{os.path.basename(str(item))}", str(handler).rpartition(".")[2]
        held = set(os.listdir(place)) - {"commit_success.txt"} if os.access(f"{place}/", os.R_OK) else set()
        # People delete a whole item of arrays, such as the optimizer's, to share the rest.
        if kind in ("StandardCheckpointHandler", "PyTreeCheckpointHandler") and held:
            needed = {"_METADATA"} | (held & {"_sharding"})
        elif kind == "JsonCheckpointHandler":
            needed = held or {"metadata"}
        else:
            continue
        for name in sorted(needed):
            try:
                read_json(f"{place}/{name}")
            except (OSError, errors.UnreadableError) as error:
                return f"Orbax cannot restore its {item}/{name}: {errors.cause_of(error)}"
    return None


def _orbax_is_writing(folder: str) -> bool:
    """Orbax starts with _CHECKPOINT_METADATA, and ends with a time in it and then commit_success.txt.

    Older versions wrote that file only on buckets, where they cannot rename a folder.
    """
    if not os.path.exists(metadata := f"{folder}/_CHECKPOINT_METADATA") or os.path.exists(
        f"{folder}/commit_success.txt"
    ):
        return False
    try:
        if any(os.path.exists(f"{folder}/{item}/commit_success.txt") for item in os.listdir(folder)):
            return True
        return read_json(metadata).get("commit_timestamp_nsecs") is None
    except (OSError, errors.UnreadableError, AttributeError):
        return True


def _past_the_tracker(folder: str, paths: list[str], around: Folders) -> Iterator[Sign]:
    steps = {path: step for path in paths if (step := series.step_in(os.path.basename(path))) is not None}
    for name in _TRACKERS if steps else ():
        if not around.is_file(tracker := os.path.join(folder, name)):
            continue
        try:
            text = around.head(tracker, 256).decode(errors="replace").strip()
        except OSError as error:
            yield tracker, errors.cause_of(error)
            continue
        if not text.strip("\0"):
            yield tracker, f"the file is empty, so a resume will fail: {_UNFINISHED}"
        elif text.isprintable() and (last := series.step_in(text)) is not None:
            for path, step in steps.items():
                is_tracked = text.isdigit() or series.unnumbered(text) == series.unnumbered(os.path.basename(path))
                if step > last and is_tracked and around.is_folder(path):
                    yield path, f"{name}, which is written last, still says {text}: {_UNFINISHED}"


def _missing_ranks(folder: str, paths: list[str], declared: dict[str, int], around: Folders) -> Iterator[Sign]:
    """Ranks are numbered from 0 without a gap, and some names and files say how many there are."""
    # By what comes before and after the rank in a name: one such path, and the number of ranks if it is stated.
    sets: dict[tuple[str, str], tuple[str, int]] = {}
    for path in paths:
        name = os.path.basename(path)
        stated = re.search(_WORLD_SIZE, name)
        size = int(stated[1] or stated[2]) if stated else declared.get(path, 0) if "zero_pp_rank" in name else 0
        for number, match in enumerate(re.finditer(_RANK, name)):
            sets.setdefault((name[: match.start(1)], name[match.end(1) :]), (path, 0 if number else size))
    try:
        entries = around.names_in(folder) if sets else []
    except OSError:
        return
    found: dict[tuple[str, str], dict[int, str]] = {}
    for entry in entries:
        for match in re.finditer(_RANK, entry):
            found.setdefault((entry[: match.start(1)], entry[match.end(1) :]), {})[int(match[1])] = match[1]
    for (before, after), (path, size) in sets.items():
        ranks = found.get((before, after), {})
        if 0 in ranks or (ranks and re.search(_SURELY_A_RANK, before)):
            width, end = min(map(len, ranks.values())), max(size, max(ranks) + 1)
            if absent := end - len(ranks):
                first = next(rank for rank in range(end) if rank not in ranks)
                more = f" and {absent - 1:,} more" if absent > 1 else ""
                yield path, f"another rank's file is missing: {before}{first:0{width}}{after}{more}"
