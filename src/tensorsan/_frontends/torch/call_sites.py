"""Where in the program an op runs: its Python stack and its module, found cheaply enough to do for every op."""

from __future__ import annotations

import dis
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from tensorsan._frontends.torch.callees import composite_called_at
from tensorsan._frontends.torch.fx_modules import with_traced_lines
from tensorsan._frontends.torch.names import dotted, path_of
from tensorsan._frontends.torch.private import MODULE_CALL, MODULE_ENTRY, OPTIMIZER_STEP, RUN_BACKWARD, dense_parts
from tensorsan._frontends.torch.tensor_values import TensorValue
from tensorsan._report import Frame
from tensorsan._trace.frames import OWN_CODE, frame_at, is_users
from tensorsan._trace.places import Place

_traces = itertools.count()
_MOST_PLACES = 100_000
TORCH_CODE = os.path.join(os.path.dirname(torch.__file__), "")
_CHECKPOINTING = os.path.join("torch", "utils", "checkpoint.py")
# `assert_close` divides by the expected values, zeros too, only to word its message.
_ASSERTIONS = os.path.join(TORCH_CODE, "testing", "_comparison.py")


class _Name(NamedTuple):
    root: Scope | None
    """The outermost running module that holds this one, if any."""
    path: str
    kind: str


class Site(Place):
    """A stack: the frames of its scope, and its own on top of them."""

    def __init__(self, scope: Scope, code: tuple[tuple[CodeType, int], ...]) -> None:
        self.scope = scope
        self.code = code
        """Innermost first, each with the offset of its running instruction."""
        self.scopes: dict[object, Scope] = {}
        self.derivatives: dict[str, Site] = {}
        caller = scope.caller if scope.name else None
        self.optimizer_steps: int = sum(c is OPTIMIZER_STEP for c, _ in code) + (
            caller.optimizer_steps if caller else 0
        )
        self.recomputed: bool = any(c.co_filename.endswith(_CHECKPOINTING) for c, _ in code) or bool(
            caller and caller.recomputed
        )
        self.by_user: bool = any(_is_users(c.co_filename) for c, _ in code) or bool(caller and caller.by_user)
        self.deliberate = bool(scope.caller and scope.caller.deliberate) or any(
            c.co_filename == _ASSERTIONS for c, _ in code
        )

    @functools.cached_property
    def ignored(self) -> Site:
        """The same place inside `ts.ignore`."""
        twin = Site(self.scope, self.code)
        twin.deliberate, twin.derives = True, self.derives
        return twin

    def derivative(self, op: str) -> Site:
        """The same place, for the derivative of one of its ops."""
        if (twin := self.derivatives.get(op)) is None:
            twin = self.derivatives[op] = Site(self.scope, self.code)
            twin.deliberate, twin.derives = self.deliberate, self.derives or op
        return twin

    def read_frames(self) -> tuple[Frame, ...]:
        own = (frame_at(code, offset, TORCH_CODE) for code, offset in reversed(self.code) if not _is_plumbing(code))
        return (*(self.scope.caller.frames if self.scope.caller else ()), *with_traced_lines(own, TORCH_CODE))

    @property
    def callee(self) -> str | None:
        innermost = next((each for each in self.code if not _is_plumbing(each[0])), None)
        return innermost and composite_called_at(*innermost)

    def module(self) -> str | None:
        scope = self.scope.innermost_module
        return scope.full_path if scope else None

    def bad_weights(self) -> list[tuple[str, TensorValue]]:
        scope = self.scope.innermost_module
        if scope is None or scope.name is None or (module := scope.module()) is None:
            return []
        return [
            (dotted(scope.name.path, name), value)
            for name, parameter in module.named_parameters()
            for part in dense_parts(parameter) or ()
            for value in scope.places.values_in(part.untyped_storage())
            if value.bad
        ]

    @functools.cached_property
    def constants(self) -> frozenset[float]:
        """The magnitudes of the numbers that are written in the innermost function."""
        return frozenset(_magnitudes(self._own_code[0].co_consts) if self._own_code else ())

    @functools.cached_property
    def is_item_assignment(self) -> bool:
        """Whether the running instruction is the one of `x[index] = value`."""
        code, offset = self._own_code or (None, 0)
        return code is not None and dis.opname[code.co_code[offset]] in ("STORE_SUBSCR", "STORE_SLICE")

    @property
    def _own_code(self) -> tuple[CodeType, int] | None:
        return next((each for each in self.code if not each[0].co_filename.startswith((OWN_CODE, TORCH_CODE))), None)


