"""Keys and values of recent requests, for the next one that begins with the same tokens."""

from dataclasses import dataclass

import numpy as np
from cachetools import FIFOCache
from numpy.typing import NDArray
from torch import Tensor

MAX_ENTRIES = 32

Symbols = NDArray[np.int64]
"""Token ids, with each image token replaced by its picture's symbol."""


@dataclass(frozen=True)
class Branch:
    """A prompt and one of its answers, and the slot that holds each token's keys and values."""

    symbols: Symbols
    slots: Tensor


@dataclass(frozen=True)
class Entry:
    states: Tensor
    """[layer, key or value, head, slot, channel]"""
    branches: list[Branch]


class PrefixCache:
    def __init__(self, max_bytes: int) -> None:
        # Counting a small entry as a larger one bounds their number, and so the search.
        self._entries: FIFOCache[bytes, Entry] = FIFOCache(
            max_bytes, lambda entry: max(entry.states.nbytes, max_bytes // MAX_ENTRIES)
        )

    def longest(self, symbols: Symbols) -> Tensor | None:
        """The states of the longest known prefix of `symbols`."""
        matches = [
            (_common_length(symbols, branch.symbols), entry, branch)
            for entry in self._entries.values()
            for branch in entry.branches
        ]
        if not matches:
            return None
        length, entry, branch = max(matches, key=lambda match: match[0])
        return entry.states.index_select(3, branch.slots[:length])

    def add(self, prompt: Symbols, entry: Entry) -> None:
        if entry.states.nbytes > self._entries.maxsize:
            return
        key = prompt.tobytes()
        for earlier in [known for known in self._entries if key.startswith(known)]:
            del self._entries[earlier]  # A search keeps one entry, not one for each round.
        self._entries[key] = entry


def _common_length(ours: Symbols, theirs: Symbols) -> int:
    length = min(len(ours), len(theirs))
    differences = np.flatnonzero(ours[:length] != theirs[:length])
    return int(differences[0]) if len(differences) else length
