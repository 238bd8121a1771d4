"""The JSON files beside a checkpoint's tensors, without which a resume fails."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from tensorsan._files import errors, limits, roles
from tensorsan._files.listing import joined
from tensorsan._files.regions import File, Region

# Any other may be a log, which has a JSON value on each line, or is still being written.
_STATE = (
    r"(config|(adapter|generation|tokenizer|preprocessor|scheduler)_config"
    r"|params|meta(data)?|(\w+_)?state|model_index)\.json"
)
# Parsed, a byte of JSON may take thirty. Of a larger file, only the end is looked at.
_MOST_PARSED_BYTES = limits.HEADER_BYTES // 4


def is_state(name: str) -> bool:
    return bool(re.fullmatch(_STATE, name))


def among(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if is_state(name)]
    except OSError:
        return []


def read_json(path: str) -> Any:
    return parse(File(path).whole())


def parse(region: Region) -> Any:
    if not region.size:
        raise errors.UnreadableError("the file is empty")
    if region.size > _MOST_PARSED_BYTES:
        if not region.after(region.size - 64).head(64).rstrip().endswith((b"}", b"]")):
            raise errors.damaged("its JSON is cut short")
        return {}
    data = region.head(region.size)
    try:
        return json.loads(data.decode(json.detect_encoding(data), "replace"))
    except RecursionError:
        raise errors.UnreadableError("its JSON is past the limit on nesting") from None
    except ValueError as error:
        raise errors.damaged(f"its JSON is cut short or wrong ({error})") from None


def bad_settings(state: Any) -> Iterator[tuple[str, complex]]:
    """Each with its name. A log of past steps holds no setting, and is the bulk of a trainer's state."""
    pending = [("", state)]
    while pending:
        name, value = pending.pop()
        if type(value) is float and not math.isfinite(value) and roles.is_bad_setting(name, value):
            yield name, value
        elif type(value) in (dict, list) and not name.endswith("history") and len(name) < limits.NAME_LENGTH:
            items = value.items() if type(value) is dict else enumerate(value)
            pending += [(joined(name, key), item) for key, item in items if type(item) in (dict, list, float)]
