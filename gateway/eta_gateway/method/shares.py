"""Shares something scarce among key names, with no quota to set."""

from collections import Counter

# A name may hold this many times what it leaves free (Choudhury and Hahne's dynamic threshold).
# So one busy name gets seven eighths however many are idle, and busy ones tend to equal shares.
HELD_PER_FREE = 7

Owner = str | None
"""None is a gateway's only name, which may take everything."""


class Shares:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.held = Counter[Owner]()

    def fits(self, owner: Owner, size: int = 1, *, adds_to: int = 0, elsewhere: int = 0) -> bool:
        """A name's only claim, of `adds_to` so far, may take all that is free.

        `elsewhere` is a part of the capacity that other books count.
        """
        free = self.capacity - elsewhere - self.used - size
        if owner is None or free < 0:
            return free >= 0
        held = self.held[owner]
        return held == adds_to or held + size <= HELD_PER_FREE * free

    def add(self, owner: Owner, size: int = 1) -> None:
        self.used += size
        if held := self.held.get(owner, 0) + size:
            self.held[owner] = held
        else:
            self.held.pop(owner, None)

    def is_heavy(self, owner: Owner) -> bool:
        """Whether it holds more than is free. For an only name, that is over half."""
        return self.held[owner] > self.capacity - self.used
