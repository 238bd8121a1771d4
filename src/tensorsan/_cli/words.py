"""Finding a command's output files among its words. The parser cannot do that, as it gives up at the first bad one."""

import itertools
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path


def outputs_and_others(
    words: Sequence[str], takes_value: Mapping[str, bool], outputs: Collection[str], *, runs_a_program: bool
) -> tuple[dict[str, Path], list[str]]:
    """The file that each of the options `outputs` names, and every other word that may name a file.

    `takes_value` has all options of the command. The words after a program's name are that program's.
    """
    found: dict[str, Path] = {}
    others: list[str] = []
    rest, after_unknown = iter(words), False
    for word in rest:
        option, equals, value = word.partition("=")
        if word == "--":
            break
        if word == "--help":
            return {}, []
        if takes_value.get(option):
            for given in [value] if equals else itertools.islice(rest, 1):
                if option in outputs:
                    found[option] = Path(given)
                elif option == "--inputs":
                    others.append(given)
        elif not word.startswith("-"):
            others.append(word)
            # After an unknown option, a word that cannot be run is probably its value.
            if runs_a_program and (not after_unknown or os.path.exists(word) or shutil.which(word)):
                if not word.lower().endswith(".onnx") or "-m" in words[: words.index(word)]:
                    break
                runs_a_program = False
        flags = [word] if word.startswith("--") else [f"-{letter}" for letter in word[1:]]
        after_unknown = word.startswith("-") and not equals and not all(flag in takes_value for flag in flags)
    for word in rest:
        # Such as --config=FILE, or the script of `sh -c`.
        others += word, word.partition("=")[2], *word.split()
    return found, [os.path.expanduser(word) for word in others if word]
