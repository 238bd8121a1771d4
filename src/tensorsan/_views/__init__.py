"""Views, and the adapters that make them from arrays without a copy."""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorsan._views.piece import Array, Index, NoDataError, Part, Piece, Whole, parts_of, pieces_of, placed
from tensorsan._views.stored import Storage, decode, storage
from tensorsan._views.strided import StridedView
from tensorsan._views.view import View, as_view

if TYPE_CHECKING:
    from tensorsan._views.adapters import adapt, adapter_for
    from tensorsan._views.foreign import Foreign
else:

    def __getattr__(name):
        """These load NumPy, which takes as long as a scan of a gigabyte."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = import_module(f"{__name__}.{'foreign' if name == 'Foreign' else 'adapters'}")
        return globals().setdefault(name, getattr(home, name))


__all__ = [
    "Array",
    "Foreign",
    "Index",
    "NoDataError",
    "Part",
    "Piece",
    "Storage",
    "StridedView",
    "View",
    "Whole",
    "adapt",
    "adapter_for",
    "as_view",
    "decode",
    "parts_of",
    "pieces_of",
    "placed",
    "storage",
]
