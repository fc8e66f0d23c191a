"""Where a client's stop strings end a text."""

from collections.abc import Sequence
from typing import NamedTuple


class Stop(NamedTuple):
    end: int
    start: int
    string: str


def find_stop(text: str, stops: Sequence[str]) -> Stop | None:
    """The stop string that a model writing `text` would complete first."""
    found = (Stop(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0)
    return min(found, default=None)


def settled_length(text: str, stops: Sequence[str]) -> int:
    """The length of `text` without the longest tail that more text could make a stop string."""
    for start in range(max(len(text) - max(map(len, stops), default=0), 0), len(text)):
        tail = text[start:]
        if any(stop != tail and stop.startswith(tail) for stop in stops):
            return start
    return len(text)
