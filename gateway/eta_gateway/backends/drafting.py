"""Reads a draft from the worker, whole or as server-sent events.

A draft with log probabilities can run to tens of megabytes, so only what is needed is decoded.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Generic, TypeVar

import aiohttp
import msgspec
from msgspec import Meta, Raw, Struct

from eta_gateway.backends.connection import Connection
from eta_gateway.backends.engines import COMPLETIONS, Token
from eta_gateway.backends.messages import Answer
from eta_gateway.method.draft import PROSE_FIELDS, Choice, Chunk, Usage
from eta_gateway.method.models import Budget
from eta_service.errors import ApiError
from eta_service.wire import JsonObject

Started = TypeVar("Started")

MAX_STREAM_BYTES = 256 << 20
# Waking for each token costs several times what reading a few at once does.
GATHER_SECONDS = 0.1
TRICKLE_BYTES = 16 << 10
TEXT_COPIES = 3  # As it is gathered, as it is scored, and in the call to the guard.


class _Envelope(Struct, omit_defaults=True):
    """Only these outlive a replaced draft: an engine's other fields may repeat its text."""

    id: Any = None
    object: Any = None
    created: Any = None
    model: Any = None
    system_fingerprint: Any = None
    service_tier: Any = None


class _Drafted(Struct, kw_only=True, gc=False):
    index: int
    logprobs: dict[str, list[Token] | None] | None = None
    finish_reason: str | None = None


class _WholeChoice(_Drafted):
    message: JsonObject


class _DeltaChoice(_Drafted):
    delta: JsonObject


class _Whole(Struct):
    choices: Annotated[list[_WholeChoice], Meta(min_length=1)]
    usage: Usage | None = None


class _Event(Struct, gc=False):
    choices: list[_DeltaChoice] | None = None
    usage: Usage | None = None
    error: Any = None


class _RawChoices(Struct):
    choices: list[Raw]


class _Index(Struct):
    index: int


_decode_event = msgspec.json.Decoder(_Event).decode


def choices_by_index(data: bytes) -> dict[int, Raw]:
    """The choices of a chunk or of a whole response, undecoded."""
    choices = msgspec.json.decode(data, type=_RawChoices).choices
    return {msgspec.json.decode(choice, type=_Index).index: choice for choice in choices}


class _WorkerDraft(ABC, Generic[Started]):
    def __init__(self, connection: Connection, request: bytes, budget: Budget) -> None:
        self.choices: defaultdict[int, Choice] = defaultdict(Choice)
        self.usage = Usage()
        self.first_text_at: float | None = None
        self.unhurried = False
        self._connection = connection
        self._budget = budget
        self._first = b"{}"
        self._starting = self._start(request)  # It alone holds the request, until that is sent.
        self._sending: asyncio.Task[Started] | None = None
        self._started: Started | None = None

    @cached_property
    def envelope(self) -> JsonObject:
        return dict(msgspec.to_builtins(msgspec.json.decode(self._first, type=_Envelope)))

    def send(self) -> None:
        self._sending = asyncio.create_task(self._starting)

    async def started(self) -> Started:
        if self._started is None:
            self._started = await (self._sending or self._starting)
        return self._started

    def split(self, chunk: Chunk, length: int) -> tuple[Chunk, Chunk]:
        [(field, text)] = chunk.prose.items()
        [choice] = msgspec.json.decode(chunk.data)["choices"]

        def part(delta: JsonObject) -> Chunk:
            kept = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
            return Chunk(self._encode([kept]), True, False, {field: delta[field]}, True)

        return part(choice["delta"] | {field: text[:length]}), part({field: text[length:]})

    def without(self, chunks: Iterable[Chunk], choices: Collection[int]) -> Iterator[Chunk]:
        for chunk in chunks if self.choices.keys() - choices else ():
            if kept := [raw for i, raw in choices_by_index(chunk.data).items() if i not in choices]:
                ends = (msgspec.json.decode(raw, type=_Drafted).finish_reason for raw in kept)
                yield Chunk(self._encode(kept), True, any(ends))

    def close(self) -> None:
        if self._sending is None:
            self._starting.close()
        elif not self._sending.cancel() and not self._sending.cancelled():
            self._sending.exception()  # Nobody waits for it any more.
        self._sending = None  # A failure's frames would keep the request until a collection.

    @abstractmethod
    async def _start(self, request: bytes) -> Started: ...

    def _encode(self, choices: list[Any]) -> bytes:
        return msgspec.json.encode(self.envelope | {"choices": choices})

    def _add(self, drafted: _Drafted, message: JsonObject) -> Choice:
        choice = self.choices[drafted.index]
        if drafted.finish_reason:
            if drafted.finish_reason in ("abort", "error"):
                raise self._connection.fault("failed")
            choice.finished = True
        choice.add(message)
        if drafted.logprobs:
            choice.add_tokens(t.token for tokens in drafted.logprobs.values() for t in tokens or ())
        return choice

    def _text_bytes(self) -> int:
        return sum([choice.size for choice in self.choices.values()]) * TEXT_COPIES

    def _error(self, answer: Answer) -> ApiError:
        if answer.blames_request:
            return answer.rejection()
        return self._connection.fault_for(answer.status)


