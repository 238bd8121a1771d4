"""From the paths that a user gave to a listing of every checkpoint among them."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Sequence
from importlib import import_module

from tensorsan._files import errors, kinds, limits, names, state_files
from tensorsan._files.listing import Listing
from tensorsan._files.series import step_in, unnumbered

_HUB = "hf://"
_NO_CHECKPOINT = "no checkpoint is in this folder"


class Survey:
    def __init__(self, paths: Iterable[str]) -> None:
        self.listings: dict[str, Listing] = {}
        self.roots: list[str] = []
        """The files and folders that were named, or that a pattern matched."""
        self._passed_over: dict[str, str] = {}
        self._aliases: dict[str, str] = {}
        for path in paths:
            self._add(path)
        for listing in list(self.listings.values()):
            self._add_shards(listing)
        self._drop_data_files()
        self._add_namesakes()
        if not any(listing.tensors or listing.unchecked for listing in self.listings.values()):
            for root in self.roots:
                self._listing(root).fail(self._passed_over.pop(root, "it holds no tensors"))

    @property
    def passed_over(self) -> tuple[str, ...]:
        return tuple(map(self.shown, self._passed_over))

    def shown(self, path: str) -> str:
        for folder, alias in self._aliases.items():
            if names.is_below(path, folder):
                return alias + path[len(folder) :]
        return path

    def _listing(self, path: str) -> Listing:
        return self.listings.setdefault(_key(path), Listing(path, self.shown(path)))

    def _add(self, path: str) -> None:
        if path.startswith(_HUB):
            self._add_from_hub(path)
        elif os.path.lexists(path) or not glob.has_magic(path):
            self._add_roots([path])
        elif matches := glob.glob(os.path.expanduser(path), recursive=True):
            self._add_roots(sorted(matches))
        else:
            self._listing(path).fail("no file matches this pattern")

    def _add_from_hub(self, address: str) -> None:
        from tensorsan._files.hub import download

        try:
            snapshot = download(address)
        except Exception as error:
            self._listing(address).fail(errors.cause_of(error))
            return
        self._aliases[snapshot.folder] = snapshot.address
        earlier = set(self.listings)
        self._add_roots(snapshot.paths)
        if snapshot.gap:
            # Any folder may lack a file, so none is a checkpoint to resume from.
            added = [listing.path for key, listing in self.listings.items() if key not in earlier]
            folders = {path if os.path.isdir(path) else os.path.dirname(path) for path in added}
            for folder in sorted(folders) or [snapshot.folder]:
                self._listing(folder).fail(snapshot.gap)

    def _add_roots(self, paths: Sequence[str]) -> None:
        for path in paths:
            path = os.path.expanduser(path)
            path = os.path.normpath(path) if path and ".." not in path else path.rstrip("/")
            if os.path.basename(path) == ".metadata" or path.endswith(".distcp"):
                path = os.path.dirname(path) or "."
            self.roots.append(path)
            if not os.path.isdir(path):
                self._add_file(path, named=True)
            elif not self._add_folder(path, (os.path.realpath(path),)):
                self._listing(path).fail(_NO_CHECKPOINT)

    def _add_folder(self, folder: str, around: tuple[str, ...]) -> bool:
        """Return whether it holds anything to report. `around` has the real paths from the root to the folder."""
        try:
            limits.within(limits.NESTING, len(around), "folders inside each other")
            entries = sorted(os.listdir(folder), key=names.in_number_order)
        except (OSError, errors.UnreadableError) as error:
            self._listing(folder).fail(errors.cause_of(error))
            return True
        found = False
        signs = kinds.FOLDER_READERS.items()
        if reader := next((name for name, sign in signs if any(map(sign.fullmatch, entries))), None):
            module = import_module(f"tensorsan._files.readers.{reader}")
            if _key(folder) not in self.listings:
                with (listing := self._listing(folder)).reading():
                    module.read(listing)
            found, entries = True, module.others_among(folder, entries)
        filled, hollow = set(), []
        for entry in entries:
            path = entry if folder == "." else os.path.join(folder, entry)
            if not os.path.isdir(path):
                found |= self._add_file(path)
                continue
            if names.is_tools_folder(entry) or names.is_blob_store(path) or names.is_installed(path):
                self._passed_over[path] = _NO_CHECKPOINT
                continue
            real = os.path.realpath(path)
            if os.path.islink(path) and _is_visited_anyway(real, around):
                continue
            if self._add_folder(path, (*around, real)):
                filled.add(unnumbered(path))
            elif step_in(entry, bare=False) is not None:
                hollow.append(path)
        # Others hold the samples or the scores of a step, or are steps of something else than training.
        for path in hollow:
            if unnumbered(path) in filled or _is_a_save_that_began(path):
                self._listing(path).fail(_NO_CHECKPOINT)
                found = True
        return found or bool(filled)

    def _add_file(self, path: str, *, named: bool = False, required: bool = False) -> bool:
        if _key(path) in self.listings:
            return True
        listing = Listing(path, self.shown(path))
        try:
            kinds.read_file(listing)
        except Exception as error:
            why = errors.cause_of(error)
            if isinstance(error, FileNotFoundError) and os.path.islink(path):
                why = f"a link to {os.readlink(path)}, which does not exist"
            if not required and _is_harmless(path, error, named):
                if named or not os.path.basename(path).startswith("."):
                    self._passed_over[path] = why
                return False
            listing.fail(why)
        if not named and (siblings := names.sibling_shards(path)) and _key(siblings[0]) not in self.listings:
            listing.shards = {**{sibling: [] for sibling in siblings}, **listing.shards}
        self.listings[_key(path)] = listing
        self._passed_over.pop(path, None)
        return bool(listing.tensors or listing.unchecked or listing.shards)

    def _add_shards(self, owner: Listing) -> None:
        for path, promised in owner.shards.items():
            if not os.path.lexists(path) and _key(path) not in self.listings:
                self._listing(path).fail(f"a missing shard of {os.path.basename(owner.path)}")
            self._add_file(path, named=True, required=True)
            shard = self._listing(path)
            if promised and not shard.unchecked:
                # One entry of a PyTorch file may hold several tensors, whose names go on from its own.
                held = {tensor.name for tensor in shard.tensors}
                held |= {name.rpartition(".")[0] for name in held}
                if absent := [name for name in promised if name not in held]:
                    more = f" and {len(absent) - 1:,} more" if absent[1:] else ""
                    shard.fail(f"it lacks {absent[0]}{more}, which {os.path.basename(owner.path)} places in it")

    def _drop_data_files(self) -> None:
        """A file that another has claimed as its data is no checkpoint by itself."""
        for owner in list(self.listings.values()):
            for path in owner.files.keys() - {owner.path}:
                self._passed_over.pop(path, None)
                if (other := self.listings.get(_key(path))) and other is not owner and not other.tensors:
                    del self.listings[_key(path)]

    def _add_namesakes(self) -> None:
        """If `net_1.sav` holds tensors, an empty `net_2.sav` was meant to."""
        known = {unnumbered(listing.path) for listing in self.listings.values() if listing.tensors}
        for path in [path for path in self._passed_over if unnumbered(path) in known]:
            self._listing(path).fail(self._passed_over.pop(path))


def _is_a_save_that_began(folder: str) -> bool:
    """A save makes its folders first, and often writes a config before the weights."""
    return bool(state_files.among(folder)) or not any(files for _, _, files in os.walk(folder))


def _is_visited_anyway(real: str, around: tuple[str, ...]) -> bool:
    """Of the folder that a link leads to. One in a tool's folder, such as a cache, is reached only by its links."""
    steps = real[len(around[0]) :].split(os.sep)
    in_sight = names.is_below(real, around[0]) and not any(map(names.is_tools_folder, steps))
    return in_sight or any(names.is_below(outer, real) for outer in around)


def _is_harmless(path: str, error: Exception, named: bool) -> bool:
    """A shell's `*` names the README too."""
    if isinstance(error, kinds.NotACheckpointError):
        # Such as an empty checkpoint_500. With an ending, it may be a sample or a log of that step.
        name = os.path.basename(path)
        numbered = name[-1:].isdigit() and step_in(name, bare=False) is not None and error.is_stub
        return not error.matters(path) and (names.is_companion(path) or not (named or numbered))
    if named:
        return False
    # A link that leads nowhere may stand for a whole folder, such as one on a disk that is not mounted.
    if isinstance(error, OSError) and (os.path.islink(path) or not isinstance(error, FileNotFoundError)):
        return names.is_companion(path)
    return not os.path.isfile(path) and not names.promises_weights(path)


def _key(path: str) -> str:
    """The same for two spellings of one place. A link to a file has its own, since it may be in another checkpoint."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)
