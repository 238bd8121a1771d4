"""Finds the arrays in nested containers and modules, each with its path."""

from __future__ import annotations

import datetime
import enum
import os
import sys
from collections import deque
from collections.abc import Mapping, Set
from types import GeneratorType, ModuleType
from typing import Any

import numpy as np

from tensorsan._views import bitsandbytes, pandas_tables
from tensorsan._views.adapters import adapter_for, not_an_array
from tensorsan._views.numpy_arrays import adapt_other, holds_no_numbers, is_number
from tensorsan._views.piece import Array, HasKernel, NoDataError
from tensorsan._views.pytrees import Children, Leaves, TreeWalker, attributes, children

Leaf = tuple[str, Any, Array]
"""A path, the object there, and what a census of it runs over."""

# Values that sit beside arrays in a state dict or a batch, and cannot hide one.
_INERT = (str, bytes, type(None), enum.Enum, os.PathLike, np.dtype, range, slice, type)
_TIMES = (datetime.date, datetime.time, datetime.timedelta)


class Walk(TreeWalker):
    """Collects arrays and numbers. An object with no array in it is refused, or it would pass for checked."""

    leaves: list[Leaf]
    max_depth = 100
    opens_objects = True

    def __init__(self, has_kernel: HasKernel) -> None:
        super().__init__()
        self._has_kernel = has_kernel

    def expand(self, x: Any, path: str) -> Children:
        adapter = adapter_for(x)
        if adapter is not None:
            try:
                if self.ancestors and _is_labels(x):
                    return None
                # Column by column, so that each has its name and its own format.
                if pandas_tables.is_frame(x) and (columns := pandas_tables.columns_of(x)):
                    return [(f"[{name!r}]", column) for _, name, column in columns]
                if pandas_tables.is_frame(x) and (self.ancestors or not self.opens_objects):
                    return None
                self.leaves.append((path, x, adapter(x, self._has_kernel)))
            except (TypeError, ValueError) as error:
                self.refuse(x, path, error)
        elif is_number(x) or (isinstance(x, list | tuple) and x and all(map(is_number, x))):
            # An object's integers are sizes and flags.
            if not (self.object_depth and np.asarray(x).dtype.kind in "iub"):
                self.visit_numbers(x, path)
        elif (found := self.children(x)) is not None:
            return found
        elif self.object_depth or (self.opens_objects and _ArraySearch().visit(x)):
            return attributes(x) if _is_plain_object(x) and self.is_new(x) else None
        elif not (self.ancestors and is_inert(x)):
            self.visit_unknown(x, path)
        return None

    def stop_at(self, x: Any, path: str) -> None:
        if id(x) in self.ancestors and self.object_depth:
            return
        if id(x) in self.ancestors:
            raise ValueError(f"cannot check a cyclic container: {path} is {path[: self.ancestors[id(x)]]} itself")
        raise ValueError(f"cannot check containers nested more than {self.max_depth} deep, as at {path[:60]}...")

    def visit_numbers(self, x: Any, path: str) -> None:
        try:
            self.leaves.append((path, x, adapt_other(x)))
        except ValueError as error:
            self.refuse(x, path, error)

    def visit_unknown(self, x: object, path: str) -> None:
        self.refuse(x, path, not_an_array(x))

    def refuse(self, x: object, path: str, error: Exception) -> None:
        kind = next(kind for kind in (NoDataError, ValueError, TypeError) if isinstance(error, kind))
        raise kind(f"cannot check {path}: {error}") from None

    def children(self, x: Any) -> Children:
        return children_of_any(x)


class _ArraySearch(TreeWalker):
    """Collects the first array in a plain object, if it has one."""

    def expand(self, x: Any, path: str) -> Children:
        if self.leaves or is_number(x) or is_inert(x) or not self.is_new(x):
            return None
        if adapter_for(x) is not None:
            self.leaves += [] if _is_labels(x) else [x]
            return None
        found = children_of_any(x)
        return attributes(x) if found is None and _is_plain_object(x) else found

    def stop_at(self, x: Any, path: str) -> None:
        pass