class WholeDraft(_WorkerDraft[Answer]):
    """Its one chunk is the whole response."""

    async def chunks(self) -> AsyncIterator[list[Chunk]]:
        answer = await self.started()
        if answer.status != 200:
            raise self._error(answer)
        with self._connection.translating:
            whole = msgspec.json.decode(answer.body, type=_Whole)
        self._first, self.usage = answer.body, whole.usage or self.usage
        for choice in whole.choices:
            self._add(choice, choice.message)
        del whole
        self._budget.hold(self._text_bytes())
        yield [Chunk(answer.body, True, True)]

    async def _start(self, request: bytes) -> Answer:
        return await self._connection.call(COMPLETIONS, request, on_read=self._budget.hold)


class StreamedDraft(_WorkerDraft[aiohttp.StreamReader]):
    _response: aiohttp.ClientResponse | None = None

    async def chunks(self) -> AsyncIterator[list[Chunk]]:
        content = await self.started()
        unread, size, counted = bytearray(), 0, 0
        ended = asyncio.get_running_loop().create_future()
        content.on_eof(lambda: ended.set_result(None))
        with self._connection.translating:
            while size < MAX_STREAM_BYTES and (received := await content.readany()):
                size += len(received)
                unread += received
                lines: list[bytes] = []
                if b"\n" in received:
                    *lines, rest = bytes(unread).split(b"\n")
                    unread = bytearray(rest)
                chunks, done = self._read_lines(lines)
                text = self._text_bytes()
                if text and self.first_text_at is None:
                    self.first_text_at = time.perf_counter()
                self._budget.hold(text + len(unread) - counted)
                counted = text + len(unread)
                if chunks:
                    yield chunks
                if done:
                    await self._finish(content)
                    return
                if self.unhurried and text and len(received) < TRICKLE_BYTES:
                    await asyncio.wait([ended], timeout=GATHER_SECONDS)
        raise self._connection.fault("garbled")

    def close(self) -> None:
        super().close()
        if self._response:
            self._response.release()  # This closes the connection unless it was read to its end.

    async def _start(self, request: bytes) -> aiohttp.StreamReader:
        self._response = response = await self._connection.open(COMPLETIONS, request)
        if response.status != 200:
            with self._connection.translating:
                answer = Answer(response.status, await response.read(), response.headers)
            raise self._error(answer)
        return response.content

    def _read_lines(self, lines: list[bytes]) -> tuple[list[Chunk], bool]:
        chunks: list[Chunk] = []
        for line in lines:
            if line.startswith(b"data:"):
                data = line[5:].strip()
                if data == b"[DONE]":
                    return chunks, True
                chunks.append(self._read_event(data))
            elif line.startswith(b"error:"):  # Older builds of llama.cpp.
                raise self._stream_error(msgspec.json.decode(line[6:]))
        return chunks, False

    def _read_event(self, data: bytes) -> Chunk:
        event = _decode_event(data)
        if event.error or (event.choices is None and event.usage is None):
            raise self._stream_error(event.error)
        self.usage = event.usage or self.usage
        if not event.choices:
            if event.choices is None:  # The SDKs expect a list.
                data = msgspec.json.encode(msgspec.json.decode(data) | {"choices": []})
            return Chunk(data, False, False, {}, True)
        if not self.choices:
            self._first = data
        finishes = False
        for drafted in event.choices:
            finishes |= self._add(drafted, drafted.delta).finished  # It may come again, with usage.
        if drafted.index or len(event.choices) > 1:
            return Chunk(data, True, finishes)
        prose, more = {}, finishes or bool(drafted.logprobs)
        for field, value in drafted.delta.items():
            if value and field in PROSE_FIELDS and isinstance(value, str):
                prose[field] = value
            elif value and field != "role":
                more = True
        return Chunk(data, True, finishes, prose, not more)

    def _stream_error(self, error: Any) -> ApiError:
        # Engines find some faults of a request only after they have answered 200.
        status = error.get("code") if isinstance(error, dict) else None
        if isinstance(status, int) and not self._text_bytes():
            return self._error(Answer(status, msgspec.json.encode(error), {}))
        return self._connection.fault("failed" if error else "garbled")

    async def _finish(self, content: aiohttp.StreamReader) -> None:
        if not self.choices or not all(choice.finished for choice in self.choices.values()):
            raise self._connection.fault("garbled")
        if not content.is_eof():  # A moment's wait for the last bytes saves the connection.
            with suppress(TimeoutError, aiohttp.ClientError):
                await asyncio.wait_for(content.wait_eof(), 0.05)
