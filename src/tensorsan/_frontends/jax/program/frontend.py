"""Installs the watch of a JAX program in a session: its calls, its reads, and what it leaves behind."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax.extend.core import primitives

from tensorsan import _unwatched
from tensorsan._checks import hooks
from tensorsan._frontends.jax import casts, private, private_jit, private_trace
from tensorsan._frontends.jax.arrays import format_of, likeness
from tensorsan._frontends.jax.call_sites import IGNORED, JAX, JaxPlace
from tensorsan._frontends.jax.control import Params
from tensorsan._frontends.jax.program.ahead_of_time import LoweredFunctions, with_copies_to_donate
from tensorsan._frontends.jax.program.calls import Call, PendingCalls
from tensorsan._frontends.jax.program.judge import Blame, CallJudge
from tensorsan._frontends.jax.program.result_check import is_finite
from tensorsan._frontends.jax.program.rewriting import CONTROL, Rewriting, rewriter_of_control, rewritten
from tensorsan._frontends.jax.program.steps import StepCounter
from tensorsan._frontends.jax.program.summaries import Summaries, Summary
from tensorsan._frontends.jax.recorder import PrimitiveRecorder
from tensorsan._frontends.jax.results.reads import is_in_buffer_read, watch_saved_shards, watching_reads
from tensorsan._frontends.saved_files import SAVED
from tensorsan._patching import wrap
from tensorsan._saves import stack_of
from tensorsan._trace.frames import OWN_CODE
from tensorsan._trace.jax_records import HostUse, LeftoverUse, NextStep
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.patterns import ignore_blocks
from tensorsan._trace.places import When
from tensorsan._trace.records import End, Use, UseKind
from tensorsan._trace.session import Session
from tensorsan._trace.values import NAN, Value

_HOWS = {"read": "read by Python", "printed": "printed", "saved": SAVED}
_SMALL = 2**14
_MOST_HANDED_OUT = 256
_FINITE = Value(None, (), 1, 0)

_open: list[ProgramFrontend] = []


class ProgramFrontend:
    """Watches the thread that starts it, and every thread that has not used JAX before."""

    def __init__(self, session: Session, options: TraceOptions, blame: Blame) -> None:
        self._session, self._options = session, options
        self._recorder = PrimitiveRecorder(session, 0)
        self._judge = CallJudge(self._recorder, blame, options.eager)
        self._summaries, self._lowered, self._pending = Summaries(), LoweredFunctions(), PendingCalls()
        self._interceptor = private_trace.Interceptor(self._run, self._unseen)
        self._undo = contextlib.ExitStack()
        self._judged_step = 0
        self._is_judging = False
        self.counter = StepCounter()
        self.thread = threading.get_ident()
        self.traced = self.stopped = False
        self._owes_news = False
        self.on_news: Callable[[bool], None] = lambda _: None
        """It is told whether an error can reach the program from here. If not, it is called again where one can."""

    def start(self) -> None:
        undo = self._undo
        if private.is_tracing():
            self._session.leave_unchecked("what JAX computed", "the trace began inside jit, grad or vmap")
            return
        self._interceptor.jit_watcher = private_jit.JitWatcher(rewritten, self._ran_jitted)
        undo.callback(setattr, self._interceptor, "jit_watcher", None)
        undo.enter_context(private_trace.following(self._interceptor, self._run_compiled, casts.marking_numbers))
        if not undo.enter_context(watching_reads(self._read)):
            self._session.leave_unchecked("the arrays that NumPy took from JAX", "this Python hides those reads")
        undo.callback(watch_saved_shards(self._read))
        undo.callback(private.wrap_parts(self._took_shards))
        undo.callback(self._lowered.start())
        undo.callback(wrap(private.array.ArrayImpl, "delete", self._judging_first))
        undo.callback(hooks.on_failure(self._check_failed))
        scope = functools.partial(jax.named_scope, IGNORED)
        ignore_blocks.scopes.append(scope)
        undo.callback(ignore_blocks.scopes.remove, scope)
        if self._options.is_block:
            self._watch_older_threads()
        _open.append(self)
        undo.callback(_open.remove, self)

    def stop(self, *, failed: bool) -> None:
        """Emits the last calls, and what the program has left in its arrays."""
        self.stopped = True
        self._undo.close()
        with self._judging():
            self._judge_each(self._pending.up_to())
            # A test that ended the program is a plainer symptom than what it left.
            self._session.emit(End(self.counter.passes, failed, self.counter.has_optimizer))
            self._emit_leftovers()

    def settle(self) -> None:
        """Wait until the devices have caught up."""
        with self._judging():
            self._judge_each(self._pending.up_to())

    def _run(self, primitive: Any, args: Sequence[Any], params: Params) -> Any:
        if (call := self._begin(primitive, args, params)) is None:
            return private.evaluate(primitive, args, params)
        if primitive is primitives.jit_p:
            results = private.evaluate(primitive, args, rewritten(params, call.rewriting)[0])
            return self._end(call, results, has_probes=call.rewriting.function is not None)
        if primitive.name in CONTROL and (function := self._prepared(call, lambda: self._probed_control(call, args))):
            return self._end(call, function(*args), has_probes=True)
        result = private.evaluate(primitive, args, params)
        self._end(call, result if primitive.multiple_results else [result])
        return result

    def _probed_control(self, call: Call, args: Sequence[Any]) -> Any:
        rewriter = rewriter_of_control(call.primitive, **call.params)
        rewriting = rewriter.current
        if rewriting.failure:
            self._leave_unprobed(call.summary, rewriting.failure)
        if rewriting.function:
            rewriting.function.trace(*args)  # so that a failure is not taken for the program's
        call.rewriter, call.rewriting = rewriter, rewriting
        return rewriting.function

    def _prepared(self, call: Call, add_probes: Callable[[], Any]) -> Any:
        try:
            return add_probes()
        except Exception as error:
            self._leave_unprobed(call.summary, f"{type(error).__name__}: {_first_line(error)}")
            return None

    def _leave_unprobed(self, summary: Summary, why: str) -> None:
        self._session.leave_unchecked(f"the comparisons, casts, divisors and callbacks in {summary.name}", why)

    def _ran_jitted(self, params: Params, rewriting: Rewriting, args: Sequence[Any], results: Sequence[Any]) -> None:
        if call := self._begin(primitives.jit_p, args, params):
            call.rewriting = rewriting
            self._end(call, results, has_probes=call.rewriting.function is not None)

    def _run_compiled(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        params = self._lowered.params_of(function, len(leaves))
        if (call := self._begin(params and primitives.jit_p, leaves, params or {})) is None:
            return run(function, *args, **kwargs)
        jaxpr = call.rewriting.function
        is_probed = jaxpr is not None and tree == function.in_tree
        if is_probed and (probed := self._prepared(call, lambda: self._lowered.with_probes(function, jaxpr))):
            return function.out_tree.unflatten(self._end(call, run(probed, *leaves), has_probes=True))
        args, kwargs = with_copies_to_donate(function, args, kwargs)
        result = run(function, *args, **kwargs)
        self._end(call, jax.tree.leaves(result))
        return result

    def _begin(self, primitive: Any, args: Sequence[Any], params: Params) -> Call | None:
        """None for a call that is not watched."""
        if self.stopped or _is_callback_thread():
            return None
        try:
            summary = self._summaries.of(primitive, params) if primitive else Summary("a compiled function")
            if summary.is_own:
                return None
            source, counter = private.here(), self.counter
            counter.follow(summary, source)
            if counter.step < self._options.from_step:
                return None
            self.traced = True
            rewriting = summary.rewriter.current if summary.rewriter else Rewriting()
            if rewriting.failure:
                self._leave_unprobed(summary, rewriting.failure)
            return Call(primitive, params, args, summary, summary.rewriter, rewriting, source, counter.step)
        except Exception as error:
            self._session.give_up("a call of JAX's", error)
            return None

    def _end(self, call: Call, results: Sequence[Any], *, has_probes: bool = False) -> Sequence[Any]:
        """Returns the results that are the program's."""
        session = self._session
        try:
            call.returned(results, has_probes=has_probes)
            self._pending.add(call)
        except Exception as error:
            session.give_up("a call of JAX's", error)
        # A thread that is judging will come to this call too, or leave it for the next.
        if session.lock.acquire(blocking=False):
            try:
                if not self._is_judging:
                    self._is_judging = True
                    try:
                        waits = self._options.sync or self._options.eager
                        self._judge_each(self._pending.up_to() if waits else self._pending.due())
                    finally:
                        self._is_judging = False
            finally:
                session.lock.release()
        self._deliver()
        return results[:-1] if has_probes else results

    @contextlib.contextmanager
    def _judging(self) -> Iterator[None]:
        with self._session.lock, private.unobserved(), self._session.record_tracer_errors("a value of JAX's"):
            was_judging, self._is_judging = self._is_judging, True
            try:
                yield
            finally:
                self._is_judging = was_judging

    def _judge_each(self, calls: Iterable[Call]) -> None:
        session = self._session
        for call in calls:
            try:
                if call.step > self._judged_step:
                    self._judged_step = call.step
                    if session.wants_reads:
                        session.emit(NextStep(self.counter.has_optimizer))
                self._judge.judge(call)
            except jax.errors.JaxRuntimeError as error:
                session.leave_unchecked(f"the results of {call.summary.name}", f"it failed: {_first_line(error)}")
            except Exception as error:
                session.give_up(f"the results of {call.summary.name}", error)

    def _deliver(self) -> None:
        has_news = (self._session.has_news or self._owes_news) and not self.stopped
        if has_news and not (_is_callback_thread() or self._is_own_read()):
            self._owes_news = is_in_buffer_read()
            self.on_news(not self._owes_news)
            if self._owes_news and sys.getprofile() is None:
                self._deliver_after_read()

    def _deliver_after_read(self) -> None:
        """Only in a frame that is running now: a finalizer would swallow the error."""
        frames = {frame for frame in stack_of(sys._getframe()) if not frame.f_code.co_filename.startswith(OWN_CODE)}

        def on_event(frame: FrameType, event: str, _: object) -> None:
            if frame in frames:
                sys.setprofile(None)
                if event != "c_exception":
                    self._deliver()

        sys.setprofile(on_event)

    def _read(self, array: Any, how: str) -> None:
        maker = self._pending.maker_of(array)
        known = maker or self._judge.followed.get(array) or self._session.wants_reads or how == "saved"
        if not known or array.is_deleted() or _is_callback_thread() or self._is_own_read():
            self._deliver()
            return
        # The program is about to wait for this array. If it is finite, nothing need wait for the checks behind it.
        if how != "saved" and not self._session.wants_reads and _is_small_and_finite(array):
            self._deliver()
            return
        with self._judging():
            if maker or how == "saved":
                self._judge_each(self._pending.up_to(None if how == "saved" else maker))
            self._emit_read(array, how)
        self._deliver()

    def _took_shards(self, array: Any, shards: Sequence[Any]) -> None:
        maker = self._pending.maker_of(array)
        if not (maker or self._judge.followed.get(array)) or _is_callback_thread() or self._is_own_read():
            return
        if all(shard is array for shard in shards):
            return
        with self._judging():
            if maker:
                self._judge_each(self._pending.up_to(maker))
            self._judge.follow_shards(array, shards)

    def _is_own_read(self) -> bool:
        """A callback that a replay runs reads its arguments."""
        if not self._session.lock.acquire(blocking=False):
            return False
        self._session.lock.release()
        return self._is_judging

    def _emit_read(self, array: Any, how: str) -> None:
        site, value = self._here(), _FINITE
        if self._judge.followed.get(array):
            value = self._recorder.value(self._judge.tracked(array, site), site)
            if not value.finite:
                handed_out = self._recorder.external_inputs.handed_out
                if len(handed_out) >= _MOST_HANDED_OUT:
                    del handed_out[next(iter(handed_out))]
                handed_out[likeness(value)] = value
        answer = bool(array) if array.dtype == np.bool_ and array.size == 1 else None
        kind = UseKind.EXPORT if how == "saved" else UseKind.READ
        self._session.emit(HostUse(kind, [value], _HOWS[how], site, self._when(), answer=answer))

    def _check_failed(self, array: object, path: str) -> None:
        if isinstance(array, jax.Array) and not _is_callback_thread() and _open[-1] is self:
            with self._judging():
                self._judge_each(self._pending.up_to())
                site = self._here()
                value = self._recorder.value(self._judge.tracked(array, site), site)
                self._recorder.check_failed(value, path, site)
            self._deliver()

    def _judging_first(self, delete: Callable[[Any], None]) -> Callable[[Any], None]:
        def judge_and_delete(array: Any) -> None:
            if not (self.stopped or _is_callback_thread() or self._is_own_read()):
                self.settle()
            delete(array)

        return judge_and_delete

    def _emit_leftovers(self) -> None:
        if not self._judge.followed.non_finite():
            return
        # An array in a dead cycle is not alive.
        if self._options.is_block:
            gc.collect()
        site, when, followed = self._here(), self._when(), self._judge.followed
        how = "in an array that outlives the trace" if self._options.is_block else "in an array that the run leaves"
        self._session.emit(LeftoverUse(UseKind.STATE, followed.non_finite(), how, site, when, "state"))
        if self._options.is_block:
            unused = [value for value in followed.non_finite(unused=True) if value.kinds & NAN]
            self._session.emit(Use(UseKind.UNUSED, unused, how, site, when))

    def _unseen(self, name: str) -> None:
        if not self.stopped:
            line = self._here().line
            where = f" at {line.file}:{line.line}" if line else ""
            self._session.leave_unchecked(f"{name}{where}", "it is not under jit, so its results were not checked")

    def _watch_older_threads(self) -> None:
        """A thread that has used JAX keeps its own idea of the current trace."""
        if older := {thread.ident for thread in threading.enumerate()} - {self.thread}:
            why = "it ran in a thread that used JAX before the trace; use `tensorsan run`"
            self._undo.callback(
                _unwatched.watch_jax(
                    lambda: self._session.leave_unchecked("some of what JAX computed", why),
                    lambda: threading.get_ident() in older and not _is_callback_thread(),
                )
            )

    def _here(self) -> JaxPlace:
        return self._judge.site(private.here())

    def _when(self) -> When:
        return When("forward", self.counter.step)

    def _forked(self) -> None:
        """The devices' threads do not exist in the child, so nothing can be waited for."""
        self._pending.clear()
        self._is_judging = self.traced = False
        self._session.forked()


def _is_callback_thread() -> bool:
    """One of XLA's, which runs a callback for a call that is still pending. Waiting there would never end."""
    if type(threading.current_thread()).__name__ != "_DummyThread":
        return False
    # Qt and `_thread` also start threads that `threading` does not know, and those begin in the program's code.
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename.startswith((JAX, OWN_CODE))


def _is_small_and_finite(array: Any) -> bool:
    try:
        return bool(format_of(array.dtype)) and array.size <= _SMALL and is_finite(array)
    except jax.errors.JaxRuntimeError:  # the program's own read raises it
        return True


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _after_fork() -> None:
    for frontend in _open:
        frontend._forked()


os.register_at_fork(after_in_child=_after_fork)
