"""Views, and the adapters that make them from arrays without a copy."""

from tensorsan._views.adapters import HasKernel, adapt, adapter_for
from tensorsan._views.foreign import Foreign
from tensorsan._views.piece import Array, Index, NoDataError, Part, Piece, Whole, parts_of, pieces_of, placed
from tensorsan._views.stored import Storage, decode, storage
from tensorsan._views.view import View

__all__ = [
    "Array",
    "Foreign",
    "HasKernel",
    "Index",
    "NoDataError",
    "Part",
    "Piece",
    "Storage",
    "View",
    "Whole",
    "adapt",
    "adapter_for",
    "decode",
    "parts_of",
    "pieces_of",
    "placed",
    "storage",
]
