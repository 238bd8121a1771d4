"""Tar archives, NeMo's .nemo among them. Members are read where they lie: a name or a link never reaches the disk."""

from __future__ import annotations

import posixpath
import tarfile
from collections.abc import Iterator
from typing import NamedTuple

from tensorsan._files import errors, kinds, limits, names, scratch, series, state_files, unfinished
from tensorsan._files.folders import ArchiveFolders
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers.json_object import load_json
from tensorsan._files.regions import Cursor, Region

_END_BYTES = 2 * tarfile.BLOCKSIZE
_MOST_LINKS = 40
# Left out of names, so that those of a .nemo are those of its state_dict.
_NEMO_WEIGHTS = "model_weights.ckpt"


class _Member(NamedTuple):
    path: str
    data: Region | None
    """None for a link, and for a sparse file."""
    target: str | None
    """The path in the archive to which a link leads."""


def read(region: Region, listing: Listing, name: str) -> None:
    members: list[_Member] = []
    before = len(listing.tensors), len(listing.unchecked)
    with listing.reading(name or None):
        members.extend(_members(scratch.seekable(region, listing)))
    _Archive(members, listing, name).read()
    is_nemo = listing.path.endswith(".nemo") and not name
    if (is_nemo or not members) and before == (len(listing.tensors), len(listing.unchecked)):
        raise errors.UnreadableError("it holds no tensors")


class _Archive:
    def __init__(self, members: list[_Member], listing: Listing, name: str) -> None:
        self._members, self._listing, self._name = members, listing, name
        self._by_path = {member.path: member for member in members}
        self._targets = {member.target for member in members if member.target is not None}
        around = (folder for member in members for folder in _around(member.path))
        self._linked_folders = self._targets.intersection(around) if self._targets else set()
        # A folder around everything is left out, so that the tensors of each step have the same names.
        self._top = posixpath.commonpath([*map(posixpath.dirname, self._by_path)] or [""])
        self._passed_over: dict[str, kinds.NotACheckpointError] = {}
        self._shard_sets: set[str] = set()
        # `tar -C checkpoint-5 .` leaves the folder's name only in the archive's own.
        self._root = "/" + (posixpath.basename(name or listing.path).partition(".")[0] or "archive")

    def read(self) -> None:
        split, tensors = self._split_checkpoints(), len(self._listing.tensors)
        checkpoints = []
        for member in sorted(self._members, key=lambda member: member.target is not None):
            if member.path not in split:
                before = len(self._listing.tensors)
                with self._listing.reading(joined(self._name, self._short(member.path))):
                    self._read(member)
                if found := self._listing.tensors[before:]:
                    checkpoints.append(own := Listing(f"{self._root}/{member.path}", self._listing.shown))
                    own.tensors, own.ranks = found, self._listing.ranks
        # An archive with no tensors is no checkpoint, whatever its config.json holds.
        for path, data, _ in self._members if len(self._listing.tensors) > tensors else ():
            if data is not None and state_files.is_state(posixpath.basename(path)):
                with self._listing.reading(name := joined(self._name, self._short(path))):
                    for setting, number in state_files.bad_settings(state_files.parse(data)):
                        self._listing.add_number(joined(name, setting), number)
        if checkpoints and not self._listing.unchecked:
            self._report_unfinished(checkpoints)

    def _report_unfinished(self, checkpoints: list[Listing]) -> None:
        """The first sign is enough, since the archive counts as one checkpoint."""
        root = self._root
        folders = ArchiveFolders({f"{root}/{path}": data for path, data, _ in self._members if path})
        paths = unfinished.paths_around(checkpoints, [root])
        if sign := next(unfinished.own_signs(paths, checkpoints, [root], folders), None):
            self._listing.fail(sign[1], joined(self._name, sign[0][len(root) + 1 :]))
        elif _has_several_steps(paths):
            why = "it holds several steps of a run, which are compared only in a folder; unpack it first"
            self._listing.fail(why, self._name)

    def _short(self, path: str) -> str:
        return path[len(self._top) :].lstrip("/")

    def _split_checkpoints(self) -> set[str]:
        """Report the checkpoints that are folders, whose readers need them on disk. Return their members."""
        signs = kinds.FOLDER_READERS.values()
        marks = [path for path in self._by_path if any(sign.fullmatch(posixpath.basename(path)) for sign in signs)]
        if not marks:
            return set()
        why = "part of a distributed, Orbax or zarr checkpoint, which is read only from a folder; unpack it first"
        self._listing.fail(why, joined(self._name, self._short(marks[0])))
        folders = set(map(posixpath.dirname, marks))
        inside = (path for path in self._by_path if not folders.isdisjoint(_around(path)))
        return {*marks, *(path for path in inside if not names.promises_weights(path))}

    def _read(self, member: _Member) -> None:
        short = self._short(member.path)
        is_tools = any(map(names.is_tools_folder, short.split("/")[:-1]))
        if member.target is not None:
            if not is_tools:
                self._follow(member)
        elif member.data is None:
            if not names.is_companion(short):
                raise errors.UnreadableError("it is stored as a sparse file; unpack it first")
        elif short.endswith(".index.json") and not names.is_companion(short):
            self._require(member, [*map(str, load_json(member.data)["weight_map"].values())])
        else:
            try:
                kinds.read(member.data, self._listing, joined(self._name, "" if short == _NEMO_WEIGHTS else short))
            except kinds.NotACheckpointError as error:
                if error.matters(short) and not is_tools:
                    raise
                if member.path in self._targets:
                    self._passed_over[member.path] = error.with_traceback(None)
            if (key := names.shard_set(member.path)) and key not in self._shard_sets:
                self._shard_sets.add(key)
                shards = names.sibling_shards(member.path, self._by_path.__contains__)
                self._require(member, [*map(posixpath.basename, shards)])

    def _require(self, owner: _Member, shards: list[str]) -> None:
        folder = posixpath.dirname(owner.path)
        if absent := [shard for shard in shards if _normal(posixpath.join(folder, shard)) not in self._by_path]:
            raise errors.UnreadableError(f"its shard {absent[0][:300]} is not in the archive")

    def _follow(self, link: _Member) -> None:
        """What a link leads to is read under its own name, but the link's name may say that it had to be weights."""
        path = link.path
        for _ in range(_MOST_LINKS):
            if (member := self._by_path.get(path)) is None or member.target is None:
                break
            path = member.target
        if (error := self._passed_over.get(path)) and error.matters(link.path):
            raise errors.UnreadableError(str(error))
        is_inside = path in self._linked_folders or (member is not None and member.target is None)
        if not is_inside and not names.is_companion(link.path):
            raise errors.UnreadableError(f"a link to {str(link.target)[:300]}, which is not in the archive")


