"""Finding passwords, tokens and keys in a text, by their look or by the name that they are given."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Literal

REDACTED = "REDACTED"
"""One plain word, so that a command, a URL or a line of Python stays well-formed."""

Span = tuple[int, int]
Meaning = Literal["password", "token", "key"]
"""What a name says of its value. A token may be a count or a word, and most keys are a dictionary's."""

# What issuers put in front of their tokens, each with what follows it.
_ISSUED = {
    "hf_": r"(?!(?:[A-Z][a-z]{2,})+\b)[A-Za-z0-9]{20,}",  # but not a name such as hf_AutoModelForCausalLm
    "api_org_": r"[A-Za-z0-9]{20,}",
    "sk-": r"(?=[\w-]{0,40}?[A-Za-z0-9]{16})[\w-]+",
    "sk_": r"(?:live|test)_\w{16,}",
    "gh": r"[pousr]_[A-Za-z0-9]{20,}",
    "github_pat_": r"\w{20,}",
    "glpat-": r"[\w-]{16,}",
    "xox": r"[a-z]-[\w-]{10,}",
    "AKIA": r"[A-Z0-9]{16}\b",
    "ASIA": r"[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{30,}",
    "ya29.": r"[\w.-]{20,}",
    "eyJ": r"[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*",
    "wandb_v1_": r"\w{20,}",
    "pypi-Ag": r"[\w-]{20,}",
    "nvapi-": r"[\w-]{20,}",
    "dapi": r"[0-9a-f]{32}",
    "gsk_": r"[A-Za-z0-9]{20,}",
    "-----BEGIN ": r"[A-Z ]{0,30}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]+-----|\Z)",
}
# A path that was normalised has one slash after the scheme. Digits and then a slash are a port.
_URL_LOGIN = (
    r":(?<=\w:)//?(?P<user>[^\s/:@'\"`]{0,256}+(?:@[\w.-]{1,100}+(?=:[^\s/@]{1,256}+@))?)"  # it may be an email address
    r"(?::(?!\d+/)(?P<password>(?:'\"'\"'|(?!:/)[^\s'\"`])+?))?@(?![^\s/'\"@]*@)"  # '"'"' is a quote, for a shell
)
_URL_PARAMETER = r"[?&;](?P<name>[\w.-]{1,64}+)=(?P<value>[^\s&;#'\"`]+?)(?=[:,.)]?(?:[\s&;#'\"`]|\Z))"
_WEBHOOK = r"(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks|api\.telegram\.org)/([\w:/-]+)"
# A value without quotes. It ends before punctuation that closes it, and before the next NAME= of a list.
_BARE = r"(?:(?![,;&|](?:\s|\Z)|[;&][\w.-]{1,64}=)[^\s'\"`])++"
_ENCODED = r"(?=[\w.~+/-]{0,64}?(?:\d|[a-z][A-Z]|_[A-Z]))([\w.~+/-]{8,}=*)"
# Credentials in HTTP's headers and in its clients' options, each after a cue that saves searching most texts.
_CREDENTIALS = (
    ("bearer", rf"\b[Bb]earer +{_ENCODED}"),
    ("basic ", rf"\bBasic +{_ENCODED}"),
    ("token ", rf"\bToken +{_ENCODED}"),
    ("authorization", r"(?i:authorization)[\"']?\s?[:=]\s?[\"']?[A-Za-z]+ +([^\s'\"`{$]+)"),
    ("-u", rf"(?<![\w-])(?:-u|--user|--proxy-user)[ =]['\"]?[\w.@-]{{1,64}}:(?!\d+\b)({_BARE})"),
    ("auth", r"(?i:auth) ?=? ?\((?:\"[^\"]*\"|'[^']*'|[\w.]+), ?[\"']([^\"']+)"),
    ("mysql", rf"\bmysql\w*(?: [^\s|;&]+){{0,8}}? -p({_BARE})"),
    ("@", r"(?<![^\s='\"])[\w.-]{1,64}+:([^\s/@'\"`]{1,256}+)@(?:tcp\(|[\w.-]{1,256}+:\d{2,5}\b)"),
    (" -p ", rf"(?:\blogin(?: [^\s|;&]+){{0,6}}?|\bsshpass) -p ['\"]?({_BARE})"),
)

