"""Notices when the program takes an array's values out of JAX."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.call_sites import JAX
from tensorsan._patching import wrap
from tensorsan._trace.frames import OWN_CODE

OnRead = Callable[[Any, str], None]
"""Takes the array, and how it left."""

_HOWS = {"__str__": "printed", "__repr__": "printed", "__format__": "printed", "__reduce__": "saved"}
_SAVERS = re.compile(r"-packages[/\\].*(_npyio|seriali[sz]ation|orbax|safetensors)")
_READERS = """__array__ __bool__ __complex__ __dlpack__ __float__ __index__ __int__ __round__ tolist tobytes
    _value item _item concrete_or_error device_get _device_get tree_map <genexpr> <listcomp>"""
_ON_THE_WAY_OUT = frozenset({*_HOWS, *_READERS.split()})
"""JAX's functions that read for the program. Any other reads for JAX."""

_GET_BUFFER = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_GET_SLOT = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_BUFFER_SLOT = 1
_BUFFER_CALLBACK = "_watching_buffers.<locals>.noticed"
_WORDS_BEFORE_BUFFER_METHODS = 18
_callbacks: list[object] = []
"""Never freed, since another thread may be inside one."""


@contextlib.contextmanager
def watching_reads(on_read: OnRead) -> Iterator[bool]:
    """Gives whether NumPy's reads are seen too."""
    listeners = [on_read]

    def notice(array: Any) -> None:
        if listeners and (how := _how_read(sys._getframe(1).f_back)):
            on_read(array, how)

    def noticing(read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def noticed(array: Any, *args: Any, **kwargs: Any) -> Any:
            notice(array)
            return read(array, *args, **kwargs)

        return noticed

    with contextlib.ExitStack() as stack:
        stack.callback(listeners.clear)
        for name in private.READS:
            stack.callback(wrap(private.array.ArrayImpl, name, noticing))
        yield stack.enter_context(_watching_buffers(private.array.ArrayImpl, notice))


def watch_saved_shards(on_read: OnRead) -> Callable[[], object]:
    """A checkpointer reads a sharded array shard by shard, and those are arrays that no primitive made."""

    def notice(array: Any) -> None:
        if _how_read(sys._getframe(2)) == "saved":
            on_read(array, "saved")

    return private.wrap_shards(notice)


def is_in_buffer_read() -> bool:
    """Whether `on_read` was called for NumPy's read of a buffer, from which no error can reach the program."""
    return any(frame.f_code.co_qualname == _BUFFER_CALLBACK for frame, _ in traceback.walk_stack(sys._getframe()))


def _how_read(frame: Any) -> str | None:
    how = "read"
    while frame and frame.f_code.co_filename.startswith(JAX):
        if frame.f_code.co_name not in _ON_THE_WAY_OUT:
            return None
        how = _HOWS.get(frame.f_code.co_name, how)
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename.startswith(OWN_CODE):
        return None
    return "saved" if _SAVERS.search(frame.f_code.co_filename) else how


@contextlib.contextmanager
def _watching_buffers(kind: type, notice: Callable[[Any], None]) -> Iterator[bool]:
    """On the CPU, NumPy reads an array through the buffer protocol, which only the type's slot in C can show."""
    own = _GET_SLOT(kind, _BUFFER_SLOT)
    if not own:
        yield True
        return
    offset = object.__basicsize__ + _WORDS_BEFORE_BUFFER_METHODS * ctypes.sizeof(ctypes.c_void_p)
    methods = ctypes.c_void_p.from_address(id(kind) + offset).value or 0
    # They lie inside a heap type, and the slot must hold what Python says that it does.
    is_inside = id(kind) < methods < id(kind) + type.__basicsize__
    if not is_inside or (slot := ctypes.c_void_p.from_address(methods)).value != own:
        yield False
        return
    get_buffer = _GET_BUFFER(own)

    def noticed(array: Any, view: int, flags: int) -> int:
        # No exception can leave a callback. After a refusal, as of bfloat16, NumPy calls `__array__`.
        status: int = -1
        try:
            status = get_buffer(array, view, flags)
            notice(array)
        except KeyboardInterrupt:
            _thread.interrupt_main()
        except BaseException:
            pass
        return status

    _callbacks.append(callback := _GET_BUFFER(noticed))
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield True
    finally:
        slot.value = own
