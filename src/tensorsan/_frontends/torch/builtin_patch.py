"""Wraps a function that is written in C in place, so that the names which already refer to it call the wrapper too.

CPython calls a built-in function as `definition.code(self, arguments)`. With `PyObject_Call` as the code and the
wrapper as `self`, that is a call of the wrapper, whose errors pass as usual.
"""

from __future__ import annotations

import ctypes
from types import BuiltinFunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from tensorsan._patching import SharedPatches, wrap

if TYPE_CHECKING:
    from tensorsan._patching import MakeWrapper, Undo

_CALLERS = {0x1: "PyObject_CallObject", 0x3: "PyObject_Call", 0x8: "PyObject_CallOneArg", 0x82: "PyObject_Vectorcall"}
"""By the METH_ flags of a function: the one of CPython's that takes its arguments in the same way."""
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _Definition(ctypes.Structure):
    """`PyMethodDef`."""

    _fields_ = ("name", ctypes.c_void_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_void_p)


class _Diversion:
    def __init__(self, function: BuiltinFunctionType) -> None:
        own = _fields_of(function)
        self._function, self._own = function, own[:]
        self._original = _new_builtin(own[0], function.__self__, function.__module__)
        # A function whose `self` is a module keeps its name, its repr and its pickle.
        self.stand_in: Any = type("module", (ModuleType,), {"__call__": staticmethod(self._original)})
        self._self = self.stand_in(function.__module__)
        # The garbage collector counts the function's reference to it, which nothing else has.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._self))
        self._definition = _Definition.from_buffer_copy(_Definition.from_address(own[0]))
        self._definition.code = ctypes.cast(ctypes.pythonapi[_CALLERS[self._definition.flags]], ctypes.c_void_p).value
        self.patches = SharedPatches(self._divert)

    def _divert(self, undos: list[Undo]) -> None:
        # One assignment sets both, so that no thread can call the function in between.
        fields = _fields_of(self._function)
        fields[:] = ctypes.addressof(self._definition), id(self._self)
        undos.append(lambda: fields.__setitem__(slice(None), self._own))


_diversions: dict[int, _Diversion] = {}
"""By the function's id. Never freed, since another thread may be inside a call."""


def wrap_in_place(owner: Any, name: str, make_wrapper: MakeWrapper) -> Undo:
    """As `wrap`, which also serves for anything that is not laid out as expected."""
    function = getattr(owner, name)
    if id(function) not in _diversions and not _can_divert(function):
        return wrap(owner, name, make_wrapper)
    diversion = _diversions.get(id(function)) or _diversions.setdefault(id(function), _Diversion(function))
    unwrap = wrap(diversion.stand_in, "__call__", make_wrapper)
    diversion.patches.acquire()

    def undo() -> None:
        diversion.patches.release()
        unwrap()

    return undo


def _can_divert(function: object) -> bool:
    if type(function) is not BuiltinFunctionType:
        return False
    definition, own_self = _fields_of(function)
    return own_self == id(function.__self__) and _Definition.from_address(definition).flags in _CALLERS


def _fields_of(function: BuiltinFunctionType) -> Any:
    """`m_ml` and `m_self` of its `PyCFunctionObject`."""
    return (ctypes.c_void_p * 2).from_address(id(function) + object.__basicsize__)
