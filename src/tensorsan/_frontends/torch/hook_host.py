"""What the native hook needs of Python, whether it serves a trace or a recording for `compare`."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.autograd_nodes import NODES_KEPT, AutogradNodes
from tensorsan._frontends.torch.call_sites import Site
from tensorsan._frontends.torch.hook_errors import Resumption
from tensorsan._frontends.torch.op_context import OpContext
from tensorsan._frontends.torch.private import uncompiled
from tensorsan._trace.patterns import ignore_blocks
from tensorsan._trace.session import Session


class HookHost:
    """native/ reads its attributes and calls its methods by name."""

    module_call, run_backward, nodes_kept = private.MODULE_CALL, private.RUN_BACKWARD, NODES_KEPT
    ignore_blocks = ignore_blocks

    def __init__(self, session: Session, module: Any) -> None:
        self._session, self._dtypes = session, _dtypes_by_number(module)

    def _open(self, module: Any, handle: int, op_context: OpContext) -> None:
        self.native = BoundHook(module, handle)
        op_context.nodes = _Nodes(self.native)
        op_context.places.on_module_freed = self.native.module_freed

    @property
    def is_active(self) -> bool:
        return bool(self.native.is_active())

    def enter(self) -> None:
        self.native.enter()

    def leave(self) -> None:
        self.native.leave()

    @uncompiled
    def failed(self, op: str | None, error: BaseException) -> None:
        """A call from the hook has raised. A fault goes into the report, and an interrupt on to the program."""
        if isinstance(error, Exception):
            self._session.give_up(op or "an op", error)
        elif frame := sys._getframe().f_back:
            Resumption.of(frame).interrupt = error

    @uncompiled
    def interrupted(self, _: None, error: BaseException) -> None:
        """A signal's handler has raised."""
        if frame := sys._getframe().f_back:
            Resumption.of(frame).interrupt = error


class BoundHook:
    """The hook's functions, for one trace. Once that is closed they return None."""

    def __init__(self, module: Any, handle: int) -> None:
        vars(self).update(
            {name: functools.partial(each, handle) for name, each in vars(module).items() if callable(each)}
        )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


class _Nodes(AutogradNodes):
    """The hook knows the thread of each node, and sees an op end after all of its nodes have been made."""

    def __init__(self, native: BoundHook) -> None:
        super().__init__()
        self._native = native

    def enter_thread(self) -> None:
        self._native.enter_thread()

    def claim(self, site: Site, op: str, *, ahead: int = 0) -> None:
        self._native.claim(site, op)

    def forward_site(self, node: Any) -> Site | None:
        maker: tuple[Site, str] | None = self._native.maker_of_running_node()
        return maker and maker[0].derivative(maker[1])


@functools.cache
def _dtypes_by_number(module: Any) -> dict[int, torch.dtype]:
    return {module.scalar_type(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
