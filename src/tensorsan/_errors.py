"""The base of every error that tensorsan raises on purpose."""


class TensorsanError(Exception):
    """Something that tensorsan found, or could not do."""
