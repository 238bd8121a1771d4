"""The limits on what a file may ask for."""

from tensorsan._files.errors import UnreadableError

HEADER_BYTES = 100_000_000
TENSORS = 500_000
NAME_LENGTH = 4096
NESTING = 200
NESTED_ARCHIVES = 4
PICKLE_INSTRUCTIONS = 16_000_000
# A file may unpack to this many bytes, and this many more for each of its own.
UNPACKED_BYTES = 4 << 30
UNPACKED_RATIO = 100
# What a library may have to decode at once.
CHUNK_BYTES = 4 << 30
# A view whose values overlap may have this many, or this many for each one that is stored.
OVERLAPPING_VALUES = 1 << 24
OVERLAP_RATIO = 1024
TAR_MEMBERS = 500_000
# All that describes one member. Older releases of tarfile take quadratic time over a pax header.
TAR_HEADER_BYTES = 32 << 10
# No tar pads its end with more, but a download that reserved its space and never finished does.
TAR_PADDING_BYTES = 2 << 20
MSGPACK_VALUES = 4_000_000
MSGPACK_CHUNKS = 10_000
# The line of JSON before Equinox's arrays.
FIRST_LINE_BYTES = 1 << 20
# What an xz or lzma decoder may allocate. `xz -9` needs 65 MiB.
DECODER_BYTES = 256 << 20
# Unpacking leaves this much free in the temporary folder, for other programs.
FREE_BYTES = 256 << 20


def within(limit: int, amount: int, what: str) -> int:
    if amount > limit:
        raise UnreadableError(f"past the limit of {limit:,} {what}")
    return amount


def unpacked(size: int, stored: int) -> None:
    """Refuse `size` bytes that a decoder makes of `stored` ones, if they are too many."""
    within(UNPACKED_BYTES + UNPACKED_RATIO * stored, size, "bytes once unpacked")
