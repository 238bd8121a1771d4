"""Keeps a watched call of a jitted function in JAX's C++ dispatch. It is a part of `private.py`."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from tensorsan._frontends.jax.private import core, pjit, unobserved


class JitWatcher(NamedTuple):
    rewrite: Callable[[Mapping[str, Any]], tuple[Mapping[str, Any], Any]]
    """Gives the parameters of the `jit` that runs in place of one with these, and a note. It may have more results."""
    ran: Callable[[Mapping[str, Any], Any, Sequence[Any], Sequence[Any]], None]
    """It is told the original parameters, that note, the operands and all results."""


def forget_twins() -> None:
    """Have each jitted function rewritten again at its next call. One that stays the same is not compiled again."""
    _twins_trace[0] = core.EvalTrace()


def with_shortcut(make: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the constructor of the C++ object that `jax.jit` returns."""

    def make_jitted(name: str, function: Any, on_miss: Any, *rest: Any, **more: Any) -> Any:
        if not getattr(on_miss, "__qualname__", "").startswith("_cpp_pjit."):
            return make(name, function, on_miss, *rest, **more)
        shortcut = _Shortcut(on_miss, lambda on_twins_miss: make(name, function, on_twins_miss, *rest, **more))
        jitted = make(name, function, shortcut, *rest, **more)
        shortcut.jitted = weakref.ref(jitted)
        return jitted

    return make_jitted


@jax.tree_util.register_static
class _Variant:
    """Comes back with the results of a compiled function, and so tells which of its traces has run."""

    def __init__(self, params: Mapping[str, Any], note: Any, out_tree: Any) -> None:
        self.params, self.note, self.out_tree, self.count = params, note, out_tree, out_tree.num_leaves


class _Shortcut:
    """What C++ calls for a jitted function when it has no executable for the arguments and the current trace.

    Under an interceptor it never has, and JAX's Python takes 20 microseconds for each array. So the call goes to a
    twin, which is rewritten and stays in C++. The two share one cache, in which `_twins_trace` keeps them apart.
    """

    jitted: Callable[[], Any]

    def __init__(self, on_miss: Callable[..., Any], make_twin: Callable[[Any], Any]) -> None:
        self._on_miss, self._make_twin = on_miss, make_twin
        self._twin = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace = core.trace_ctx.trace
        if not ((watcher := getattr(trace, "jit_watcher", None)) and (jitted := self.jitted())):
            return self._on_miss(*args, **kwargs)
        info = jitted._jit_info
        # A strong reference would keep the function's closure alive until the next collection.
        twin = self._twin = self._twin or self._make_twin(_weakly(self._miss, watcher.rewrite))
        with core.set_current_trace(_twins_trace[0]):
            variant, results = twin(*args, **kwargs)
        if variant is None:
            return self._on_miss(*args, **kwargs)
        static = info.static_argnums, info.static_argnames
        registry = pjit.tree_util.tracing_registry
        _, operands = pjit.jax_jit.parse_arguments(args, tuple(kwargs.values()), tuple(kwargs), *static, registry)
        with unobserved():
            watcher.ran(variant.params, variant.note, operands, results)
        return variant.out_tree.unflatten(results[: variant.count]), None, False

    def __reduce__(self) -> tuple[Any, ...]:
        """A jitted function that is copied or pickled is a plain one."""
        return operator.getitem, ((self._on_miss,), 0)

    def _miss(self, rewrite: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
        """It gives no variant, and runs nothing, for a function that the interceptor has to see before it runs."""
        jitted = self.jitted()
        with unobserved():
            traced, operands = pjit._infer_params(jitted._fun, jitted._jit_info, args, kwargs)
            function = traced.params["jaxpr"]
            if traced.consts or function.effects or getattr(function, "jaxpr", function).is_high:
                return (None, None), None, False
            params, note = rewrite(traced.params)
            variant = _Variant(traced.params, note, traced.out_tree)
            tree = jax.tree.structure((variant, [0] * len(params["out_shardings"])))
            rewritten = traced._replace(params=params, out_tree=tree)
            answer, results, _, operands, function, executable, *rest = pjit._run_python_pjit(
                rewritten, operands, jitted._fun, args, kwargs
            )
        fast = pjit._get_fastpath_data(executable, tree, operands, results, function.effects, function.consts, *rest)
        return answer, fast, pjit._need_to_rebuild_with_fdo(rest[0])


def _weakly(method: Callable[..., Any], first: Any) -> Callable[..., Any]:
    reference: Any = weakref.WeakMethod(method)
    return lambda *args, **kwargs: reference()(first, *args, **kwargs)


_twins_trace = [core.EvalTrace()]
