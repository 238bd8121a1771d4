"""Watches NumPy and pandas for as long as any trace is open, and gives the record of where a bad input came from."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorsan._frontends.numpy import births, error_state, value_stack
from tensorsan._frontends.numpy.births import Born, Error
from tensorsan._frontends.numpy.budget import Budget
from tensorsan._frontends.numpy.call_sites import ArraySite, caller_of, package_of
from tensorsan._frontends.numpy.entry_points import entry_point
from tensorsan._frontends.numpy.float_flags import kept_flags
from tensorsan._frontends.numpy.history import Kept, history
from tensorsan._frontends.numpy.pandas_calls import watch_pandas
from tensorsan._frontends.numpy.snapshots import Snapshot, snapshots_of
from tensorsan._frontends.numpy.tables import bad_table, floats_of, is_pandas
from tensorsan._imports import when_imported
from tensorsan._log import log
from tensorsan._patching import SharedPatches, wrap
from tensorsan._trace.input_records import GAP, MISSING, ArrayBirth, InputSource
from tensorsan._trace.inspector import Array
from tensorsan._trace.patterns import ignore_blocks

if TYPE_CHECKING:
    from tensorsan._patching import Undo

_MOST_PARTS = 256
_CAUSES = {"divide": "division_by_zero", "over": "overflow", "invalid": "domain_error"}


class _Thread(threading.local):
    is_looking = False
    """Whether the errors and the conversions are the frontend's own."""

    def __init__(self) -> None:
        self.errors: dict[FrameType, Error] = {}
        """By the frame that called it: the ufunc that has not yet returned."""
        self.calls: dict[FrameType, _Call] = {}


_thread = _Thread()


def source_of(array: Array, site: object) -> InputSource | None:
    """For an array of floats that enters a framework at this site. It is best given as a view of its own memory."""
    return _looking(history.source_of, array, site) if array.dtype.kind == "f" else None


def _looking(work: Callable[..., Any], *args: Any) -> Any:
    """A failure here costs only detail: a bad value is still seen where it enters a tensor."""
    before, _thread.is_looking = _thread.is_looking, True
    try:
        with kept_flags(), np.errstate(all="ignore"):
            return work(*args)
    except Exception:
        log.debug("could not follow a value in NumPy", exc_info=True)
        return None
    finally:
        _thread.is_looking = before


class _Call:
    """One instruction of the program, in which NumPy has reported errors."""

    def __init__(self, caller: FrameType, called: FrameType | None, error: str, op: str) -> None:
        self.site = _site_of(caller)
        self.place = ArraySite(caller, deliberate=_is_deliberate())
        self.op = _name_of(called, op)
        self.inputs = births.inputs_of(called) if called else []
        self.cause = _CAUSES[error]
        self.parts: list[Born] = []
        self.is_awaited = False
        """Whether the result of the library's Python code will come."""

    def ufunc_returned(self, result: object, error: Error) -> None:
        if floats_of(result) is None:
            if not (self.is_awaited or isinstance(result, np.ndarray | np.generic)):
                self.unseen()
        elif born := births.born_in(result, error):
            if self.is_awaited:
                self.parts.append(born)
            else:
                self._keep(born)

    def library_returned(self, result: object) -> None:
        if born := births.carried_into(result, self.parts, self.inputs):
            self._keep(born)
        elif bad_table(result) or not (is_pandas(result) or floats_of(result) is not None):
            for part in self.parts:
                self._keep(part)

    def unseen(self) -> None:
        history.suspect(self.site, ArrayBirth(self.place, self.op, self.cause))

    def _keep(self, born: Born) -> None:
        birth = history.birth_of(*born.infinite) if born.infinite else None
        if birth is None:
            # A mean of no values divides by their count.
            is_empty = self.op in ("numpy.mean", "numpy.var", "numpy.std") and born.cause == "division_by_zero"
            birth = births.birth_of(born._replace(cause="empty_reduction") if is_empty else born, self.place, self.op)
            history.suspect(self.site, birth)
        _keep_values(self.site, born, birth)


def _keep_values(site: object, born: Born, birth: ArrayBirth) -> None:
    for snapshot in snapshots_of(born.table.numbers, born.mask):
        history.keep(Kept(site, snapshot, birth))


