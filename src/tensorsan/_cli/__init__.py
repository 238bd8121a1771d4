"""The `tensorsan` command."""

import io
import sys

from tensorsan._cli.exit_status import UNCHECKED
from tensorsan._errors import TensorsanError
from tensorsan._render import printable


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    command, *words = sys.argv[1:] or [""]
    try:
        # With no option there is nothing to parse, and loading Typer takes longer than scanning a gigabyte.
        if command == "scan" and words and not any(word.startswith("-") for word in words):
            from tensorsan._cli.scanning import scan_and_print

            sys.exit(scan_and_print(words))
        from tensorsan._cli.app import dispatch

        dispatch()
    except TensorsanError as error:
        print(f"tensorsan: {printable(str(error))}", file=sys.stderr)
        sys.exit(UNCHECKED)
    except KeyboardInterrupt:
        sys.exit(130)
