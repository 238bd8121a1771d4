"""Zip archives: PyTorch's files, .npz, .keras, and any other that holds checkpoints."""

from __future__ import annotations

import re
import struct
import zipfile
from contextlib import suppress
from functools import cache, partial
from importlib import import_module

from tensorsan._files import errors, kinds, limits
from tensorsan._files.checksums import Checksum
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers import compression, pickled
from tensorsan._files.regions import Cursor, Region, decoded

# A signature, flags, the compressed size, and the lengths of the name and of the extra field.
_LOCAL_HEADER = struct.Struct("<4s2xH10xI4xHH")
_LOCAL_SIGNATURE = b"PK\x03\x04"
_DIRECTORY_ENTRY_BYTES, _END_BYTES = 46, 22
_ENCRYPTED, _SIZES_FOLLOW = 1, 8
_TORCH_VERSIONS = "version", ".data/version"


class Archive:
    def __init__(self, cursor: Cursor, listing: Listing) -> None:
        self._cursor, self._listing = cursor, listing
        _refuse_huge_directory(cursor.region, listing)
        try:
            with zipfile.ZipFile(cursor) as archive:
                self.members = {info.filename: info for info in archive.infolist() if not info.filename.endswith("/")}
        except zipfile.BadZipFile as error:
            if b"PK\x05\x06" in _tail(cursor.region)[: -_END_BYTES + 4]:
                raise errors.damaged(f"its zip directory is wrong ({error})") from None
            raise errors.cut_short(_missing_bytes(cursor)) from None
        # zipfile reads the last directory that it finds, which may be that of a zip stored inside this one.
        if min((info.header_offset for info in archive.infolist()), default=0):
            raise errors.damaged("its zip directory does not cover its start: it is cut short, or two files in one")
        # Members that overlap would have the same bytes verified over and over.
        if sum(info.compress_size for info in self.members.values()) > cursor.region.size:
            raise errors.damaged("its zip directory gives its members more bytes than the file has")
        self.root = next(iter(self.members), "").partition("/")[0] + "/"
        self.is_pytorchs = any(self.root + each in self.members for each in _TORCH_VERSIONS)
        self._opened: set[str] = set()

    def member(self, name: str) -> Region:
        if (info := self.members.get(name)) is None:
            raise errors.damaged(f"its zip archive lacks {name}")
        # The directory does not know the padding with which PyTorch aligns its data.
        self._cursor.seek(info.header_offset)
        signature, _, _, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(self._cursor.take(_LOCAL_HEADER.size))
        if signature != _LOCAL_SIGNATURE:
            raise errors.damaged(f"{name} is not where its zip directory says")
        start = info.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
        stored = self._cursor.region.part(start, info.compress_size)
        if info.flag_bits & _ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise errors.UnreadableError(f"{name} is encrypted, or compressed other than by deflate; unpack it first")
        if info.compress_type == zipfile.ZIP_STORED:
            # PyTorch leaves a CRC of 0 under `set_crc32_options(False)` and under `skip_data`.
            if info.CRC or not self.is_pytorchs:
                self._expect(Checksum(name, stored, info.CRC))
            return stored
        self._listing.unpacks(info.file_size)
        region = decoded(partial(compression.inflate, stored, info.file_size, info.CRC), info.file_size)
        self._expect(Checksum(name, region.after(max(region.size - 1, 0)), None))
        return region

    def _expect(self, checksum: Checksum) -> None:
        if checksum.member not in self._opened:
            self._opened.add(checksum.member)
            self._listing.checksums.append(checksum)
            checksum.region.source.has_checksums = True

    def verify_the_rest(self) -> None:
        """Have the scan verify the members that no reader asked for."""
        for name in [name for name in self.members if name not in self._opened]:
            # If a reader did ask, it has noted the same error.
            with self._listing.reading(name) if not self._listing.unchecked else suppress(errors.UnreadableError):
                self.member(name)


def read(region: Region, listing: Listing, name: str) -> None:
    with region.open() as cursor:
        archive = Archive(cursor, listing)
        if archive.root + "archive_format" in archive.members:
            import_module("tensorsan._files.readers.exported").read(archive, archive.root, listing, name)
        # Any zipped folder may have a data.pkl, beside other files that must be read.
        elif archive.root + "data.pkl" in archive.members and archive.is_pytorchs:
            _read_torch(archive, archive.root, listing, name)
        else:
            _read_members(archive, listing, name)
            return
        archive.verify_the_rest()


def _read_members(archive: Archive, listing: Listing, name: str) -> None:
    tensors, checksums = len(listing.tensors), len(listing.checksums)
    for member in archive.members:
        with listing.reading(joined(name, member)):
            inner = "" if member == "model.weights.h5" else member.removesuffix(".npy")
            kinds.read_member(archive.member(member), listing, joined(name, inner), member)
    # A zip of something else, such as images, is not worth reading through.
    if len(listing.tensors) == tensors:
        del listing.checksums[checksums:]


def _read_torch(archive: Archive, root: str, listing: Listing, name: str) -> None:
    big_endian = root + "byteorder" in archive.members and archive.member(root + "byteorder").head(8) == b"big"
    # Only TorchScript has constants.
    for stem, prefix in (("data", name), ("constants", joined(name, "constants"))):
        if f"{root}{stem}.pkl" in archive.members:
            storage = cache(lambda key, folder=f"{root}{stem}/": archive.member(folder + key))
            pickled.read_with_storages(archive.member(f"{root}{stem}.pkl"), listing, prefix, storage, big_endian)


def _tail(region: Region) -> bytes:
    return region.after(max(region.size - (1 << 16) - 128, 0)).head(1 << 17)


def _refuse_huge_directory(region: Region, listing: Listing) -> None:
    """zipfile would read all of it."""
    if region.size < _DIRECTORY_ENTRY_BYTES * limits.TENSORS:
        return
    tail = _tail(region)
    # In the end record of a zip64, and else in the plain one: the number of entries, and their bytes.
    for pattern in (rb".*PK\x06\x06.{28}(.{8})(.{8}).{8}PK\x06\x07", rb".*PK\x05\x06.{6}(.{2})(.{4})"):
        if match := re.match(pattern, tail, re.DOTALL):
            entries, size = (int.from_bytes(field, "little") for field in match.groups())
            listing.expect(entries)
            limits.within(limits.HEADER_BYTES, size, "bytes in a header")
            return


def _missing_bytes(cursor: Cursor) -> int:
    """The directory at the end is gone, so add up what the entries at the start promise."""
    end, directory = 0, _END_BYTES
    with suppress(errors.UnreadableError):
        for _ in range(limits.TENSORS):
            cursor.seek(end)
            signature, flags, size, name_bytes, extra_bytes = cursor.unpack(_LOCAL_HEADER.format)
            if signature != _LOCAL_SIGNATURE:
                break
            name, extra = cursor.take(name_bytes), cursor.take(extra_bytes)
            if size == 0xFFFFFFFF:
                size = int.from_bytes(extra[12:20], "little")
            end, directory = cursor.tell(), directory + _DIRECTORY_ENTRY_BYTES + name_bytes
            if flags & _SIZES_FOLLOW:
                if name.endswith(b"/data.pkl"):
                    sizes = pickled.storage_sizes(cursor)
                    overhead = _LOCAL_HEADER.size + _DIRECTORY_ENTRY_BYTES + 2 * (name_bytes - 2)
                    end = cursor.tell() + sum(sizes) + overhead * len(sizes)
                break
            end += size
    return max(end + directory - cursor.region.size, 1)
