"""A header or an index in JSON, of a bounded size."""

from __future__ import annotations

import json
from typing import Any

from tensorsan._files import errors, limits
from tensorsan._files.regions import Region


def load_json(region: Region) -> dict[str, Any]:
    text = region.head(limits.within(limits.HEADER_BYTES, region.size, "bytes in a header"))
    # Parsed, a byte of JSON may take thirty. A tensor's entry has three containers, and rarely ten commas.
    containers, commas = text.count(b"{") + text.count(b"["), text.count(b",")
    limits.within(limits.TENSORS, max(containers // 3, commas // 10) - 1, "tensors in a file")
    try:
        content = json.loads(text)
    except RecursionError:
        raise errors.UnreadableError("its JSON is past the limit on nesting") from None
    except ValueError as error:
        raise errors.damaged(f"its JSON is cut short or wrong ({error})") from None
    if not isinstance(content, dict):
        raise errors.damaged("its JSON is not an object")
    return content
