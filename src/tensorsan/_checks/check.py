"""`check`: one call for any array, or any container of them."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TypeVar

from tensorsan._census import CapturingError, has_kernel, is_finite
from tensorsan._checks import deferred
from tensorsan._checks.counting import run
from tensorsan._checks.mode import ENVIRONMENT, EVERY_COUNT, FAIL, KEY, OFF, Setting, bits_of
from tensorsan._checks.verdict import Call
from tensorsan._views import NoDataError, StridedView
from tensorsan._views.adapters import SHORTCUTS
from tensorsan._views.containers import Leaf, Walk, leaves_of
from tensorsan._views.dynamo import is_compiling

T = TypeVar("T")


def check(x: T, name: str | None = None, *, mode: Setting = None, defer: bool = False) -> T:
    """Check an array, nested containers of arrays or a module's parameters and buffers, and return `x`.

    `mode` is a Mode, words such as "warn,subnormal", or one of rocBLAS's numbers. It defaults to TENSORSAN_CHECK,
    and that to "fail", which raises NumericsError for a NaN or an Inf. With `defer`, the check does not wait for the
    device and is judged by `flush`; in a CUDA graph and under torch.compile or jax.jit it defers by itself.
    """
    if (setting := ENVIRONMENT.get(KEY) if mode is None else mode) in OFF:  # is_off(), without the time of a call
        return x
    if is_compiling():
        from tensorsan._checks import compiled

        compiled.check(x, "x" if name is None else str(name), mode)
        return x
    bits = FAIL if setting is None else bits_of(mode)
    if not bits:
        return x
    path = "x" if name is None else str(name)
    # The everyday cases, of one plain array, build nothing for a message that will not be needed.
    if defer and (shortcut := SHORTCUTS.get(type(x))) and (memory := shortcut(x)):
        caller = sys._getframe(1)
        if deferred.defer_quickly(path, memory, (bits, caller.f_code, caller.f_lineno)):
            return x
    try:
        leaves = leaves_of(x, path, has_kernel)
    except NoDataError as error:
        caller = sys._getframe(1)
        leaves = beside_tracers({path: x}, Walk, Call.at(bits, caller.f_code, caller.f_lineno), error)
    if not (defer or bits & EVERY_COUNT) and len(leaves) == 1 and type(view := leaves[0][2]) is StridedView:
        try:
            if not view.format.has_nan or is_finite(view):
                return x
        except CapturingError:
            defer = True
    caller = sys._getframe(1)
    run(leaves, Call.at(bits, caller.f_code, caller.f_lineno), defer)
    return x


def beside_tracers(values: Mapping[str, object], kind: type[Walk], call: Call, error: NoDataError) -> list[Leaf]:
    """Some of the values hold no data. If they are JAX's tracers, they are checked when they do; returns the rest."""
    if "jax" not in sys.modules:
        raise error
    from tensorsan._checks import jitted

    return jitted.check_tracers(values, kind, call)
