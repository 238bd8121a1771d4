"""Reads the number of updates so far from a training state, so that steps keep their numbers across a resume."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from tensorsan._guard.jax.attributes import searched


def restored_step(tree: Any) -> int | None:
    """The step of a `TrainState` or an NNX optimizer, or else the count in Optax's state."""
    for is_owner, name in (_is_train_state, "step"), (_is_optax_state, "count"):
        for owner in filter(is_owner, searched(tree, is_leaf=is_owner).leaves):
            for leaf in jax.tree.leaves(getattr(owner, name)):
                # Under pmap each device has the same count.
                if np.issubdtype((count := np.asarray(leaf)).dtype, np.integer) and count.size:
                    return max(0, int(count.flat[0]))
    return None


def _is_train_state(node: object) -> bool:
    fields = getattr(node, "_fields", None) if isinstance(node, tuple) else getattr(node, "__dict__", None)
    fields = fields or getattr(type(node), "__dataclass_fields__", ())
    return "step" in fields and "opt_state" in fields


def _is_optax_state(node: object) -> bool:
    return type(node).__module__.startswith("optax.") and "count" in getattr(node, "_fields", ())
