"""Writing a file so that a reader sees the old content or the new, never a part."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: Path, content: str | Iterable[bytes | memoryview]) -> None:
    chunks = [content.encode()] if isinstance(content, str) else content
    if _is_stream(path):
        _write(path, chunks)
        return
    target = path.resolve()
    draft = _draft_beside(target)
    try:
        _write(draft, chunks)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def ensure_writable(path: Path) -> None:
    """Raise the OSError that `write_atomically` would meet, and leave what is at `path` as it is."""
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    if not _is_stream(path):
        draft = _draft_beside(path.resolve())
        draft.touch()
        draft.unlink()


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    with path.open("wb") as file:
        file.writelines(chunks)


def _is_stream(path: Path) -> bool:
    """A rename would replace /dev/stdout or a pipe instead of writing to it."""
    return path.exists() and not path.is_file()


def _draft_beside(target: Path) -> Path:
    # Not tempfile's: its files are readable by their owner alone, whatever the umask says.
    return target.with_name(f".tensorsan-{os.urandom(8).hex()}.tmp")
