"""Refuses a raw host address that cannot be read, before a kernel crashes on it."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterable

from tensorsan._views.strided import StridedView

_write = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)(
    ("write", ctypes.PyDLL(None))
)


def require_readable(view: StridedView) -> None:
    """Try the first and the last byte of a view, or of each buffer in its table of pointers."""
    if not all(view.shape):
        return
    low, high = view.reach()
    starts = (ctypes.c_uint64 * view.shape[0]).from_address(view.address)[:] if view.indirect else [view.address]
    # The kernel itself reports a null pointer.
    ends = [start + bit // 8 for start in starts if start for bit in (low, high - 1)]
    address = _first_unreadable({end // mmap.PAGESIZE: end for end in ends}.values())
    if address is not None:
        what = "a pointer of the batch" if view.indirect else repr(view)
        advice = "put the array of pointers on that GPU too" if view.indirect else "pass device='cuda'"
        raise ValueError(
            f"{what} reaches {address:#x}, where this process has no memory that it can read; "
            f"if the values are on a GPU, {advice}"
        )


def _first_unreadable(addresses: Iterable[int]) -> int | None:
    # Being mapped is not enough: a GPU's addresses are reserved on the host too. A write to a pipe fails cleanly.
    reader, writer = os.pipe()
    try:
        for address in addresses:
            if not 0 < address < 1 << 64 or _write(writer, address, 1) != 1:
                return address
            os.read(reader, 1)
    finally:
        os.close(reader)
        os.close(writer)
    return None
