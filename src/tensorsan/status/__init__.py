"""Status codes of GPU libraries."""

from tensorsan.status._model import Explanation, Status

__all__ = ["Explanation", "Status"]