class Scope:
    """One module called from one place, or the backward pass of one place, or the bottom of the stack."""

    def __init__(self, places: Places, caller: Site | None = None, name: _Name | None = None) -> None:
        self.places, self.caller = places, caller
        self.sites: dict[tuple[int, ...], Site] = {}
        self.name = name
        self.module: Callable[[], torch.nn.Module | None] = lambda: None
        self._outer: Scope | None = caller.scope.innermost_module if caller else None

    @classmethod
    def of(cls, caller: Site, module: torch.nn.Module) -> Scope:
        """A module that is made anew for each step takes over its forerunner's scope, so that none pile up."""
        name = _Name(None, "", type(module).__name__)
        outer = caller.scope.innermost_module
        while outer is not None and outer.name is not None and name.root is None:
            if (inner := _name_in(outer.module(), module)) is not None:
                name = _Name(outer.name.root or outer, f"{outer.name.path}.{inner}".strip("."), name.kind)
            outer = outer._outer
        scope = caller.scopes.pop(name, None) or cls(caller.scope.places, caller, name)
        vars(scope).pop("prefix", None)
        caller.scopes[id(module)] = scope
        scope.module = weakref.ref(module, functools.partial(_retire, caller, id(module)))
        return scope

    @property
    def innermost_module(self) -> Scope | None:
        return self if self.name else self._outer

    @property
    def full_path(self) -> str:
        assert self.name is not None
        return dotted((self.name.root or self).prefix, self.name.path) or self.name.kind

    @functools.cached_property
    def prefix(self) -> str:
        """The module's name in a model that was never called itself, as `generate` calls an encoder."""
        module = self.module()
        return "" if module is None else path_of(module)


class Places:
    def __init__(self, values_in: Callable[[Any], list[TensorValue]] = lambda storage: []) -> None:
        self.values_in = values_in
        self.on_module_freed: Callable[[int], None] = lambda address: None
        self.bottom = Scope(self)
        self.saw_module = False
        self._made = 0
        self._key_in_frame = f"<tensorsan scope {next(_traces)}>"
        self._modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()

    def at(self, frame: FrameType | None, bottom: Scope) -> Site:
        """The place of a frame. The walk ends at the nearest module call, which remembers all that lies beneath."""
        key: tuple[int, ...] = ()
        end, scope = frame, bottom
        while end is not None:
            code = end.f_code
            if code is MODULE_CALL:
                # Reading the locals of a user's frame would keep deleted tensors alive. These two are PyTorch's, and
                # the outer one has a third as many.
                call = end.f_back
                if call is None or call.f_code is not MODULE_ENTRY:
                    call = end
                names = call.f_locals
                scope = names.get(self._key_in_frame) or self._enter(call, names, bottom)
                break
            if code is RUN_BACKWARD and bottom is not self.bottom:
                break
            key += id(code), end.f_lasti
            end = end.f_back
        return scope.sites.get(key) or self._make(scope, key, frame, end)

    def behind(self, forward: Site) -> Scope:
        """The scope of Python code that runs in the backward pass of a place."""
        return forward.scopes.get(None) or forward.scopes.setdefault(None, Scope(self, forward))

    def modules(self) -> list[torch.nn.Module]:
        return list(self._modules.values())

    def _enter(self, call: FrameType, names: dict[str, Any], bottom: Scope) -> Scope:
        caller, module = self.at(call.f_back, bottom), names["self"]
        scope = caller.scopes.get(id(module))
        if scope is None:
            scope = Scope.of(caller, module)
            self._modules[id(module)], self.saw_module = module, True
        names[self._key_in_frame] = scope
        return scope

    def _make(self, scope: Scope, key: tuple[int, ...], frame: FrameType | None, end: FrameType | None) -> Site:
        self._made += 1
        if self._made % _MOST_PLACES == 0:
            # Recursion and generated code make ever new stacks.
            self.bottom.sites.clear()
        code = []
        while frame is not end and frame is not None:
            code.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return scope.sites.setdefault(key, Site(scope, tuple(code)))


def _magnitudes(constants: tuple[Any, ...]) -> Iterator[float]:
    for constant in constants:
        if isinstance(constant, tuple):
            yield from _magnitudes(constant)
        elif isinstance(constant, int | float | complex):
            yield abs(constant)


def _retire(caller: Site, key: int, _: object) -> None:
    caller.scope.places.on_module_freed(key)
    if scope := caller.scopes.pop(key, None):
        caller.scopes[scope.name] = scope


def _name_in(outer: torch.nn.Module | None, module: torch.nn.Module) -> str | None:
    return None if outer is None else next((name for name, inner in outer.named_modules() if inner is module), None)


def _is_users(file: str) -> bool:
    return is_users(file, TORCH_CODE)


def _is_plumbing(code: CodeType) -> bool:
    return code.co_filename.startswith(OWN_CODE) or code is MODULE_ENTRY
