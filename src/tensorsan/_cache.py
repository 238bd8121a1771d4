"""Where compiled code is kept between runs."""

import os
from pathlib import Path


def cache_directory() -> Path:
    if chosen := os.environ.get("TENSORSAN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tensorsan")
