"""Keeps torch.compile from dropping a custom op that returns nothing. Before PyTorch 2.11 it takes private API."""

from __future__ import annotations

import importlib
from typing import Any

import torch

# In the older releases, Inductor drops what a public declaration would keep.
_NEEDS_HELP = torch.__version__ < "2.11"


def keep_in_order(op: Any) -> None:
    """The op runs, and in the program's order."""
    if not _NEEDS_HELP:
        op.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]
        return
    effects: Any = importlib.import_module("torch._higher_order_ops.effects")
    effects._register_effectful_op(op._opoverload, effects._EffectType.ORDERED)
    # The chain of effects ends in this op, which Inductor would take for dead code.
    torch.fx.node.has_side_effect(torch.ops.prims._sink_tokens.default)


def keep_in_any_order(op: Any) -> None:
    """For a branch or a loop, from which PyTorch drops an ordered effect."""
    overload = op._opoverload
    torch.fx.node.has_side_effect(overload)
    if not _NEEDS_HELP:
        return
    ir: Any = importlib.import_module("torch._inductor.ir")
    lowering: Any = importlib.import_module("torch._inductor.lowering")

    class Kept(ir.FallbackKernel):  # type: ignore[misc]
        def has_side_effects(self) -> bool:
            return True

    lowering.register_lowering(overload, type_promotion_kind=None)(lambda *args: Kept.create(overload, *args))
