"""A store in Valkey or Redis, which replicas share."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files

import msgspec
from valkey import exceptions
from valkey.asyncio import BlockingConnectionPool, Valkey
from valkey.asyncio.retry import Retry
from valkey.backoff import NoBackoff

from eta_gateway.store.interface import Reserve, StoreDownError, charge, full_key
from eta_service.errors import StartupError

log = logging.getLogger(__name__)

CALL_SECONDS = 2
# After a call has timed out, writes fail at once for this long, so that answers do not wait.
REST_SECONDS = 10
MAX_CONNECTIONS = 64


class ValkeyStore:
    def __init__(self, url: str, max_bytes: int, seconds: float) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=MAX_CONNECTIONS,
                retry=Retry(NoBackoff(), 1),  # For a connection from before a restart.
                retry_on_error=[exceptions.ConnectionError],
            )
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError):  # Its message could quote the password.
            problem = "check its port and options, and percent-encode the password"
            raise StartupError(f"ETA_STORE is wrong: {problem}.") from None
        self._client = Valkey.from_pool(pool)
        self._script = self._client.register_script((files(__package__) / "ledger.lua").read_text())
        self._limits = {"max_bytes": max_bytes, "milliseconds": math.ceil(seconds * 1000)}
        self._rests_until = 0.0
        self._is_down = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self._client.aclose()

    async def write(self, owner: str, values: Mapping[str, bytes], renew: Sequence[str]) -> bool:
        if time.monotonic() < self._rests_until:
            raise StoreDownError
        _, added = await self._change(owner, values, renew, delete=())
        return added == len(values)

    async def read(self, owner: str, keys: Sequence[str], reserve: Reserve) -> list[bytes | None]:
        names = _names(owner, keys)
        async with self._calling():
            sizes = self._client.pipeline(transaction=False)
            for name in names:
                sizes.strlen(name)
            reserve(sum(await sizes.execute()))
            return list(await self._client.mget(names))

    async def delete(self, owner: str, keys: Sequence[str]) -> int:
        deleted, _ = await self._change(owner, {}, (), delete=keys)
        return deleted

    async def _change(
        self, owner: str, values: Mapping[str, bytes], renew: Sequence[str], delete: Sequence[str]
    ) -> list[int]:
        charges = (charge(owner, value) for value in values.values())
        asked = {
            "add": [
                (name, *due) for name, due in zip(_names(owner, list(values)), charges, strict=True)
            ],
            "renew": _names(owner, renew),
            "delete": _names(owner, delete),
        }
        async with self._calling():
            arguments = [msgspec.json.encode(self._limits | asked), *values.values()]
            return list(await self._script(args=arguments))

    @asynccontextmanager
    async def _calling(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                yield
        except (exceptions.ValkeyError, OSError) as error:
            if isinstance(error, TimeoutError | exceptions.TimeoutError):
                self._rests_until = time.monotonic() + REST_SECONDS
            if not self._is_down:
                log.warning("the store is failing", extra={"cause": type(error).__name__})
            self._is_down = True
            raise StoreDownError from None
        if self._is_down:
            log.info("the store is back")
        self._is_down, self._rests_until = False, 0


def _names(owner: str, keys: Sequence[str]) -> list[str]:
    return [f"eta:value:{full_key(owner, key)}" for key in keys]
