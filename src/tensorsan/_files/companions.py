"""Tells the logs, images and tokenizers that lie beside weights from files that may hold weights."""

from __future__ import annotations

import codecs
import re

from tensorsan._files import names

SMALLEST_BYTES = 16
"""No file of fewer bytes has room for a header and a tensor."""

_SIGNATURES = {
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|BM.{4}\0{4}|v/1\x01|\0\0\x01\0.\0|.{4}jP  |%PDF-",
    "sound or video": rb"RIFF.{4}(WAVE|WEBP|AVI )|.{4}ftyp|\x1aE\xdf\xa3|OggS|fLaC|ID3[\x02-\x04]|MThd",
    "a font": rb"wOF[F2]|OTTO\0|\0\x01\0\0\0.{7}[A-Za-z][ -~]{3}",
    "a table": rb"PAR1|ARROW1|SQLite format 3\0|MMIDIDX\0",
    "TensorBoard's events": rb".{4}\0{4}.{4,24}brain\.Event:",
    "a log of Weights & Biases": rb":W&B",
    # The first piece of the vocabulary: its text, and then its score.
    "a SentencePiece tokenizer": rb"\n[\x08-\x7f]\n[\x01-\x40][^\0]{1,64}\x15.{4}[\x18\n]",
    "compiled Python": rb"[^\0][\x0d-\x0f]\r\n[\0-\x03]\0\0\0",
    "a file manager's or an editor's notes": rb"\0\x05\x16\x07|\0\0\0\x01Bud1|b0VIM |crc\0|\xd0\xcf\x11\xe0",
}
_PATTERNS = {what: re.compile(signature, re.DOTALL) for what, signature in _SIGNATURES.items()}
# Logs have bells, backspaces and escapes. One byte in ten of a tensor's is one of the other control characters.
_CONTROL = re.compile(rb"[\0-\x06\x0e-\x1a\x1c-\x1f\x7f\xff]")
_BYTES_PER_CONTROL = 100


def kind_of(head: bytes) -> str | None:
    """Name what a binary file is, if its first bytes show that it is no checkpoint."""
    return next((what for what, pattern in _PATTERNS.items() if pattern.match(head)), None)


def is_text(head: bytes, tail: bytes = b"", path: str = "") -> bool:
    """Whether both ends of a file are text, in any encoding."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _looks_like_text(head.decode("utf-16", "ignore").encode())
    # A log that two processes wrote has runs of zeros.
    if names.is_text(path):
        head, tail = head.replace(b"\0", b""), tail.replace(b"\0", b"")
    return _looks_like_text(head) and _looks_like_text(tail)


def _looks_like_text(sample: bytes) -> bool:
    if len(_CONTROL.findall(sample)) * _BYTES_PER_CONTROL > len(sample) or b"\x93NUMPY" in sample:
        return False
    # Either end of the sample may cut a character in two.
    is_utf8 = "\ufffd" not in sample.decode(errors="replace")[3:-1]
    return is_utf8 or b"\n" in sample


def may_hold_weights(head: bytes, tail: bytes, path: str) -> bool:
    """Any binary file may, unless it is known to be something else."""
    known = kind_of(head) or names.is_binary_companion(path) or is_text(head, tail, path)
    return len(head) >= SMALLEST_BYTES and not known
