"""What a store promises. It knows nothing of what its values mean.

Room is shared out by account. An account may fill half of the room that the others leave, and
makes way for a new value only by dropping its own oldest. So no owner loses a value to another's,
an idle owner takes no room, and n busy accounts settle at 1/(n + 1) of the store each.
An owner has two accounts, so that a few photos do not push out thousands of short turns.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from eta_service.errors import ApiError

LARGE_BYTES = 64 << 10
VALUE_OVERHEAD = 768  # Its key and its places in the indexes.

Reserve = Callable[[int], None]


class StoreDownError(ApiError):
    def __init__(self) -> None:
        message = "The store of responses cannot be reached. Try again, or send the whole history."
        super().__init__(503, "store_unavailable", message)


class Store(Protocol):
    """Each call ends soon, if need be with `StoreDownError`."""

    def running(self) -> AbstractAsyncContextManager[None]: ...

    async def write(self, owner: str, values: Mapping[str, bytes], renew: Sequence[str]) -> bool:
        """Whether there was room for all. The keys in `renew` first start their time afresh."""

    async def read(self, owner: str, keys: Sequence[str], reserve: Reserve) -> list[bytes | None]:
        """`reserve` is told their size before they are fetched."""

    async def delete(self, owner: str, keys: Sequence[str]) -> int:
        """How many of them there were."""


def full_key(owner: str, key: str) -> str:
    return f"{owner}/{key}"


def charge(owner: str, value: bytes) -> tuple[str, int]:
    """The account that a value counts against, and with how many bytes."""
    kind = "large" if len(value) > LARGE_BYTES else "small"
    return full_key(owner, kind), len(value) + VALUE_OVERHEAD
