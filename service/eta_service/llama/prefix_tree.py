"""Which slot of the KV cache holds which token. No tensors here."""

import numpy as np
from cachetools import FIFOCache
from numpy.typing import NDArray

Ints = NDArray[np.int64]

ROOT, FREE = -1, -2
RECENT_SEQUENCES = 128


class PrefixTree:
    """A trie of tokens, each in a slot of its own, that forgets the least recently used.

    A node always counts as more recent than its children. So leaves go first, and no node
    outlives the parent whose slot names it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clock = 0
        self._slots: dict[tuple[int, int], int] = {}  # By (parent, token).
        self._parents, self._tokens = np.full((2, capacity), FREE)
        self._last_used = np.arange(-capacity, 0)
        self._recent_paths: FIFOCache[bytes, Ints] = FIFOCache(RECENT_SEQUENCES)

    def find(self, tokens: Ints) -> Ints:
        """The slots of as many leading tokens as are known."""
        # Decoding adds one token to a recent sequence, and cannot afford a walk from the root.
        start = self._recent_paths.get(tokens[:-1].tobytes())
        if start is None or not self._holds(start, tokens[:-1]):
            start = tokens[:0]
        rest, parent = [], int(start[-1]) if len(start) else ROOT
        for token in tokens[len(start) :].tolist():
            if (slot := self._slots.get((parent, token))) is None:
                break
            rest.append(parent := slot)
        return self._touch(np.append(start, np.array(rest, np.int64)))

    def extend(self, path: Ints, tokens: Ints) -> Ints:
        """Go on from what `find` has just given, to a slot for each of the tokens."""
        if new := len(tokens) - len(path):
            slots = np.sort(self._last_used.argpartition(new - 1)[:new])
            for node in self._nodes(slots):
                self._slots.pop(node, None)
            path = np.append(path, slots)
            self._parents[slots], self._tokens[slots] = _parents_in(path)[-new:], tokens[-new:]
            self._slots.update(zip(self._nodes(slots), slots.tolist(), strict=True))
        self._recent_paths[tokens.tobytes()] = path
        return self._touch(path)

    def unused_since(self, clock: int) -> int:
        return int(np.count_nonzero(self._last_used < clock))

    def _nodes(self, slots: Ints) -> list[tuple[int, int]]:
        return list(zip(self._parents[slots].tolist(), self._tokens[slots].tolist(), strict=True))

    def _holds(self, path: Ints, tokens: Ints) -> bool:
        linked = np.array_equal(self._parents[path], _parents_in(path))
        return linked and np.array_equal(self._tokens[path], tokens)

    def _touch(self, path: Ints) -> Ints:
        self._last_used[path[::-1]] = np.arange(self.clock, self.clock + len(path))
        self.clock += len(path)
        return path


def _parents_in(path: Ints) -> Ints:
    return np.append(ROOT, path[:-1])