def _has_several_steps(paths: list[str]) -> bool:
    """A bare number does not count, since the samples of a data set are named so."""
    first: dict[str, int] = {}
    for folder, name in map(posixpath.split, paths):
        if (step := series.step_in(name, bare=False)) is not None and first.setdefault(folder, step) != step:
            return True
    return False


def _around(path: str) -> Iterator[str]:
    """The folders around a member, from the inside out."""
    while path:
        yield (path := path.rpartition("/")[0])


def _normal(path: str) -> str:
    return "" if (path := posixpath.normpath(path)) == "." else path


class _Headers:
    """What tarfile sees of the file. It would read a header of any stated size into memory."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.seek, self.tell = cursor.seek, cursor.tell
        self.taken = 0

    def read(self, size: int) -> bytes:
        if size < 0:
            raise errors.damaged("an offset or a length is negative")
        self.taken = limits.within(limits.TAR_HEADER_BYTES, self.taken + size, "bytes in a tar header")
        return self._cursor.take(size)


def _members(region: Region) -> Iterator[_Member]:
    with region.open() as cursor:
        headers, characters = _Headers(cursor), 0
        try:
            archive = tarfile.TarFile(fileobj=headers, encoding="utf-8", errors="replace")  # type: ignore[arg-type]
            for number, info in enumerate(iter(archive.next, None), 1):
                limits.within(limits.TAR_MEMBERS, number, "members in a tar")
                limits.within(limits.NAME_LENGTH, max(len(info.name), len(info.linkname)), "characters in a name")
                limits.within(limits.NESTING, info.name.count("/"), "folders inside each other")
                characters += 2 * len(info.name) + len(info.linkname)
                limits.within(limits.HEADER_BYTES, characters, "bytes in a header")
                if member := _member(info, region):
                    yield member
                # tarfile keeps every member, and copies every global header into each.
                archive.members.clear()  # type: ignore[attr-defined]
                archive.pax_headers, headers.taken = {}, 0
        except tarfile.TarError as error:
            raise errors.damaged(f"a header of its tar is wrong ({error})") from None
    _check_end(region.after(archive.offset), archive.offset)


def _member(info: tarfile.TarInfo, region: Region) -> _Member | None:
    path = _normal(info.name.lstrip("/"))
    if info.issym():
        return _Member(path, None, _normal(posixpath.join(posixpath.dirname(path), info.linkname)))
    if info.islnk():
        return _Member(path, None, _normal(info.linkname.lstrip("/")))
    if info.isdir() or info.isdev():
        return None
    return _Member(path, None if info.issparse() else region.part(info.offset_data, info.size), None)


def _check_end(rest: Region, offset: int) -> None:
    """tarfile takes a damaged header for the end, and says nothing."""
    if any(block.strip(b"\0") for block in rest.part(0, min(rest.size, limits.TAR_PADDING_BYTES)).blocks()):
        raise errors.damaged(f"its tar makes no sense from byte {offset:,}, and the rest was not read")
    if rest.size > limits.TAR_PADDING_BYTES:
        raise errors.UnreadableError("it ends with zeros, as a download or a write that never finished does")
    if missing := max(_END_BYTES - rest.size, -rest.size % tarfile.BLOCKSIZE):
        raise errors.cut_short(missing)
