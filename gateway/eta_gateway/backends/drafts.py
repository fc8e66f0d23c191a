"""Reads a draft from the worker, whole or as server-sent events."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

import aiohttp
import msgspec
from msgspec import Meta, Struct

from eta_gateway.backends.connection import Answer, Connection
from eta_gateway.draft import Choice, Chunk, Usage
from eta_service.errors import ApiError
from eta_service.wire import JsonObject

COMPLETIONS = "/chat/completions"
MAX_STREAM_BYTES = 256 << 20


class _WholeChoice(Struct):
    index: int
    message: JsonObject
    logprobs: JsonObject | None = None


class _Whole(Struct):
    choices: Annotated[list[_WholeChoice], Meta(min_length=1)]
    usage: Usage | None = None


class _DeltaChoice(Struct):
    index: int
    delta: JsonObject
    logprobs: JsonObject | None = None
    finish_reason: str | None = None


class _Event(Struct):
    choices: list[_DeltaChoice] | None = None
    usage: Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


def _worker_error(connection: Connection, answer: Answer) -> ApiError:
    """A fault of the request keeps its status and message. Any other is the worker's."""
    if answer.status // 100 != 4 or answer.status in (401, 403):
        return connection.fault_for(answer.status)
    error = ApiError(answer.status, "worker_rejected", answer.error_message())
    if (wait := answer.headers.get("retry-after", "")).isdecimal():
        error.headers["retry-after"] = wait
    return error


class WorkerDraft:
    """A `Draft` on its own connection. Leaving the `with` block early aborts the generation."""

    def __init__(self, connection: Connection, request: JsonObject) -> None:
        self.choices = defaultdict[int, Choice](Choice)
        self.usage = Usage()
        self.body: JsonObject = {}
        self.held: list[Chunk] = []
        self._connection = connection
        self._request = request
        self._stream: aiohttp.ClientResponse | None = None

    def __enter__(self) -> "WorkerDraft":
        return self

    def __exit__(self, *_: object) -> None:
        if self._stream:
            self._stream.release()  # This closes the connection unless it was read to its end.

    async def start(self) -> None:
        request = msgspec.json.encode(self._request)
        if not self._request.get("stream"):
            return self._read_whole(await self._connection.call(COMPLETIONS, request))
        self._stream = stream = await self._connection.open(COMPLETIONS, request)
        if stream.status != 200:
            with self._connection.translating():
                answer = Answer(stream.status, await stream.read(), stream.headers)
            raise _worker_error(self._connection, answer)
        return None

    async def chunks(self) -> AsyncIterator[list[Chunk]]:
        if self._stream is None:
            return
        content, unread, size = self._stream.content, bytearray(), 0
        with self._connection.translating():
            while size < MAX_STREAM_BYTES and (received := await content.readany()):
                size += len(received)
                unread += received
                if b"\n" not in received:
                    continue
                *lines, unread = unread.split(b"\n")
                events = [bytes(line[5:].strip()) for line in lines if line.startswith(b"data:")]
                done = b"[DONE]" in events
                if events := events[: events.index(b"[DONE]")] if done else events:
                    yield list(map(self._read_event, events))
                if done:
                    await self._finish(content)
                    return
        raise self._connection.fault("garbled")

    async def hold(self) -> None:
        async for chunks in self.chunks():
            self.held += chunks

    def _read_whole(self, answer: Answer) -> None:
        if answer.status != 200:
            raise _worker_error(self._connection, answer)
        with self._connection.translating():
            self.body = msgspec.json.decode(answer.body)
            whole = msgspec.convert(self.body, _Whole)
        self.usage = whole.usage or self.usage
        for choice in whole.choices:
            self.choices[choice.index].add(choice.message, choice.logprobs)

    def _read_event(self, data: bytes) -> Chunk:
        event = _decode_event(data)
        if event.choices is None or event.error:
            raise self._stream_error(event.error, data)
        self.body = self.body or msgspec.json.decode(data)
        self.usage = event.usage or self.usage
        finishes = False
        for delta in event.choices:
            choice = self.choices[delta.index]
            choice.add(delta.delta, delta.logprobs)
            if delta.finish_reason:
                if delta.finish_reason in ("abort", "error"):
                    raise self._connection.fault("failed")
                choice.finished = True
            finishes |= choice.finished  # Some engines send a choice again with the usage.
        return Chunk(data, bool(event.choices), finishes)

    def _stream_error(self, error: Any, data: bytes) -> ApiError:
        # vLLM finds some faults of a request only after it has answered 200.
        status = error.get("code") if isinstance(error, dict) else None
        if isinstance(status, int) and not any(self.choices.values()):
            return _worker_error(self._connection, Answer(status, data, {}))
        return self._connection.fault("failed" if error else "garbled")

    async def _finish(self, content: aiohttp.StreamReader) -> None:
        if not self.choices or not all(choice.finished for choice in self.choices.values()):
            raise self._connection.fault("garbled")
        if not content.is_eof():  # A moment's wait for the last bytes saves the connection.
            with suppress(TimeoutError, aiohttp.ClientError):
                await asyncio.wait_for(content.wait_eof(), 0.05)
