"""Stored responses. Each is three values in the store, which are read and kept alive apart.

- `input`: what its request added to the conversation, as chat messages with their pictures.
- `output`: its items, which references name, and the ids of its nearest ancestors.
- `response`: the JSON that was delivered.

No response holds the turns before it, so a chain grows linearly.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from eta_gateway.api.bodies import SPARSE_BYTES, decode_body, work_on
from eta_gateway.api.responses import ids
from eta_gateway.store.interface import Reserve, Store, StoreDownError
from eta_service.errors import ApiError, bad_request
from eta_service.wire import JsonObject

FORMAT = 1
ANCESTORS_LISTED = 32  # A chain is read in steps of so many.
MAX_RESPONSES = 4096  # In a chain, or named by one request's references.
MAX_DISCARDS = 256

Part = Literal["input", "output", "response"]
Failure = Literal["unavailable", "full"]
PARTS: tuple[Part, ...] = ("input", "output", "response")

_OPENING = b'{"format":%d,"value":' % FORMAT
_WHY_MISSING = (
    "It has expired, was deleted, made way for this key's newer ones, was not stored, or belongs "
    "to another key."
)


@dataclass(slots=True)
class History:
    """What a request draws from the store."""

    chain: list[str] = field(default_factory=list)
    """The previous response's id, and its ancestors' from the nearest on."""
    turns: list[tuple[list[JsonObject], list[JsonObject]]] = field(default_factory=list)
    """Each one's input messages and output items, oldest first."""
    items: dict[str, JsonObject] = field(default_factory=dict)
    """Those that references name."""
    keys: list[str] = field(default_factory=list)
    large: bool = False


class Archive:
    def __init__(
        self, store: Store | None, max_history_bytes: int, on_failure: Callable[[Failure], None]
    ) -> None:
        self.store = store
        self._max_history_bytes = max_history_bytes
        self.on_failure = on_failure
        self._discarding: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.store.running() if self.store else nullcontext():
            yield
            await asyncio.gather(*self._discarding)

    async def recall(
        self, owner: str, previous: str | None, references: Mapping[str, str], reserve: Reserve
    ) -> History:
        """`references` has the place of each, by the id that it names."""
        recall = _Recall(self, owner, reserve, self._max_history_bytes)
        if previous:
            await recall.chain(previous)
        if references:
            await recall.items(references)
        return recall.history

    async def response(self, owner: str, response_id: str, reserve: Reserve) -> memoryview:
        [stored] = await self.read(owner, [response_id], "response", reserve)
        if stored is None:
            raise self.missing("response", response_id, None)
        return memoryview(stored)[len(_OPENING) : -1]

    async def delete(self, owner: str, response_id: str) -> None:
        keys = [_key(response_id, part) for part in PARTS]
        store = self.store if ids.is_response_id(response_id) else None
        if not (store and await store.delete(owner, keys)):
            raise self.missing("response", response_id, None)

    async def read(
        self, owner: str, response_ids: Sequence[str], part: Part, reserve: Reserve
    ) -> list[bytes | None]:
        """A value of another format counts as missing."""
        if not self.store or not all(map(ids.is_response_id, response_ids)):
            return [None] * len(response_ids)
        values = await self.store.read(owner, [_key(each, part) for each in response_ids], reserve)
        return [value if value and value.startswith(_OPENING) else None for value in values]

    async def write(self, owner: str, values: Mapping[str, bytes], renew: Sequence[str]) -> bool:
        assert self.store
        try:
            if await self.store.write(owner, values, renew):
                return True
            self.on_failure("full")
        except StoreDownError:
            self.on_failure("unavailable")
        return False

    def discard(self, owner: str, response_id: str) -> None:
        """Deletes in the background. What that misses, expires."""

        async def delete() -> None:
            with suppress(ApiError):
                await self.delete(owner, response_id)

        if len(self._discarding) < MAX_DISCARDS:
            self._discarding.add(task := asyncio.create_task(delete()))
            task.add_done_callback(self._discarding.discard)

    def missing(self, what: str, given_id: str, param: str | None) -> ApiError:
        why = _WHY_MISSING if self.store else "This gateway stores no responses."
        advice = " Send the whole history in `input`, with `store` false." if param else ""
        code = "previous_response" if param == "previous_response_id" else what.split()[-1]
        message = f"The {what} `{given_id:.100}` was not found. {why}{advice}"
        return ApiError(404, f"{code}_not_found", message, param=param)