def _on_error(frame: FrameType, error: str, op: str) -> None:
    if _thread.is_looking:
        return
    # One ufunc may report several errors.
    if (running := _thread.errors.get(frame)) is not None:
        running.kinds.add(error)
        return
    caller, _ = caller_of(frame)
    call = _thread.calls.get(caller)
    budget = history.budget(_site_of(caller))
    if len(call.parts) < _MOST_PARTS if call else package_of(caller) != "tensorsan" and budget.allows():
        budget.spend(_looking, _await_results, frame, error, op.removeprefix("scalar "))


def _await_results(frame: FrameType, kind: str, op: str) -> None:
    caller, called = caller_of(frame)
    call = _thread.calls.get(caller) or _Call(caller, called, kind, op)
    spend = history.budget(call.site).spend

    def ufunc_returned(result: object) -> None:
        spend(_looking, call.ufunc_returned, result, _thread.errors.pop(frame))

    def library_returned(result: object) -> None:
        spend(_looking, _thread.calls.pop(caller).library_returned, result)

    error = Error(op, {kind}, births.operands_of(frame))
    if called and not call.is_awaited and value_stack.await_result(caller, library_returned):
        call.is_awaited, _thread.calls[caller] = True, call
    if value_stack.await_result(frame, ufunc_returned):
        _thread.errors[frame] = error
    else:
        call.unseen()


@entry_point
def _after_read(frame: FrameType, name: str, _: Sequence[Any], result: object) -> None:
    caller, called = caller_of(frame)
    if is_pandas(result) and (budget := history.budget(_site_of(caller))).allows():
        name = called.f_code.co_name if called else name
        op = f"pandas.{name if name.startswith('read_') else 'read_csv'}"
        budget.spend(_looking, _keep_gaps, caller, op, MISSING, (), result)


@entry_point
def _after_gaps(caller: FrameType, name: str, arguments: Sequence[Any], result: object) -> None:
    if budget := _budget_if_programs(caller):
        budget.spend(_looking, _keep_gaps, caller, f"pandas.{name}", GAP, arguments, result)


def _keep_gaps(caller: FrameType, op: str, cause: str, arguments: Sequence[Any], result: object) -> None:
    if born := births.gaps_in(result, arguments, cause):
        birth = births.birth_of(born, ArraySite(caller, deliberate=_is_deliberate()), op)
        history.suspect(_site_of(caller), birth)
        _keep_values(_site_of(caller), born, birth)


@entry_point
def _after_conversion(caller: FrameType, _: str, arguments: Sequence[Any], array: object) -> None:
    if budget := _budget_if_programs(caller):
        budget.spend(_looking, _keep_names, _site_of(caller), arguments[0], array)


def _keep_names(site: object, converted: object, array: object) -> None:
    if table := bad_table(converted, array):
        history.keep(Kept(site, Snapshot(table.numbers), None, table.names))


def _budget_if_programs(caller: FrameType) -> Budget | None:
    """None for a call that pandas or tensorsan has made for itself, and where the time is used up."""
    if _thread.is_looking or package_of(caller) in ("pandas", "tensorsan"):
        return None
    budget = history.budget(_site_of(caller))
    return budget if budget.allows() else None


def _name_of(called: FrameType | None, ufunc: str) -> str:
    """As near as may be to what the program wrote."""
    if called is None or called.f_code.co_name == "__array_ufunc__":
        return f"numpy.{ufunc}"
    return f"numpy.{called.f_code.co_name.strip('_')}" if package_of(called) == "numpy" else f"pandas.{ufunc}"


def _site_of(frame: FrameType) -> object:
    return id(frame.f_code), frame.f_lasti


def _is_deliberate() -> bool:
    return bool(ignore_blocks.anywhere and ignore_blocks.here.depth)


def _entering_thread(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def enter(*args: Any) -> Any:
        error_state.enter_thread()
        return original(*args)

    return enter


def _install(undos: list[Undo]) -> None:
    def on_pandas(pandas: Any) -> None:
        undos.extend(_looking(watch_pandas, pandas, _after_read, _after_gaps, _after_conversion) or ())

    error_state.listen(_on_error)
    undos += [history.clear, functools.partial(error_state.listen, None)]
    # A new thread calls this before its target, so no frame is added to the target's stack.
    if hasattr(threading.Thread, "_set_native_id"):
        undos.append(wrap(threading.Thread, "_set_native_id", _entering_thread))
    undos.append(when_imported("pandas", on_pandas))


_WATCH = SharedPatches(_install)


def watch() -> Undo:
    """Watch this thread, and those that start from now on. Returns a function that ends this user's watch."""
    _WATCH.acquire()
    error_state.enter_thread()
    return _WATCH.release
