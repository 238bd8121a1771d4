"""Checks of arrays: `check`, `checked`, `flush`, `Mode` and `describe`, each in a module of its own."""

from tensorsan._checks.hooks import on_failure

__all__ = ["on_failure"]