# An option, or any name that a value may follow.
_NAME = re.compile(
    r"(?<![\w.-])(?:-[\w.-]{1,100}+|login(?= )|[\w.-]{1,100}+(?= *+[=:(\\\"'])|[a-zA-Z]{1,50}+[._][\w.]{1,50}+(?= \w))"
)
_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_PASSWORDS = ("password", "passwd", "passphrase", "secret", "credential", "cookie", "authorization", "webhook")
_SECRET_KEYS = (
    r"(?:api|access|secret|private|licen[cs]e|auth|account|app|client|encryption|signing|subscription|service|session"
    r"|master|wandb|openai|comet|hf|aws)keys?$"
)
_OF_THE_VOCABULARY = (
    r"pad|padding|eos|eot|eod|bos|sos|unk|sep|cls|mask|special|start|end|stop|next|last|first|new|max|min|num|per|image"
    r"|video|audio|class|prefix|suffix|placeholder|initializer|instance|blank|register|think|added"
)
_ABOUT_IT = r"file|path|dir|name|id|len|length|size|type|env|var|stdin|url|prompt|provider"

_LITERAL = r"""[bru]?(?P<quote>\\?["'])(?P<value>(?:(?!(?P=quote))(?:\\.|[^\\\n]))*+)"""
_SHELL_WORD = rf"""(?P<value>(?:'[^']*+'|"[^"]*+"|{_BARE})++)"""
_ASSIGNED_LITERAL = rf"""(?:\\?["']\]?)?(?:: ?[\w| \[\]]{{1,20}}?(?= ?=))? *(?:=|:|\(|:=) *{_LITERAL}"""
_LISTED_LITERAL = rf"""["'], *(?:default ?= ?)?{_LITERAL}"""
_UNLIKE_A_WORD = r"(?=\S{8})(?=\S{0,64}?(?:\d|[a-z_][A-Z]))"
_SHORTEST_RANDOM = 24
_LONGEST_KEY = 300
_RANDOM_WORD = re.compile(rf"(?<![^\s='\"`])[A-Za-z0-9+/]{{{_SHORTEST_RANDOM},128}}+=*(?![^\s'\"`,;)])")


def marked_by_look(text: str) -> Iterator[Span]:
    """The secrets that need no name: an issuer's tokens and a URL's login. It is quick over megabytes of names."""
    for prefix, rest in _ISSUED.items():
        if prefix in text:
            start = re.escape(prefix)
            yield from (match.span() for match in re.finditer(f"{start}(?<![A-Za-z0-9]{start}){rest}", text))
    if ":/" not in text:
        return
    for match in re.finditer(_URL_LOGIN, text):
        if match["password"] and not _is_no_value(match["password"]):
            yield match.span("password")
        is_web = text.endswith(("http", "https"), 0, match.start())
        if (is_web and not match["password"] and not _is_no_value(match["user"])) or _is_keylike(match["user"]):
            yield match.span("user")
    for match in re.finditer(_URL_PARAMETER, text):
        name = match["name"].lower()
        if name.endswith(("sig", "signature")) or name in ("key", "code") or is_secret(name, match["value"]):
            yield match.span("value")
    yield from (match.span(1) for match in re.finditer(_WEBHOOK, text))


def marked_in_prose(text: str, *, is_python: bool = False) -> Iterator[Span]:
    """All secrets in a command, a message or a line of source. In Python only strings and comments can hold one."""
    yield from marked_by_look(text)
    for match in _RANDOM_WORD.finditer(text):
        if _is_random(match[0]) and (not is_python or _is_in_string_or_comment(text, match.start())):
            yield match.span()
    lowered = text.lower()
    for cue, pattern in _CREDENTIALS:
        if cue in lowered:
            yield from (match.span(1) for match in re.finditer(pattern, text))
    done = 0
    for name in _NAME.finditer(text):
        if name.start() >= done and meaning_of(name[0]) and (span := _value_after(name, is_python)):
            done = span[1]
            yield span


def _value_after(name: re.Match[str], is_python: bool) -> Span | None:
    # Most keys hold no secret, and a line with many of them must not be read to its end for each.
    end = name.end() + _LONGEST_KEY if meaning_of(name[0]) == "key" else len(name.string)
    for pattern in _ways_to_give_a_value(name, is_python):
        if match := re.compile(pattern).match(name.string, name.end(), end):
            return match.span("value") if is_secret(name[0], match["value"].strip("'\"")) else None
    return None


