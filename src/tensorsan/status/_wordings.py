"""How frameworks and libraries word their failures: from one line of a log to the statuses that it tells of."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from tensorsan.status._libraries import LIBRARIES, library_named
from tensorsan.status._model import Status
from tensorsan.status._table import find, lookup, status_of, tables

_NAME = re.compile(r"(?:(?:cuda|hip)Error|nccl[A-Z]|CU[A-Z]+_|NVRTC_|rocblas_status_|\bSTATUS_)\w+", re.ASCII)
_STATEMENT = re.compile(
    r"""(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))(?:
        (?P<who>cuda[ ]driver|cuda(?:[ ]runtime)?|nvrtc|cublas(?:lt)?|cudnn|cufft|curand|cusolver|cusparse|[nr]ccl
            |tensorrt(?:[ ]plugin)?|hip|rocblas)
            (?:[ ]8|[ ]initialization[ ]failure[ ]with)?[ ]?(?:error|failure)(?![a-z_])(?:[ ]in[ ]\w+(?=:))?
        |(?P<tensorrt>cuda[ ](?:runtime|driver))(?=[ ]\()
        |triton[ ]error[ ]\[(?P<triton>cuda|hip)\]
    )(?:(?:[ ]code|:[ ]\w+(?=[ ]\(\d+\)))?[ :=(]{0,3}(?P<number>\d{1,5})(?!\.\d|\w))?""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_NUMBER_AND_WORDS = re.compile(r"[Ee]rror (\d{1,3}): (.*)")
_TENSORRT_CODE = re.compile(r"Error Code (\d\d?): [A-Z]")
_SURE_LENGTH = 28
"""A message of the CUDA runtime that is this long needs no "CUDA error" before it."""
_REMINDER = "Search for `"

# Failures that are worded with no name, number or message of the library's.
_PHRASES = (
    (r"CUDA out of memory|cudaMalloc\w* failed: out of memory", "cuda", "cudaErrorMemoryAllocation"),
    (r"HIP out of memory", "hip", "hipErrorOutOfMemory"),
    (r"MemoryError: Out of memory allocating", "cuda", "cudaErrorMemoryAllocation"),
    (r"Out of memory while trying to allocate", "cuda", "cudaErrorMemoryAllocation"),
    (r"Allocator \(GPU_\w+\) ran out of memory", "cuda", "cudaErrorMemoryAllocation"),
    (r"Failed to allocate memory for requested buffer", "cuda", "cudaErrorMemoryAllocation"),
    (r"Error Code \d+: OutOfMemory", "cuda", "cudaErrorMemoryAllocation"),
    (r"(?<=\] )Assertion `", "cuda", "cudaErrorAssert"),
    (r"Device-side assertion `", "hip", "hipErrorAssert"),
    (r"CUDA unknown error", "cuda", "cudaErrorUnknown"),
    (r"No CUDA GPUs are available", "cuda", "cudaErrorNoDevice"),
    (r"no NVIDIA driver on your system|NVIDIA driver on your system is too old", "cuda", "cudaErrorInsufficientDriver"),
    (r"re-initialize CUDA in forked subprocess", "cuda", "cudaErrorInitializationError"),
    (r"WorkNCCL\(SeqNum.* before timing out", "nccl", "ncclTimeout"),
    (r"Duplicate GPU detected", "nccl", "ncclInvalidUsage"),
    (r"has_(?:NaN|Inf|denorm) 1", "rocblas", "rocblas_status_check_numerics_fail"),
)
_ANY_PHRASE = re.compile("|".join(f"({pattern})" for pattern, _, _ in _PHRASES))

# What else a line gives away.
_NOTES = {
    r"Assertion `(?:srcIndex < srcSelectDimSize|ind >=0 && ind < ind_dim_size)":
        "An index is outside an embedding's table, or outside the tensor in an index_select or a gather.",
    r"Assertion `(?:t|cur_target) >= 0 && (?:t|cur_target) < n_classes":
        "A label is negative, or not below the number of classes.",
    r"Assertion `idx_dim >= 0 && idx_dim < index_size": "An index of a gather, a scatter or a one_hot is out of range.",
    r"Assertion `-sizes\[i\] <= index": "An index in tensor[indices] is out of range.",
    r"Assertion `(input|target)_val >= zero": r"The \1 of binary_cross_entropy is NaN or outside 0 to 1.",
    r"Assertion `probability tensor contains":
        "The probabilities to sample from hold a NaN, an Inf or a negative value; `tensorsan run` finds its origin.",
    r"Assertion `index out of bounds: ([^`]+)`":
        r"An index in compiled code breaks \1; `tensorsan run --eager --sync` finds the op.",
    r"running (\w+) node\. Name:'([^']*)'": r"ONNX Runtime was running the \1 node '\2'.",
    r"Failed to allocate memory for requested buffer": "ONNX Runtime says the same when the host's memory runs out.",
    r"WorkNCCL\(SeqNum=\d+, OpType=(\w+)": r"PyTorch's watchdog gave up waiting for \1.",
    r"name:\s*(\w+) :- Input :\s*has_NaN (?:1|.*has_Inf 1)": r"\1 was given a NaN or an Inf.",
    r"name:\s*(\w+) :- Output :\s*has_NaN (?:1|.*has_Inf 1)": r"\1 returned a NaN or an Inf.",
    r"name:\s*(\w+) :- \w+ :\s*has_NaN 0.*has_Inf 0": r"\1 met subnormals, but no NaN or Inf.",
}  # fmt: skip
# Where a line's own words begin, after whatever a launcher or a logger has put before them.
_OPENING = re.compile(
    r"(?<![\w.])[\w.]{1,80}(?:Error|Exception): (?!\[rank)|\[ONNXRuntimeError\]|Non-zero status|Assertion `"
    r"|Func?tion name|NCCL WARN|Watchdog caught|Error Code"
)

CUE_LENGTH = 8
_ENDINGS = "uda|ver|ime|rtc|las|slt|dnn|n 8|fft|and|rse|ccl|rrt|gin|hip"
"""The last letters of each name by which a library speaks."""
_OTHER_CUES = (
    "s_status|rror cod|or [cuda|or [hip]|re with |untime (|a driver|l(seqnum|ccl warn|cate gpu|of memor|"
    "ry for r|gal memo|] assert|side ass|as_nan 1|as_inf 1|denorm 1|el image|-capable|gpus are|n forked|a unknow|"
    "rror 80?|rror 10?|rror 304"
)
"""A question mark stands for any digit."""


def cues() -> list[str]:
    """Eight characters, in any case, of each wording that `failures_in` knows. A line without any is never read."""
    statements = [end + word for end in _ENDINGS.split("|") for word in (" error", "error", " failure")]
    others = [cue.replace("?", digit) for cue in _OTHER_CUES.split("|") for digit in "0123456789"]
    names = [
        name for name, status in _names().items() if status.failure and status.library not in ("rocblas", "plugin")
    ]
    return sorted({cue[:CUE_LENGTH].lower() for cue in statements + others + names})


def failures_in(line: str) -> list[Status]:
    """A name counts before a message, and that before a number, since old versions of CUDA had other numbers."""
    statements = list(_STATEMENT.finditer(line))
    found = [status for name in _NAME.findall(line) if (status := _named(name, statements))]
    for statement in reversed(statements):
        library = _speaker(statement)
        # PyTorch says "CUDA error" for cuBLAS and cuSPARSE too.
        if not found or (library == "nccl" and all(status.library != "nccl" for status in found)):
            found += _stated(library, statement, line)
    if not found and not statements:
        found += _unattributed(line)
    if (phrase := _ANY_PHRASE.search(line)) and phrase.lastindex:
        status = lookup(*_PHRASES[phrase.lastindex - 1][1:])
        found += [status] if all(each.code != status.code for each in found) else []
    found += [status_of("tensorrt", int(code)) for code in _TENSORRT_CODE.findall(line)[:1]]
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
    for pattern, note in _NOTES.items():
        if match := re.search(pattern, line):
            yield match.expand(note)


def _named(name: str, statements: list[re.Match[str]]) -> Status | None:
    # Both versions of cuDNN have the name, and only a number tells them apart.
    numbered = (find(_speaker(each), int(each["number"])) for each in statements if each["number"])
    return next((status for status in numbered if status and status.name == name), None) or _names().get(name)


def _speaker(statement: re.Match[str]) -> str:
    if statement["triton"]:
        return "hip" if statement["triton"].lower() == "hip" else "cuda_driver"
    return library_named(statement["who"] or statement["tensorrt"])


def _stated(library: str, statement: re.Match[str], line: str) -> list[Status]:
    rest = line[statement.end() :]
    if library == "cuda" and "when calling `" in rest and "cusparse" in rest:
        library = "cusparse"
    if not statement["number"]:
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
