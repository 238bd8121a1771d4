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
# This many bytes of no known format are not passed over without a warning.
UNKNOWN_FILE_BYTES = 1 << 20


def within(limit: int, amount: int, what: str) -> int:
    if amount > limit:
        raise UnreadableError(f"past the limit of {limit:,} {what}")
    return amount


def unpacked(size: int, stored: int) -> None:
    """Refuse `size` bytes that a decoder makes of `stored` ones, if they are too many."""
    within(UNPACKED_BYTES + UNPACKED_RATIO * stored, size, "bytes once unpacked")