def _ways_to_give_a_value(name: re.Match[str], is_python: bool) -> Iterator[str]:
    """Patterns for what follows the name, the most specific first."""
    text, start, is_option = name.string, name.start(), name[0].startswith("-")
    if is_option or name[0].isupper():
        yield _LISTED_LITERAL
    if text[start - 1 : start] == "'":
        # How a shell quotes a whole NAME=VALUE that has a space or a special character in it.
        yield r"""=(?P<value>(?:'"'"'|[^'\n])++)'(?![\w"])"""
    if is_python and not _is_in_string_or_comment(text, start):
        yield _ASSIGNED_LITERAL
        return
    if is_option or name[0] == "login":
        yield rf"(?:=| +(?!-)){_SHELL_WORD}"
    yield _ASSIGNED_LITERAL
    yield rf"=(?!=)(?P<value>{_BARE})"
    # In a sentence, a plain word or a number after a colon is seldom the value.
    yield rf"(?:: +| += +){'' if meaning_of(name[0]) == 'password' else _UNLIKE_A_WORD}(?P<value>{_BARE})"
    # A setting and its value as two words, as in `--opts WANDB.API_KEY X`. A file's name is no setting.
    if not is_option and "_" in name[0] and not _is_no_value(name[0]):
        yield rf" {_UNLIKE_A_WORD}(?P<value>{_BARE})"


def _is_in_string_or_comment(line: str, place: int) -> bool:
    outside_strings = re.sub(r""""[^"]*"|'[^']*'""", "", line[max(0, place - 1000) : place])
    return any(mark in outside_strings for mark in "\"'#")


def is_secret(name: str, value: str) -> bool:
    """Whether the value of an option, a variable or a key of this name is a secret."""
    meaning = meaning_of(name)
    if meaning is None or _is_no_value(value):
        return False
    if meaning == "token":
        return not re.fullmatch(r"[-+]?[\d.]{1,9},?|\[\w+\]|\W+", value)
    return meaning == "password" or _is_keylike(value)


@functools.lru_cache(4096)
def meaning_of(name: str) -> Meaning | None:
    words = [word.lower() for word in re.findall(_WORD, name)]
    if not words:
        return None
    *before, last = words
    if re.fullmatch(_ABOUT_IT, last):
        return "key" if "key" in before else None  # as in AWS_ACCESS_KEY_ID
    if any(word.removesuffix("s").endswith(_PASSWORDS) for word in words) or last in ("pwd", "pw", "passcode"):
        return "password"
    if last == "pass":
        return "password" if not before or re.fullmatch("db|user|admin|proxy|smtp|ssh|redis", before[-1]) else "key"
    if last.endswith("token") and not (before and re.fullmatch(_OF_THE_VOCABULARY, before[-1])):
        return "token"
    if last in ("auth", "pat", "creds", "jwt", "bearer", "otp") or re.search(_SECRET_KEYS, "".join(words[-2:])):
        return "token"
    return "key" if {"token", "tokens", "key", "keys", "auth", "login"} & {*words} else None


def _is_no_value(value: str) -> bool:
    """A switch, a stand-in such as $TOKEN, or the path of the file that holds the secret."""
    word = rf"(?i:true|false|none|null|yes|no|bearer|basic|{REDACTED})[,)]?"
    stand_in = r"\$\{?[A-Z_]+\}?|\{[\w.\[\]]*\}|<[^<>]*>|%s"
    path = r"(?:~|\.\.?)?/[\w./-]*|[\w./-]+\.(?:py|json|ya?ml|txt|pem|env)"
    if not value or re.fullmatch(f"{word}|{stand_in}", value):
        return True
    return bool(re.fullmatch(path, value)) and not _is_random(value)


def _is_keylike(value: str) -> bool:
    """Long, and with a stretch of letters and digits that no name would have."""
    pieces = re.findall(r"[A-Za-z0-9]{12,}", value)
    return len(value) >= 16 and " " not in value and any(_changes_of_class(piece) >= 4 for piece in pieces)


def _is_random(word: str) -> bool:
    """Random letters and digits change class at 62% of their places, and a name in camel case at under 40%.

    Hexadecimal is left alone, since a commit or a checksum looks the same as a key.
    """
    has_every_class = all(re.search(kind, word) for kind in ("[g-z]", "[G-Z]", "[0-9]"))
    is_base64 = word.count("/") * 10 < len(word) and not re.search(r"[._-]", word)
    return (
        len(word) >= _SHORTEST_RANDOM and has_every_class and is_base64 and _changes_of_class(word) > 0.45 * len(word)
    )


def _changes_of_class(word: str) -> int:
    """Between capitals, small letters and digits. The capital that starts a word such as Norm is no change."""
    word = re.sub(r"[A-Z](?=[a-z]{3})", "a", word)
    return sum(1 for _ in itertools.groupby(word, key=lambda each: (each.isupper(), each.isdigit()))) - 1
