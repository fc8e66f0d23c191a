"""An answer as server-sent events. The worker's own chunks go out as the bytes they came in."""

import asyncio
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import msgspec
from starlette.types import Send

from eta_gateway.alignment import Aligned
from eta_gateway.api.reply import HttpReply
from eta_gateway.chat.request import Chat
from eta_gateway.draft import Chunk, Draft
from eta_gateway.record import Record
from eta_service.errors import ApiError
from eta_service.wire import SSE_DONE, JsonObject, sse_event

# Headers wait this long for the first output, so that an early fault keeps its status code.
# From then on a comment at this interval keeps proxies from closing a silent stream.
SILENCE_SECONDS = 10

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class StreamReply(HttpReply):
    def __init__(self, send: Send, chat: Chat, record: Record) -> None:
        super().__init__(send, chat, record)
        self._last_sent = time.monotonic()
        self._opened: set[int] = set()
        # A finishing chunk, and those after it, wait for the next choice or for the end:
        # the last one carries `eta`, and a stream that breaks must not look complete.
        self._tail: list[bytes] = []

    @contextmanager
    def keeping_alive(self) -> Iterator[None]:
        async def comment_on_silence() -> None:
            while True:
                await asyncio.sleep(self._last_sent + SILENCE_SECONDS - time.monotonic())
                if time.monotonic() - self._last_sent >= SILENCE_SECONDS:
                    await self._emit(b": keep-alive\n\n")

        task = asyncio.create_task(comment_on_silence())
        try:
            yield
        finally:
            task.cancel()

    async def relay(self, draft: Draft) -> None:
        await super().relay(draft)
        async for chunks in draft.chunks():
            await self._forward(chunks)

    async def release(self, draft: Draft, replaced: Collection[int]) -> None:
        await super().release(draft, replaced)
        held, draft.held = draft.held, []
        await self._forward(self._without(held, replaced) if replaced else held)

    async def write(self, choice: int, text: str) -> None:
        if text:
            await self._forward([self._delta(choice, {self._text_field: text}, None)])

    async def finish(self, choice: int, aligned: Aligned) -> None:
        await super().finish(choice, aligned)
        await self._forward([self._delta(choice, {}, self._finish_reason(choice))])

    async def close(self, eta: JsonObject) -> None:
        last, *rest = self._tail
        events = [sse_event(msgspec.json.decode(last) | {"eta": eta}), *map(_frame, rest)]
        options = self._chat.fields.stream_options
        if self._aligned and options and options.include_usage:
            events.append(sse_event(self._envelope([]) | {"usage": self._usage()}))
        await self._emit(b"".join([*events, SSE_DONE]), more=False)

    async def fail(self, error: ApiError) -> None:
        await self._emit(sse_event(error.body()), more=False)

    def _without(self, held: list[Chunk], replaced: Collection[int]) -> Iterator[Chunk]:
        for chunk in held:
            choices = msgspec.json.decode(chunk.data)["choices"]
            if kept := [choice for choice in choices if choice["index"] not in replaced]:
                yield self._chunk(kept)

    def _delta(self, index: int, delta: JsonObject, finish_reason: str | None) -> Chunk:
        if index not in self._opened:
            self._opened.add(index)
            delta = {"role": "assistant"} | delta
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._chunk([choice])

    def _chunk(self, choices: list[JsonObject]) -> Chunk:
        finishes = any(choice.get("finish_reason") for choice in choices)
        return Chunk(msgspec.json.encode(self._envelope(choices)), True, finishes)

    async def _forward(self, chunks: Iterable[Chunk]) -> None:
        ready: list[bytes] = []
        for chunk in chunks:
            if chunk.has_choice and self._tail:
                ready += self._tail
                self._tail = []
            waits = chunk.finishes_choice or self._tail
            (self._tail if waits else ready).append(chunk.data)
        if ready:
            if self._record.first_token_seconds is None:
                self._record.first_token_seconds = self._record.elapsed()
            await self._emit(_frame(b"\n\ndata: ".join(ready)))

    async def _emit(self, data: bytes, more: bool = True) -> None:
        self._last_sent = time.monotonic()
        if not self.started:
            self.started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


def _frame(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
