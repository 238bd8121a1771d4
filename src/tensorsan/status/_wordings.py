"""How frameworks and libraries word their failures: from one line of a log to the statuses that it tells of."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from tensorsan.status._libraries import LIBRARIES, RUNTIMES, library_named
from tensorsan.status._model import Status
from tensorsan.status._phrases import MENTIONS, NOTES, PHRASES
from tensorsan.status._table import find, lookup, status_of, tables

_NAME = re.compile(r"(?:(?:cuda|hip)Error|nccl[A-Z]|CU[A-Z]+_|NVRTC_|rocblas_status_|\bSTATUS_)\w+", re.ASCII)
_STATEMENT = re.compile(
    r"""(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))(?:
        (?P<who>cuda[ ]driver|cuda(?:[ ]runtime)?|nvrtc|cublas(?:lt)?|cudnn|cufft|curand|cusolver|cusparse|[nr]ccl
            |tensorrt(?:[ ]plugin)?|hip|rocm|rocblas)
            (?:[ ]8|[ ]initialization[ ]failure[ ]with|[ ]failed[ ]with)?[ ]?(?:error|failure)(?![a-z_])
            (?:[ ]in[ ]\w+(?=:))?
        |(?P<tensorrt>cuda[ ](?:runtime|driver))(?=[ ]\()
        |triton[ ]error[ ]\[(?P<triton>cuda|hip)\]
        |create[ ](?P<handle>cublas)[ ]handle
        |(?-i:(?P<function>cuda|cu|gpu|hip|nccl)[A-Z]\w+)(?:\([^:]{0,300}\))?[ ]failed(?=:[ ][a-z])
    )(?:(?:[ ]code|:[ ]\w+(?=[ ]\(\d+\)))?[ :=(]{0,3}(?P<number>\d{1,5})(?![./]\d|[\w%]))?""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_SPEAKERS = {"cu": "cuda_driver", "gpu": "cuda", "rocm": "hip"}
"""Functions' prefixes and other names that are not their library's."""
_BODY_PART = ("hip ", "Hip ")
"""A pose model's log has a "hip error" too, so there a bare number counts for nothing."""
_NUMBER_AND_WORDS = re.compile(r"[Ee]rror (\d{1,3}): (.*)")
_TENSORRT_CODE = re.compile(
    r"Error Code (\d\d?): (?:(?:[A-Z]\w* ){1,3}\(|Cuda |Internal Error|API Usage|Serialization|Myelin|OutOfMemory)"
    r"|(?:\[TRT\] \[E\]|\[E\] \[TRT\]|\[TensorRT\] ERROR:) (\d\d?|[A-Z]+_[A-Z]+): |\[E\] Error\[(\d\d?)\]: "
)
_SURE_LENGTH = 28
"""A message of the CUDA runtime that is this long needs no "CUDA error" before it."""
_REMINDER = "Search for `"

_ANY_PHRASE = re.compile("|".join(f"({phrase.pattern})" for phrase in PHRASES))

# Where a line's own words begin, after whatever a launcher or a logger has put before them.
_OPENING = re.compile(
    r"(?<![\w.])[\w.]{1,80}(?:Error|Exception): (?!\[rank)|\[ONNXRuntimeError\]|Non-zero status|Assertion `"
    r"|Func?tion name|NCCL WARN|Watchdog caught|Error Code|The engine plan|(?<=\[TRT\] )\[E\] \d+: (?!\[)"
)

CUE_LENGTH = 8
_ENDINGS = "uda|ver|ime|rtc|las|slt|dnn|n 8|fft|and|rse|ccl|rrt|gin|hip|ocm"
"""The last letters of each name by which a library speaks."""
_OTHER_CUES = (
    "s_status|rror cod|or [cuda|or [hip]|re with |untime (|a driver|ccl warn|las hand|[trt] [e|[e] [trt|rt] erro|"
    "] error[|rror 80?|rror 10?|rror 304"
)
"""A question mark stands for any digit."""
_CALLED = (*RUNTIMES, "nccl")
"""The libraries whose messages follow "someFunction() failed: "."""


def cues() -> list[str]:
    """Eight characters, in any case, of each wording that `failures_in` knows. A line without any is never read."""
    statements = [end + word for end in _ENDINGS.split("|") for word in (" error", "error", " failure")]
    others = [cue.replace("?", digit) for cue in _OTHER_CUES.split("|") for digit in "0123456789"]
    names = [
        name for name, status in _names().items() if status.failure and status.library not in ("rocblas", "plugin")
    ]
    phrases = [cue for phrase in PHRASES for cue in phrase.cues.split("|")]
    common = [words for library in _CALLED for words, status in _messages(library).items() if status.meaning]
    after_failed = [f"d: {words}" for words in common]
    middles = [words[len(words) // 2 :] for words in _messages("cuda") if len(words) >= _SURE_LENGTH]
    return sorted({cue[:CUE_LENGTH].lower() for cue in statements + others + names + phrases + after_failed + middles})


def failures_in(line: str) -> list[Status]:
    """A name counts before a message, and that before a number, since old versions of CUDA had other numbers."""
    line = MENTIONS.sub(" ", line)
    statements = list(_STATEMENT.finditer(line))
    # A plugin's names, such as STATUS_FAILURE, are everyone's.
    names = [name for name in _NAME.findall(line) if not name.startswith("STATUS_") or "plugin" in line.lower()]
    found = [status for name in names if (status := _named(name, statements))]
    for statement in reversed(statements):
        library = _speaker(statement)
        # PyTorch says "CUDA error" for cuBLAS and cuSPARSE too.
        if not found or (library == "nccl" and all(status.library != "nccl" for status in found)):
            found += _stated(library, statement, line)
    if not found and all(statement["function"] for statement in statements):
        found += _unattributed(line)
    if (phrase := _ANY_PHRASE.search(line)) and phrase.lastindex:
        status = lookup(*PHRASES[phrase.lastindex - 1].status.split())
        found += [] if any(same_status(each, status) for each in found) else [status]
    if match := _TENSORRT_CODE.search(line):
        code = next(filter(None, match.groups()))
        own = status_of("tensorrt", int(code)) if code.isdigit() else find("tensorrt", code)
        found = [each for each in found if each.library != "tensorrt"] + [own] if own else found
    return [status for status in dict.fromkeys(found) if status.failure]


def own_words(line: str) -> str | None:
    """The line without its rank and its time; None if it only repeats the name of the failure above it."""
    if _REMINDER in line:
        return None
    starts = [
        match.start() for pattern in (_OPENING, _STATEMENT, _NAME, _ANY_PHRASE) if (match := pattern.search(line))
    ]
    starts += [line.lower().find(status.message.lower()) for status in _by_message("cuda", line, _SURE_LENGTH)]
    return " ".join(line[min(starts, default=0) :].split())


def notes_on(line: str) -> Iterator[str]:
    for pattern, note in NOTES.items():
        if match := re.search(pattern, line):
            yield match.expand(note)


def same_status(one: Status, other: Status) -> bool:
    """The runtimes and the driver share their numbers."""
    return one.code == other.code and (one.library == other.library or {one.library, other.library} <= {*RUNTIMES})


def _named(name: str, statements: list[re.Match[str]]) -> Status | None:
    # Both versions of cuDNN have the name, and only a number tells them apart.
    numbered = (find(_speaker(each), int(each["number"])) for each in statements if each["number"])
    return next((status for status in numbered if status and status.name == name), None) or _names().get(name)


def _speaker(statement: re.Match[str]) -> str:
    if statement["triton"]:
        return "hip" if statement["triton"].lower() == "hip" else "cuda_driver"
    who = (statement["who"] or statement["tensorrt"] or statement["handle"] or statement["function"]).lower()
    return library_named(_SPEAKERS.get(who, who))


def _stated(library: str, statement: re.Match[str], line: str) -> list[Status]:
    rest = line[statement.end() :]
    if library == "cuda" and "when calling `" in rest and "cusparse" in rest:
        library = "cusparse"
    if not statement["number"] or statement[0].startswith(_BODY_PART):
        return _by_message(library, rest)
    numbered = status_of(library, int(statement["number"]))
    rest = rest.lstrip(" :('\")").lower()
    worded = [status for status in _by_message(library, rest) if rest.startswith(_words(status))]
    return worded if worded and _words(worded[0]) != _words(numbered) else [numbered]


def _unattributed(line: str) -> list[Status]:
    """A message of the runtime's on a line that names no library: a long one, or one that has its number."""
    match = _NUMBER_AND_WORDS.search(line)
    numbered = [status for status in _by_message("cuda", match[2]) if status.code == int(match[1])] if match else []
    return numbered or _by_message("cuda", line, _SURE_LENGTH)


def _by_message(library: str, text: str, shortest: int = 1) -> list[Status]:
    """The status whose message comes first in the text."""
    text = text.lower()
    found = [
        (text.find(words), -len(words), status.code)
        for words, status in _messages(library).items()
        if len(words) >= shortest and words in text
    ]
    return [status_of(library, min(found)[2])] if found else []


def _words(status: Status) -> str:
    """NCCL's messages have gained and changed their hints over the years."""
    return re.split(r" \(run with| - please", status.message)[0].rstrip(".").lower()


@functools.cache
def _messages(library: str) -> dict[str, Status]:
    statuses = reversed(tables()[library].by_code.values())
    return {_words(status): status for status in statuses if status.message and status.failure}


@functools.cache
def _names() -> dict[str, Status]:
    """Names as libraries print them. Those that cuDNN 9 keeps only as aliases are cuDNN 8's."""
    libraries = reversed([library for library in LIBRARIES if library != "tensorrt"])
    return {status.name: status for library in libraries for status in tables()[library].by_code.values()}
