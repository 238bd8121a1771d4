"""Passes on the names of `leaves` and `pytrees`."""

from tensorsan._pytorch.leaves import leaves, results_in
from tensorsan._views.pytrees import Leaves, flatten
from tensorsan._views.pytrees import tree_map as mapped

__all__ = ["Leaves", "flatten", "leaves", "mapped", "results_in"]
