"""The ways by which values leave PyTorch without an op. A trace and a recording for `compare` watch the same ones."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.patches import Patch, Watch
from tensorsan._views.pytrees import flatten


class How(enum.Enum):
    PRINTED = enum.auto()
    LISTED = enum.auto()
    SHARED = enum.auto()
    """Another library is given the memory, and may write to it."""
    PICKLED = enum.auto()
    """PyTorch also does this for itself."""
    SAVED = enum.auto()


def _first_argument(frame: FrameType, /, *args: Any, **kwargs: Any) -> Iterable[object]:
    return args[:1] or kwargs.values()


class WayOut(NamedTuple):
    module: str
    path: str
    how: How
    given: Callable[..., Iterable[object]] = _first_argument
    """Finds what leaves, from the caller's frame and the call's arguments."""
    library: str = ""
    """With which the memory is shared."""
    in_place: bool = False
    """As for a `Patch`."""


def _of_safetensors(frame: FrameType, /, *args: Any, **kwargs: Any) -> Iterable[object]:
    """The call is given only addresses, and the tensors are its caller's argument."""
    return flatten([frame.f_locals.get("tensors")])


def _of_script(frame: FrameType, script: Any, /, *args: Any, **kwargs: Any) -> Iterable[object]:
    return flatten(private.script_contents(script))


def _of_exported(frame: FrameType, archive: object, programs: Any, /, *args: Any, **kwargs: Any) -> Iterable[object]:
    programs = programs.values() if isinstance(programs, dict) else filter(None, [programs])
    return [item for each in programs for item in (*each.state_dict.values(), *each.constants.values())]


# A program may import a function by name before it can be wrapped. So each row names a method, or what the public
# function calls, or else is wrapped in place.
_WAYS_OUT = (
    WayOut("torch", "Tensor.__repr__", How.PRINTED),
    WayOut("torch", "Tensor.tolist", How.LISTED),
    WayOut("torch", "Tensor.numpy", How.SHARED, library="NumPy"),
    WayOut("torch", "Tensor.__dlpack__", How.SHARED, library="DLPack"),
    WayOut("torch.utils.dlpack", "to_dlpack", How.SHARED, library="DLPack", in_place=True),
    WayOut("torch", "Tensor.__cuda_array_interface__", How.SHARED, library="the CUDA array interface"),
    WayOut("torch", "Tensor.__reduce_ex__", How.PICKLED),
    WayOut("safetensors.torch", "serialize", How.SAVED, _of_safetensors),
    WayOut("safetensors.torch", "serialize_file", How.SAVED, _of_safetensors),
    *(WayOut(*target, How.SAVED, _of_script) for target in private.SCRIPT_SAVES),
    WayOut(*private.EXPORT_SAVE, How.SAVED, _of_exported),
)


def watch_ways_out(watcher: Callable[[Any, FrameType, WayOut, list[Tensor]], Watch], find: Any) -> list[Patch]:
    """`watcher` takes what `find` gives, the caller's frame, the way, and the tensors that leave by it."""

    def watch(way: WayOut, subject: Any, frame: FrameType, /, *args: Any, **kwargs: Any) -> Watch:
        tensors = {id(item): item for item in way.given(frame, *args, **kwargs) if isinstance(item, Tensor)}
        return watcher(subject, frame, way, list(tensors.values()))

    return [Patch(way.module, way.path, functools.partial(watch, way), find, way.in_place) for way in _WAYS_OUT]
