"""Tells what a file is from its first bytes, and hands it to that format's reader."""

from __future__ import annotations

import re
from importlib import import_module

from tensorsan._files import errors, limits, names
from tensorsan._files.listing import Listing
from tensorsan._files.regions import Region

_HEAD_BYTES = 4096
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
# In order, since a safetensors file starts with a length, which may look like any short signature.
_READERS = (
    (rb".{4}\0{4}\s*\{", "safetensors"),
    (rb"PK(\x03\x04|\x05\x06)", "zips"),
    (rb"GGUF", "gguf"),
    (rb"\x93NUMPY", "npy"),
    (rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n\x1a\n", "hdf5"),
    (rb"\x80[\x02-\x05]", "pickled"),
    (rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]", "onnx"),
    (rb".{0,7}[\0\x80-\xff].{0,7}(?<=^.{8})\{\"[^\"]+\":\s*\{", "safetensors"),
)
_INDEX = re.compile(rb'[\xef\xbb\xbf\xfe\xff\s]*\{.*"weight_map"', re.DOTALL)
_LFS_POINTER = _TEXT_START + rb"version https://git-lfs"
_WEB_PAGE = _TEXT_START + rb"(?i:<!doctype html|<html|<head>|<body)"
_TEXT = rb"[\t\r\n -~]+\Z"
# A map, and in it an array as Flax packs one: extension 1, holding a shape, a type's name and bytes.
_FLAX = rb"[\x81-\x8f\xde\xdf].*(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93[\x90-\x9f]"
# Pickles from before protocol 2 have no signature, but name the module of their arrays in a line of text.
_OLD_PICKLE = rb"(?=[(c}\]]).*?c(numpy|torch)[\w.]*\n\w+\n"
_IMPOSTORS = (
    (rb"\Z", "the file is empty"),
    (_LFS_POINTER, "a Git LFS pointer, not the file itself; run `git lfs pull`"),
    (rb"(\.\./)*/?(\.git/)?annex/objects/", "a git-annex pointer, not the file itself; run `git annex get`"),
    (_WEB_PAGE, "an HTML page, such as a server's error; download it again"),
    (_TEXT_START + rb"<\?xml", "an XML page, such as a server's error; download it again"),
    (rb"\0{64}", "it starts with zeros, as a download or a write that never finished does"),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar", "a compressed file or a tar archive; unpack it first"),
    (rb".{1,15}\Z", "cut short: it is too small to hold even a header"),
    (_FLAX, "Flax's msgpack, which tensorsan does not read"),
    (_OLD_PICKLE, "a pickle of protocol 0 or 1, which tensorsan does not read; save it with a later one"),
    (_TEXT, "text, not a checkpoint"),
    (rb"", "not in a format that tensorsan reads, or its first bytes are damaged"),
)


class NotACheckpointError(errors.UnreadableError):
    def __init__(self, head: bytes) -> None:
        super().__init__(next(why for pattern, why in _IMPOSTORS if re.match(pattern, head, re.DOTALL)))
        self._head = head

    def matters(self, path: str) -> bool:
        """Whether to report it of a file that nobody named."""
        has_weights = any(re.match(each, self._head, re.DOTALL) for each in (_LFS_POINTER, _FLAX, _OLD_PICKLE))
        return names.promises_weights(path) or (has_weights and not names.is_companion(path))

    def doubt(self, path: str, size: int) -> str | None:
        """The warning for a large file that is passed over, and may be weights whatever its name."""
        if size < limits.UNKNOWN_FILE_BYTES or not self.may_hold_numbers(path):
            return None
        return f"{size:,} bytes in no format that tensorsan reads were passed over"

    def may_hold_numbers(self, path: str) -> bool:
        return not names.is_companion(path) and not re.match(_TEXT, self._head)


def refuse_stand_in(region: Region) -> None:
    """For a file of raw numbers, which may start with anything but what a failed download leaves."""
    head = region.head(64)
    if re.match(_LFS_POINTER, head) or re.match(_WEB_PAGE, head):
        raise NotACheckpointError(head)


def reader_of(head: bytes) -> str | None:
    return next((reader for pattern, reader in _READERS if re.match(pattern, head, re.DOTALL)), None)


def read_file(listing: Listing) -> None:
    region = listing.file(listing.path).whole()
    head = region.head(_HEAD_BYTES)
    # Without the zeros, UTF-16 reads as ASCII.
    text = head.replace(b"\0", b"")
    if not reader_of(head) and (_INDEX.match(text) or (listing.path.endswith(".index.json") and b"{" in text[:8])):
        import_module("tensorsan._files.readers.index").read(region, listing)
    else:
        read(region, listing, "")


def read(region: Region, listing: Listing, name: str) -> None:
    """List a file, or one inside another. `name` goes before those of its tensors."""
    head = region.head(_HEAD_BYTES)
    if not (reader := reader_of(head)):
        raise NotACheckpointError(head)
    listing.depth += 1
    try:
        limits.within(limits.NESTED_ARCHIVES, listing.depth - 1, "archives inside each other")
        import_module(f"tensorsan._files.readers.{reader}").read(region, listing, name)
    finally:
        listing.depth -= 1