class _Recall:
    """One request's reading of the store, which is held to the limits of a body."""

    def __init__(self, archive: Archive, owner: str, reserve: Reserve, max_bytes: int) -> None:
        self._archive, self._owner = archive, owner
        self._reserve, self._max_bytes = reserve, max_bytes
        self._bytes = 0
        self.history = History()

    async def chain(self, previous: str) -> None:
        """All of it or an error: a conversation never silently loses its start."""

        def missing(response_id: str) -> ApiError:
            what = "response" if response_id == previous else "conversation's earlier response"
            return self._archive.missing(what, response_id, "previous_response_id")

        chain, outputs, step = self.history.chain, [], [previous]
        while step:
            chain += step
            _check_count(len(chain), "previous_response_id")
            outputs += await self._load(step, "output", missing)
            step = outputs[-1]["ancestors"]
        inputs = await self._load(chain, "input", missing)
        turns = zip(inputs, (output["items"] for output in outputs), strict=True)
        self.history.turns = list(turns)[::-1]

    async def items(self, references: Mapping[str, str]) -> None:
        def missing(item_id: str) -> ApiError:
            return self._archive.missing("item", item_id, references[item_id])

        _check_count(len(references), "input")
        an_item_of: dict[str, str] = {}
        for item_id in references:
            if not (response_id := ids.response_of(item_id)):
                raise missing(item_id)
            an_item_of.setdefault(response_id, item_id)
        outputs = await self._load(list(an_item_of), "output", lambda of: missing(an_item_of[of]))
        self.history.items = {item["id"]: item for output in outputs for item in output["items"]}
        for item_id in references:
            if item_id not in self.history.items:
                raise missing(item_id)

    async def _load(
        self, response_ids: list[str], part: Part, missing: Callable[[str], ApiError]
    ) -> list[Any]:
        values = await self._archive.read(self._owner, response_ids, part, self._count)
        if None in values:
            raise missing(response_ids[values.index(None)])
        self.history.keys += [_key(response_id, part) for response_id in response_ids]
        found = list(filter(None, values))
        body = await decode_body(await work_on(self._bytes > SPARSE_BYTES, _as_one_body, found))
        self._reserve(body.overhead)
        self.history.large |= body.large or self._bytes > SPARSE_BYTES
        return [stored["value"] for stored in body.json["all"]]

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._max_bytes:
            message = f"The stored history is over the limit of {self._max_bytes:,} bytes."
            raise ApiError(413, "body_too_large", message)
        self._reserve(size)


class NewEntry:
    """A response on its way into the store.

    Its input goes first, so that a long stream need not hold it. Nothing leads there until the
    output follows.
    """

    def __init__(
        self,
        archive: Archive,
        owner: str,
        response_id: str,
        messages: list[JsonObject],
        history: History,
        large: bool,
    ) -> None:
        self._archive, self._owner, self._id = archive, owner, response_id
        self._messages, self._large = messages, large
        self._ancestors, self._builds_on = history.chain[:ANCESTORS_LISTED], history.keys
        self._written = self.has_input = False

    async def keep_input(self, reserve: Reserve) -> None:
        value = await work_on(self._large, _encode, self._messages)
        self._messages = []
        try:
            reserve(len(value))  # It may wait for a slow store.
        except ApiError:
            self._archive.on_failure("full")
            return
        self._written = True
        self.has_input = await self._write({"input": value}, self._builds_on)
        reserve(-len(value))

    async def keep_output(self, items: list[JsonObject], response: bytes) -> bool:
        """What it builds on is renewed, so that none of that expires before it does."""
        output = _encode({"ancestors": self._ancestors, "items": items})
        values: dict[Part, bytes] = {"output": output, "response": _encode(msgspec.Raw(response))}
        kept = await self._write(values, [*self._builds_on, _key(self._id, "input")])
        if not kept:
            self.discard()
        return kept

    def discard(self) -> None:
        if self._written:
            self._archive.discard(self._owner, self._id)

    async def _write(self, values: Mapping[Part, bytes], renew: Sequence[str]) -> bool:
        by_key = {_key(self._id, part): value for part, value in values.items()}
        return await self._archive.write(self._owner, by_key, renew)


def _key(response_id: str, part: Part) -> str:
    return f"{response_id}.{part}"


def _encode(value: object) -> bytes:
    """The join also drops the spare room that the encoder leaves, up to half as much again."""
    return b"".join([_OPENING, msgspec.json.encode(value), b"}"])


def _as_one_body(values: list[bytes]) -> bytes:
    separated = [piece for value in values for piece in (b",", value)]
    return b"".join([b'{"all":[', *separated[1:], b"]}"])


def _check_count(count: int, param: str) -> None:
    if count > MAX_RESPONSES:
        raise bad_request(f"`{param}` draws on over {MAX_RESPONSES:,} stored responses.", param)
