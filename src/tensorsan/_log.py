"""The library's own logger."""

import logging

log = logging.getLogger("tensorsan")
