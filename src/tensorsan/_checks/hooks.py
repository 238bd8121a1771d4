"""Lets a source explain an array that failed a check."""

from collections.abc import Callable

Hook = Callable[[object, str], None]

hooks: list[Hook] = []


def on_failure(hook: Hook) -> Callable[[], None]:
    """Call `hook(array, path)` for each array with a NaN or an Inf, before its check raises.

    The hook may raise an error that says more. It is not called when the mode only logs, nor for a deferred check,
    whose array may have changed. Returns a function that removes the hook.
    """
    hooks.append(hook)
    return lambda: hooks.remove(hook)
