"""Tells what a file is from its first bytes, and hands it to that format's reader."""

from __future__ import annotations

import re
from importlib import import_module

from tensorsan._files import companions, errors, limits, names
from tensorsan._files.listing import Listing
from tensorsan._files.regions import Region

HEAD_BYTES = 4096
# A folder that holds a file of such a name is one checkpoint, and is read as a whole.
FOLDER_READERS = {
    "orbax": re.compile(r"manifest\.ocdbt|_METADATA|\.zarray|zarr\.json|ocdbt\.process_\d+"),
    "distributed": re.compile(r".*\.distcp|\.metadata"),
}
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
# msgpack's extension 1, holding a shape and a type's name.
_FLAX_ARRAY = rb"(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93[\x90-\x9f].{0,75}?[\xa4-\xbf](b?float|u?int|bool|complex)"
# In order, since a tar starts with a name and a safetensors file with a length, which may look like any signature.
_READERS = (
    (rb".{257}ustar(\x0000|  \0)", "tars"),
    (rb".{4}\0{4}\s*\{", "safetensors"),
    (rb"PK(\x03\x04|\x05\x06)", "zips"),
    (rb"GGUF(?![ -~\s]{4})", "gguf"),
    (rb"\x93NUMPY", "npy"),
    (rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n\x1a\n", "hdf5"),
    (rb"\x80[\x02-\x05]", "pickled"),
    (rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]", "onnx"),
    (rb".{0,7}[\0\x80-\xff].{0,7}(?<=^.{8})\{\"[^\"]+\":\s*\{", "safetensors"),
    (
        rb"\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ\0|\x5d\0\0|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|\x78[\x01\x5e\x9c\xda]",
        "compressed",
    ),
    (rb"([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~]", "flax_msgpack"),
    (rb"([\x81-\x9f\xdc-\xdf].*?)?" + _FLAX_ARRAY, "flax_msgpack"),
)
_INDEX = re.compile(rb'[\xef\xbb\xbf\xfe\xff\s]*\{.*"weight_map"', re.DOTALL)
_LFS_POINTER = _TEXT_START + rb"version https://git-lfs"
_WEB_PAGE = _TEXT_START + rb"(?i:<!doctype html|<html|<head>|<body)"
_ANNEX_POINTER = rb"(\.\./)*/?(\.git/)?annex/objects/"
# Pickles from before protocol 2 have no signature, but name the module of their arrays in a line of text.
_OLD_PICKLE = rb"(?=[(c}\]]).*?c(numpy|torch)[\w.]*\n\w+\n"
_IMPOSTORS = (
    (rb"\Z", "the file is empty"),
    (_LFS_POINTER, "a Git LFS pointer, not the file itself; run `git lfs pull`"),
    (_ANNEX_POINTER, "a git-annex pointer, not the file itself; run `git annex get`"),
    (_WEB_PAGE, "an HTML page, such as a server's error; download it again"),
    (_TEXT_START + rb"<\?xml", "an XML page, such as a server's error; download it again"),
    (rb"\0{64}", "it starts with zeros, as a download or a write that never finished does"),
    (rb".{1,15}\Z", "cut short: it is too small to hold even a header"),
    (_OLD_PICKLE, "a pickle of protocol 0 or 1, which tensorsan does not read; save it with a later one"),
    (rb".{4}TFL3", "a TensorFlow Lite model, which tensorsan does not read"),
    (rb"\x7fELF", "compiled code, which may hold weights that tensorsan cannot find"),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7z or RAR archive; unpack it first"),
)
_UNKNOWN = "not in a format that tensorsan reads, or its first bytes are damaged"


class NotACheckpointError(errors.UnreadableError):
    def __init__(self, head: bytes, tail: bytes = b"") -> None:
        why = next((why for pattern, why in _IMPOSTORS if re.match(pattern, head, re.DOTALL)), None)
        kind = companions.kind_of(head) or ("text" if companions.is_text(head, tail) else None)
        super().__init__(why or (f"{kind}, not a checkpoint" if kind else _UNKNOWN))
        self._head, self._tail = head, tail

    def matters(self, path: str) -> bool:
        """Whether to report it of a file that nobody named."""
        if names.promises_weights(path) or re.match(_OLD_PICKLE, self._head, re.DOTALL):
            return True
        if re.match(_LFS_POINTER, self._head) or re.match(_ANNEX_POINTER, self._head):
            return not names.is_companion(path)
        return companions.may_hold_weights(self._head, self._tail, path)

    @property
    def is_stub(self) -> bool:
        """Whether it is what a save leaves that failed at its start."""
        return not self._head or (len(self._head) < companions.SMALLEST_BYTES and not companions.is_text(self._head))


class NotUnpackedError(NotACheckpointError):
    """It starts as compressed data does, but not even its first bytes could be unpacked."""

    def __init__(self, head: bytes, why: str) -> None:
        super().__init__(head)
        self.args = (why,)

    def matters(self, path: str) -> bool:
        # Text may start with zlib's two bytes by chance.
        is_text = self._head.startswith(b"x^") and companions.is_text(self._head)
        return names.promises_weights(path) or not (is_text or names.is_companion(path))


def refuse_stand_in(region: Region) -> None:
    """For a file of raw numbers, which may start with anything but what a failed download leaves."""
    head = region.head(64)
    if re.match(_LFS_POINTER, head) or re.match(_WEB_PAGE, head):
        raise NotACheckpointError(head)


def reader_of(head: bytes) -> str | None:
    return next((reader for pattern, reader in _READERS if re.match(pattern, head, re.DOTALL)), None)


def read_file(listing: Listing) -> None:
    region = listing.file(listing.path).whole()
    head = region.head(HEAD_BYTES)
    # Without the zeros, UTF-16 reads as ASCII.
    text = head.replace(b"\0", b"")
    if not reader_of(head) and (_INDEX.match(text) or (listing.path.endswith(".index.json") and b"{" in text[:8])):
        import_module("tensorsan._files.readers.index").read(region, listing)
    else:
        read(region, listing, "")


def read(region: Region, listing: Listing, name: str) -> None:
    """List a file, or one inside another. `name` goes before those of its tensors."""
    reader = choose_reader(region)
    listing.depth += 1
    try:
        limits.within(limits.NESTED_ARCHIVES, listing.depth - 1, "archives inside each other")
        import_module(f"tensorsan._files.readers.{reader}").read(region, listing, name)
    finally:
        listing.depth -= 1


def read_member(region: Region, listing: Listing, name: str, path: str) -> None:
    """List a file in an archive, or pass it over if it holds no weights. `path` is its name there."""
    try:
        read(region, listing, name)
    except NotACheckpointError as error:
        if error.matters(path):
            raise


def choose_reader(region: Region) -> str:
    """Raise NotACheckpointError if there is none."""
    head = region.head(HEAD_BYTES)
    if reader := reader_of(head):
        return reader
    if re.match(_TEXT_START + rb"[{\[]", head) and b"\n\x93NUMPY" in region.head(limits.FIRST_LINE_BYTES + 7):
        return "npy"
    # Some formats start with a header in text, or with zeros.
    has_more = region.size > HEAD_BYTES and companions.is_text(head.replace(b"\0", b""))
    raise NotACheckpointError(head, region.after(region.size - HEAD_BYTES).head(HEAD_BYTES) if has_more else b"")
