"""A checked request, whichever protocol it came in."""

from typing import NamedTuple

import msgspec


class Picture(NamedTuple):
    """An image in the one form that the guard and the worker both get."""

    digest: bytes
    """Of the file as the client gave it."""
    data: bytes
    data_url: msgspec.Raw
    """`data` as a JSON string, which no later encoding has to search for characters to escape."""
    param: str
    """Where the request holds it, for error messages."""
