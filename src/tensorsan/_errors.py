"""The base of every error that tensorsan raises on purpose."""


class TensorsanError(Exception):
    """Something that tensorsan found, or could not do."""

    # A traceback and a pickle name a class by its module, and only the public one will stay.
    __module__ = "tensorsan"
