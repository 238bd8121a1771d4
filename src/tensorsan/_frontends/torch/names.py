"""The dotted names of modules and weights."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tensorsan._frontends.torch.private import COMPILED_CHILD, children_of

_T = TypeVar("_T")


def dotted(*paths: str) -> str:
    """Join paths as the user's own model has them, without the step that compiling adds."""
    return ".".join(step for path in paths for step in path.split(".") if step not in ("", COMPILED_CHILD))


def weight_names(weights: Iterable[Tensor], models: Mapping[str, torch.nn.Module]) -> list[str]:
    """Their names in the models, which come by their prefixes, or else their places among these weights."""
    known: dict[int, str] = {}
    for prefix, model in models.items():
        for name, weight in model.named_parameters():
            known.setdefault(id(weight), dotted(prefix, name))
    return [known.get(id(weight), f"parameter {place}") for place, weight in enumerate(weights)]


def outermost(modules: Sequence[torch.nn.Module]) -> dict[str, torch.nn.Module]:
    """Those with weights that none of the others holds, each by a prefix that tells them apart."""
    inner = {id(child) for module in modules for child in list(module.modules())[1:]}
    roots = [module for module in modules if id(module) not in inner and next(module.parameters(), None) is not None]
    return {f"{type(root).__name__}[{number}]" if len(roots) > 1 else "": root for number, root in enumerate(roots)}


def live_objects(kind: type[_T]) -> Iterator[_T]:
    """A walk over the whole heap: for a finding, not for a step."""
    # The loop stays in C, and goes by real types: `isinstance` would wake lazy proxies.
    heap = gc.get_objects()
    return itertools.compress(heap, map(type.__subclasscheck__.__get__(kind), map(type, heap)))


def path_of(module: torch.nn.Module) -> str:
    """The name of a module within the outermost module that holds it."""
    parents: dict[int, tuple[str, torch.nn.Module]] = {}
    for parent in live_objects(torch.nn.Module):
        for name, child in children_of(parent).items():
            parents.setdefault(id(child), (name, parent))
    names = []
    while id(module) in parents:
        name, module = parents.pop(id(module))
        names.append(name)
    return ".".join(reversed(names))
