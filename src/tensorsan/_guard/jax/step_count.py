"""Reads the number of updates so far from a training state, so that steps keep their numbers across a resume."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tensorsan._frontends.jax.leaves import is_deleted
from tensorsan._guard.jax.step_check import local
from tensorsan._views.pytrees import attributes


def restored_step(objects: Sequence[Any]) -> int:
    """The step of the first `TrainState` or NNX optimizer, or else the count in Optax's state."""
    for is_owner, name in (_is_train_state, "step"), (_is_optax_state, "count"):
        for owner in filter(is_owner, objects):
            for leaf in jax.tree.leaves(getattr(owner, name)):
                # Under pmap each device has the same count.
                if not is_deleted(leaf) and (count := np.asarray(local(leaf))).dtype.kind in "iu" and count.size:
                    return max(0, int(count.flat[0]))
    return 0


def _is_train_state(node: Any) -> bool:
    fields = getattr(type(node), "_fields", None) or attributes(node)
    return "step" in fields and "opt_state" in fields


def _is_optax_state(node: Any) -> bool:
    return type(node).__module__.startswith("optax.") and "count" in getattr(type(node), "_fields", ())
