"""Puts the journal between the gateway's clients and the back ends.

The gateway's code runs in full for each condition. A call that an earlier condition or an earlier
run has made is answered from the journal, so all conditions share their drafts and scores.
"""

import hashlib
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from eta_eval.journal import Journal, key_of
from eta_gateway.backends.connection import Answer, BackendError, Connection
from eta_service.errors import ApiError


class Call(NamedTuple):
    key: str
    backend: str
    path: str
    answer: str
    seconds: float


@dataclass
class Tape:
    """The calls behind one result."""

    journal: Journal
    calls: list[Call] = field(default_factory=list)

    def keep(self) -> None:
        """Only calls that led to a result are kept, so a garbled answer is never replayed."""
        for call in self.calls:
            self.journal.add(call.key, (call.answer, call.seconds))

    @property
    def seconds(self) -> float:
        """The calls' own times, put together as the gateway overlaps them."""
        image = sum(call.seconds for call in self.calls if call.path == "/v1/image")
        draft, *later = [call.seconds for call in self.calls if call.backend != "clip"]
        return max(draft, image) + sum(later)

    @property
    def search_seconds(self) -> float:
        """All that follows the draft and its score."""
        return sum([call.seconds for call in self.calls if call.backend != "clip"][2:])


@dataclass(frozen=True)
class Replaying:
    """Stands in for a `Connection`."""

    connection: Connection
    identity: object
    """What the back end serves."""
    tape: Tape

    def __getattr__(self, name: str) -> Any:
        return getattr(self.connection, name)

    @asynccontextmanager
    async def pin(self, *args: Any, **options: Any) -> AsyncIterator["Replaying"]:
        async with self.connection.pin(*args, **options) as pinned:
            yield replace(self, connection=pinned)

    async def call(
        self, path: str, body: bytes, headers: Mapping[str, str] | None = None
    ) -> Answer:
        key = key_of(self.identity, self.connection.url + path, hashlib.sha256(body).hexdigest())
        if (known := self.tape.journal.get(key)) is None:
            started = time.perf_counter()
            answer = await self._call_or_fail(path, body, headers)
            if answer.status != 200:
                return answer
            known = answer.body.decode(errors="replace"), time.perf_counter() - started
        self.tape.calls.append(call := Call(key, self.connection.name, path, *known))
        return Answer(200, call.answer.encode(), {})

    async def _call_or_fail(
        self, path: str, body: bytes, headers: Mapping[str, str] | None
    ) -> Answer:
        """The gateway works around some outages. A measurement must not count those answers."""
        try:
            answer = await self.connection.call(path, body, headers)
            if answer.status >= 429:
                raise self.connection.fault_for(answer.status)
        except BackendError as error:
            raise ApiError(error.status, error.code, error.message) from None
        return answer