class Arguments(Walk):
    """The arrays among a function's arguments. `max=inf` is no fault, and `self` may be anything."""

    opens_objects = False

    def visit_numbers(self, x: Any, path: str) -> None:
        pass

    def visit_unknown(self, x: object, path: str) -> None:
        pass

    def children(self, x: Any) -> Children:
        return None if is_module(x) or id(x) in self.ancestors else children_of_any(x)

    def expand(self, x: Any, path: str) -> Children:
        # An array of labels is no more a fault than a string is.
        return None if _is_labels(x) else super().expand(x, path)


class Results(Arguments):
    """The arrays and the numbers that a function returned."""

    visit_numbers = Walk.visit_numbers


WALKS: dict[str, type[Walk]] = {"": Walk, "input": Arguments, "output": Results}
"""By the role of the values in a function's call; those that a caller names outright have none."""


def children_of_any(x: Any) -> Children:
    """Return the children of a plain container, a PyTorch module, bitsandbytes' state or a JAX pytree."""
    if is_module(x):
        return steps_into_module(x)
    if isinstance(x, Mapping) and (steps := bitsandbytes.steps_into_state_dict(x)) is not None:
        return steps
    if (steps := children(x)) is not None:
        return steps
    if bitsandbytes.is_quant_state(x):
        return bitsandbytes.steps_into_state(x)
    if x is not None and (tree_util := sys.modules.get("jax.tree_util")):
        leaves, _ = tree_util.tree_flatten_with_path(x)
        if len(leaves) != 1 or leaves[0][1] is not x:
            return ((tree_util.keystr(keys), value) for keys, value in leaves)
    return None


def steps_into_module(module: Any) -> Leaves:
    named = dict([*module.named_parameters(), *module.named_buffers()])
    for prefix, inner in module.named_modules():
        named.update(_packed_weights(inner, f"{prefix}." if prefix else ""))
    if "bitsandbytes" in sys.modules:
        named = bitsandbytes.with_scales(module, named)
    return [(f".{name}", value) for name, value in named.items()]


def _packed_weights(module: Any, prefix: str) -> dict[str, Any]:
    """Quantizing and freezing leave weights that are neither parameters nor buffers."""
    kind = type(module)
    if kind.__module__.startswith("torch.ao.nn.") and ".quantized." in kind.__module__:
        return dict(module.state_dict(prefix=prefix))
    # Freezing also takes the attribute `training` away.
    if kind.__name__ == "RecursiveScriptModule" and not hasattr(module, "training"):
        constants = module.code_with_constants[1].const_mapping
        return {f"{prefix}CONSTANTS.{name}": value for name, value in constants.items()}
    return {}


def _is_labels(x: object) -> bool:
    if not pandas_tables.is_series(x):
        return holds_no_numbers(x)
    try:
        return pandas_tables.numbers_in(x) is None
    except TypeError:  # its adapter says why
        return False


def _is_plain_object(x: object) -> bool:
    """A Python module or a logger would lead to everything else in the process."""
    return not (is_inert(x) or isinstance(x, ModuleType) or type(x).__module__ == "logging")


def is_inert(x: object) -> bool:
    kind = type(x)
    if kind.__module__ == "torch":
        return kind.__name__ in ("dtype", "device", "layout", "memory_format")
    return isinstance(x, _INERT + _TIMES) or kind.__name__ in ("function", "builtin_function_or_method")


def is_module(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.nn"), "Module", ()))


def leaves_of(x: object, name: str, has_kernel: HasKernel, kind: type[Walk] = Walk) -> list[Leaf]:
    """Return the leaves of what a caller named outright, which must not be text alone."""
    if (adapter := adapter_for(x)) is not None and adapter is not pandas_tables.adapt_frame:
        try:
            return [(name, x, adapter(x, has_kernel))]
        except (TypeError, ValueError):
            pass  # the walk meets it again, and says where
    # A generator, such as model.parameters(), would be used up, and the caller gets it back.
    if isinstance(x, GeneratorType):
        raise TypeError(f"cannot check {name}: that would use up the generator; pass a list of its items")
    walk = kind(has_kernel)
    walk.visit(x, name)
    if not walk.leaves and isinstance(x, list | tuple | deque | Set) and any(isinstance(item, str) for item in x):
        raise TypeError(f"cannot check {name}: this {type(x).__name__} holds strings and no array")
    return walk.leaves
