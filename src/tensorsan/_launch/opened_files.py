"""Lists the files that a command writes, also from C, as HDF5 and SQLite do."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

_VARIABLE = "_TENSORSAN_OPENED_FILES"


class OpenedFiles:
    """native/file_watch.cpp writes the list."""

    def __init__(self, folder: str) -> None:
        self._list = Path(folder, "opened")
        self._list.touch()
        self._began = self._list.stat().st_mtime
        self.environment: dict[str, str] = {}
        if library := importlib.util.find_spec("tensorsan._launch._file_watch"):  # it is built for Linux alone
            # LD_PRELOAD cannot hold a space or a colon, which the package's own path may have.
            link = Path(folder, "file_watch.so")
            link.symlink_to(str(library.origin))
            preloaded = f"{os.environ.get('LD_PRELOAD', '')} {link}".strip()
            self.environment = {"LD_PRELOAD": preloaded, _VARIABLE: str(self._list)}

    def written_parts(self) -> dict[str, int]:
        """The path of each file that has changed, with the position from which it was written."""
        starts: dict[str, int] = {}
        for entry in self._list.read_bytes().split(b"\0")[:-1]:
            start, _, path = os.fsdecode(entry).partition(" ")
            starts[path] = min(int(start), starts.get(path, int(start)))
        # The library safetensors renames a temporary file with a system call that no preloaded code sees.
        for folder in {Path(path).parent for path in starts if not os.path.exists(path)}:
            starts |= {str(path): 0 for path in sorted(folder.glob("*.safetensors"))}
        return {path: start for path, start in starts.items() if self._has_changed(path)}

    def _has_changed(self, path: str) -> bool:
        """SQLite opens a file for writing even to read it. The margin is for file systems that round times down."""
        try:
            return os.stat(path).st_mtime >= self._began - 2
        except OSError:  # the run has removed it
            return False
