"""What lies beside a checkpoint's files, on the disk or inside an archive."""

from __future__ import annotations

import os
from collections.abc import Mapping

from tensorsan._files.regions import Region


class Folders:
    """Those on the disk."""

    def has(self, path: str) -> bool:
        return os.path.lexists(path)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def names_in(self, folder: str) -> list[str]:
        return os.listdir(folder or ".")

    def head(self, path: str, size: int) -> bytes:
        with open(path, "rb") as file:
            return file.read(size)


class ArchiveFolders(Folders):
    """Takes the data of each member by an absolute path, which is never looked up on the disk. A link has no data."""

    def __init__(self, members: Mapping[str, Region | None]) -> None:
        self._members = members
        self._names: dict[str, list[str]] = {}
        for path in members:
            is_new = True
            while is_new and path != "/":
                path, name = os.path.split(path)
                is_new = path not in self._names
                self._names.setdefault(path, []).append(name)

    def has(self, path: str) -> bool:
        return path in self._members or path in self._names

    def is_file(self, path: str) -> bool:
        return self._members.get(path) is not None

    def is_folder(self, path: str) -> bool:
        return path in self._names

    def names_in(self, folder: str) -> list[str]:
        return self._names.get(folder, [])

    def head(self, path: str, size: int) -> bytes:
        data = self._members[path]
        return b"" if data is None else data.head(size)
