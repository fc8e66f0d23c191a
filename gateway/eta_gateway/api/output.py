"""Sends a response: as one JSON body, or as a stream whose headers wait for its first output."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from starlette.types import Send

DECISION_HEADER = "x-eta-decision"
# Headers wait this long for the first output, so that an early fault keeps its status code.
# From then on a comment at this interval keeps proxies from closing a silent stream.
SILENCE_SECONDS = 10
# The server queues whatever it is given. In pieces, a body waits here, where it is counted.
PIECE_BYTES = 256 << 10

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Output:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._last_sent = 0.0
        self._clock = asyncio.get_running_loop().time
        self.started = False
        self.ending = False

    @contextmanager
    def keeping_alive(self) -> Iterator[None]:
        async def comment_on_silence() -> None:
            while True:
                await asyncio.sleep(self._last_sent + SILENCE_SECONDS - self._clock())
                if self._clock() - self._last_sent >= SILENCE_SECONDS:
                    await self.stream(b": keep-alive\n\n")

        self._last_sent = self._clock()
        task = asyncio.create_task(comment_on_silence())
        try:
            yield
        finally:
            task.cancel()

    async def stream(self, data: bytes) -> None:
        self._last_sent = self._clock()
        if not self.started:
            await self._start(_STREAM_HEADERS)
        await self._write(data, more=True)

    async def end_stream(self, parts: Sequence[bytes | memoryview]) -> None:
        if not self.started:
            await self._start(_STREAM_HEADERS)
        await self._end(parts)

    async def whole(self, parts: Sequence[bytes | memoryview], decision: str | None = None) -> None:
        length = sum(map(len, parts))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)]
        if decision:
            headers.append((DECISION_HEADER.encode(), decision.encode()))
        await self._start(headers)
        await self._end(parts)

    async def _end(self, parts: Sequence[bytes | memoryview]) -> None:
        self.ending = True
        if sum(map(len, parts)) <= PIECE_BYTES:
            await self._write(b"".join(parts), more=False)
            return
        for part in parts:
            for start in range(0, len(part), PIECE_BYTES):
                await self._write(bytes(part[start : start + PIECE_BYTES]), more=True)
                await asyncio.sleep(0)
        await self._write(b"", more=False)

    async def _write(self, data: bytes, *, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
