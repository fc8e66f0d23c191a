"""A store in this process."""

import asyncio
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from eta_gateway.store.interface import Reserve, charge, full_key

SWEEP_SECONDS = 1


@dataclass(slots=True)
class _Entry:
    value: bytes
    account: str
    size: int
    expires: float


class MemoryStore:
    def __init__(self, max_bytes: int, seconds: float) -> None:
        self._free, self._seconds = max_bytes, seconds
        # Both are in the order of expiry.
        self._entries = OrderedDict[str, _Entry]()
        self._keys_of = defaultdict[str, OrderedDict[str, None]](OrderedDict)
        self._held = Counter[str]()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async def sweep() -> None:  # So that an idle gateway forgets too.
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                self._drop_expired()

        sweeping = asyncio.create_task(sweep())
        try:
            yield
        finally:
            sweeping.cancel()

    async def write(self, owner: str, values: Mapping[str, bytes], renew: Sequence[str]) -> bool:
        expires = self._drop_expired() + self._seconds
        for key in renew:
            if entry := self._entries.get(key := full_key(owner, key)):
                entry.expires = expires
                self._entries.move_to_end(key)
                self._keys_of[entry.account].move_to_end(key)
        return all(
            self._add(full_key(owner, key), _Entry(value, *charge(owner, value), expires))
            for key, value in values.items()
        )

    async def read(self, owner: str, keys: Sequence[str], reserve: Reserve) -> list[bytes | None]:
        self._drop_expired()
        entries = [self._entries.get(full_key(owner, key)) for key in keys]
        reserve(sum(len(entry.value) for entry in entries if entry))
        return [entry.value if entry else None for entry in entries]

    async def delete(self, owner: str, keys: Sequence[str]) -> int:
        self._drop_expired()
        return sum(self._drop(full_key(owner, key)) for key in keys)

    def _add(self, key: str, entry: _Entry) -> bool:
        self._drop(key)
        account = entry.account
        share = (self._free + self._held[account]) // 2
        if entry.size > share:
            return False
        while self._held[account] + entry.size > share:
            self._drop(next(iter(self._keys_of[account])))
        self._entries[key], self._keys_of[account][key] = entry, None
        self._held[account] += entry.size
        self._free -= entry.size
        return True

    def _drop(self, key: str) -> bool:
        if entry := self._entries.pop(key, None):
            self._free += entry.size
            self._held[entry.account] -= entry.size
            del self._keys_of[entry.account][key]
            if not self._held[entry.account]:
                del self._held[entry.account], self._keys_of[entry.account]
        return entry is not None

    def _drop_expired(self) -> float:
        """Returns the time."""
        now = time.monotonic()
        while self._entries and self._entries[oldest := next(iter(self._entries))].expires <= now:
            self._drop(oldest)
        return now
