"""Notices when a library that the tracer cannot watch computes something. Importing one is not computing.

`tensorsan run` loads this file by its path into every Python process, so it imports next to nothing. It holds all that
is used of these libraries' private API; the tests named test_unwatched.py fail when one moves it.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from tensorsan._patching import MakeWrapper, Undo

    Notice = Callable[..., None]
    Wrap = Callable[[Any, str, MakeWrapper], Undo]

_REMEDIES = {
    "JAX": "decorate its step with ts.guard, or run it without --guard",
    "ONNX Runtime": "give the model's file to `tensorsan run`",
}
# These call the libraries for tensorsan's own purposes, or watch them.
_OWN_USERS = tuple(
    os.path.join(os.path.dirname(__file__), name)
    for name in ("_frontends/jax", "_frontends/onnx", "_guard/jax", "_tracers/jax", "_census", "_views")
)


def describe(library: str) -> tuple[str, str]:
    """What a report lists as unchecked, and why."""
    remedy = _REMEDIES.get(library, "check its results with ts.check")
    return f"what {library} computed", f"{library} was not watched; {remedy}"


def watch(
    on_use: Callable[[str], object],
    when_imported: Callable[[str, Callable[[Any], None]], Undo],
    wrap: Wrap | None = None,
    *,
    but: str = "",
) -> Undo:
    """Call `on_use` with a library's name the first time that it computes. Returns a function that ends the watch.

    A caller that has loaded this file by its path gives the `wrap` of _patching.py, so that the package is not loaded.
    `but` names a library that the caller traces.
    """
    wrap = wrap or _wrap_of_package()
    unused = {library for library, _, _ in _HOOKS}
    undos: list[Undo] = []

    def await_library(library: str, module_name: str, hook: Callable[[Any, Wrap, Notice], list[Undo]]) -> None:
        def notice(*_: object) -> None:
            if library in unused and _is_called_by_program():
                unused.discard(library)
                on_use(library)

        def install(module: Any) -> None:
            try:
                undos.extend(hook(module, wrap, notice))
            except (AttributeError, KeyError):
                # A release that has moved its internals must not break the import, nor be taken as idle.
                on_use(library)

        undos.append(when_imported(module_name, install))

    for row in _HOOKS:
        if row[0] != but:
            await_library(*row)

    def end() -> None:
        unused.clear()
        while undos:
            undos.pop()()

    return end


def only_jax(module: str, install: Callable[[Any], None]) -> Undo:
    """A `when_imported` for `watch`, once JAX is loaded."""
    if module == "jax":
        install(sys.modules[module])
    return lambda: None


def watch_jax(on_use: Callable[[], object], applies: Callable[[], bool]) -> Undo:
    """Call `on_use` whenever JAX, which is loaded, computes out of tensorsan's sight while `applies` says so."""

    def notice(*_: object) -> None:
        if applies() and _is_called_by_program():
            on_use()

    undos = _hook_jax(None, _wrap_of_package(), notice)
    return lambda: [undo() for undo in reversed(undos)]


def _wrap_of_package() -> Wrap:
    from tensorsan._patching import wrap

    return wrap


def _is_called_by_program() -> bool:
    """Not by tensorsan, and not by a library that sets up a constant while it is being imported."""
    frame, in_library = sys._getframe(2), True
    while frame.f_back is not None:
        code = frame.f_code
        if code.co_filename.startswith(_OWN_USERS):
            return False
        in_library &= "-packages" + os.sep in code.co_filename or code.co_filename.startswith(__file__)
        if in_library and code.co_name == "<module>" and frame.f_back.f_code.co_filename.startswith("<frozen import"):
            return False
        frame = frame.f_back
    return True


def _call_first(wrap: Wrap, owner: Any, name: str, notice: Notice) -> Undo:
    from functools import wraps

    def noticing(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def noticed(*args: Any, **kwargs: Any) -> Any:
            notice()
            return original(*args, **kwargs)

        return noticed

    return wrap(owner, name, noticing)


def _call_first_in_setting(get: Callable[[], Any], put: Callable[[Any], object], notice: Notice) -> Undo:
    """For a function that is kept behind a getter and a setter, and may be None."""
    original = get()

    def noticed(*args: Any) -> Any:
        notice()
        return original(*args) if original else None

    put(noticed)
    return lambda: get() is noticed and put(original)


def jax_has_started() -> bool:
    """Whether its devices can be listed without starting their driver."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(bridge.backends_are_initialized())


def _hook_jax(_: Any, wrap: Wrap, notice: Notice) -> list[Undo]:
    """A compiled function's first call goes through Python. Later ones stay in C++, which calls a hook after each."""
    hook = sys.modules["jax._src.api"]._post_hook_state
    first_call = sys.modules["jax._src.interpreters.pxla"].ExecuteReplicated
    undos = [
        _call_first(wrap, first_call, "__call__", notice),
        _call_first_in_setting(hook.get_global, hook.set_global, notice),
    ]
    # A `debug_nans` block, as in `jnp.var`, leaves this thread with a hook of None that hides the process's.
    if hook.get_local() is None:
        undos.append(_call_first_in_setting(hook.get_local, hook.set_local, notice))
    return undos


def _hook_cupy(cupy: Any, wrap: Wrap, notice: Notice) -> list[Undo]:
    """Its launches cannot be wrapped, but a kernel is loaded before its first, and a result is allocated."""
    return [
        _call_first(wrap, cupy.cuda.compiler, "_compile_module_with_cache", notice),
        _call_first_in_setting(cupy.cuda.get_allocator, cupy.cuda.set_allocator, notice),
    ]


def _hook_tensorflow(_: Any, wrap: Wrap, notice: Notice) -> list[Undo]:
    eager = sys.modules["tensorflow.python.pywrap_tfe"]
    return [
        _call_first(wrap, eager, "TFE_Py_Execute", notice),
        _call_first(wrap, eager, "TFE_Py_FastPathExecute", notice),
        _call_first(wrap, sys.modules["tensorflow.python.client.session"].BaseSession, "_do_call", notice),
    ]


def _hook_onnx_runtime(runtime: Any, wrap: Wrap, notice: Notice) -> list[Undo]:
    session = runtime.capi.onnxruntime_inference_collection.Session
    return [_call_first(wrap, session, name, notice) for name in list(vars(session)) if name.startswith("run")]


_HOOKS = (
    ("JAX", "jax", _hook_jax),
    ("CuPy", "cupy", _hook_cupy),
    ("TensorFlow", "tensorflow", _hook_tensorflow),
    ("ONNX Runtime", "onnxruntime", _hook_onnx_runtime),
)
