"""Writing a file so that a reader sees the old content or the new, never a part."""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

Content = str | Iterable[bytes | memoryview]

_ACCESS_LIST = "system.posix_acl_access"
_MOST_LINKS = 40


def write_atomically(path: Path, content: Content) -> None:
    """A file that is replaced keeps its permissions. Whether it may be replaced is for `outputs` to say."""
    with drafted(path, content):
        pass


@contextmanager
def drafted(path: Path, content: Content) -> Iterator[None]:
    """Write the content beside `path`, and put it in place if the block ends without an error."""
    chunks = [content.encode()] if isinstance(content, str) else content
    if is_stream(path):
        # Opening /dev/stdout anew would truncate the file that it is redirected to.
        number = descriptor_named(path)
        with open(path if number is None else os.dup(number), "wb") as stream:
            stream.writelines(chunks)
        yield
        return
    target = Path(os.path.realpath(path))
    draft, replaces = _draft_beside(target), target.exists()
    try:
        with open(draft, "xb", opener=owner_only if replaces else None) as file:
            if replaces:
                _copy_permissions(target, file.fileno())
            file.writelines(chunks)
        yield
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def owner_only(path: str, flags: int) -> int:
    """An opener for `open`, whose new files nobody else can read."""
    return os.open(path, flags, 0o600)


def ensure_writable(path: Path) -> None:
    """Raise the OSError that `write_atomically` would meet, and leave what is at `path` as it is."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(path.stat().st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if descriptor_named(path) is None and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    if not is_stream(path):
        draft = _draft_beside(Path(os.path.realpath(path)))
        draft.touch()
        draft.unlink()


def is_stream(path: Path) -> bool:
    """A rename would replace /dev/stdout or a pipe instead of writing to it."""
    return path.exists() and (not path.is_file() or descriptor_named(path) is not None)


def descriptor_named(path: Path) -> int | None:
    """The open descriptor that a path such as /dev/stdout or /dev/fd/3 stands for."""
    for _ in range(_MOST_LINKS):
        place = os.path.join(os.path.realpath(path.parent), path.name)
        if named := re.fullmatch(rf"(?:/dev|/proc/{os.getpid()})/fd/(\d+)", place):
            return int(named[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _copy_permissions(source: Path, descriptor: int) -> None:
    """As far as the user's rights and the file system allow. What is refused leaves the file more private."""
    old = source.stat()
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))
    same_group = os.fstat(descriptor).st_gid == old.st_gid
    with suppress(OSError):
        os.fchmod(descriptor, old.st_mode & (0o777 if same_group else 0o707))


def _draft_beside(target: Path) -> Path:
    # Not tempfile's: its files are readable by their owner alone, whatever the umask says.
    return target.with_name(f".tensorsan-{os.urandom(8).hex()}.tmp")
