"""The `tensorsan` command."""

import errno
import sys
from typing import NoReturn

from tensorsan._cli.exit_status import UNCHECKED
from tensorsan._errors import TensorsanError
from tensorsan._invocation import as_command
from tensorsan._render import printable
from tensorsan._streams import print_to_stderr, protect_standard_streams, stdout_error


def main() -> None:
    protect_standard_streams()
    try:
        _run_command()
    except SystemExit as ended:
        _exit(ended.code)
    except TensorsanError as error:
        print_to_stderr(f"tensorsan: {printable(str(error))}")
        _exit(UNCHECKED)
    except KeyboardInterrupt:
        _exit(130)


@as_command()
def _run_command() -> None:
    command, *words = sys.argv[1:] or [""]
    # With no option there is nothing to parse, and loading Typer takes longer than scanning a gigabyte.
    if command == "scan" and words and not any(word.startswith("-") for word in words):
        from tensorsan._cli.scanning import scan_and_print

        sys.exit(scan_and_print(words))
    from tensorsan._cli.app import dispatch

    dispatch()


def _exit(status: int | str | None) -> NoReturn:
    # Whoever closed stdout, or stopped reading it, does not want the text. On a full disk it is lost.
    if (error := stdout_error()) and error.errno not in (errno.EPIPE, errno.EBADF):
        print_to_stderr(f"tensorsan: cannot write to standard output: {error.strerror}")
        status = status or UNCHECKED
    sys.exit(status)
