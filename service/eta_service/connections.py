"""Bounds what a client can hold without a request in progress, or by not reading its answer.

uvicorn limits neither the size of a request's head nor any wait but that of an idle connection.
"""

import asyncio
import socket
import struct
from collections import OrderedDict
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from eta_service.errors import ApiError

MAX_HEAD_BYTES = 32 << 10
MAX_HEADERS = 128
MAX_PIPELINED = 8
MAX_WAITING = 4096
HEAD_SECONDS = 20
STALL_SECONDS = 60
CHECK_SECONDS = 2
UNSENT_KERNEL_BYTES = 64 << 10


class Connections(ServerState):
    def __init__(self) -> None:
        super().__init__()
        self.waiting: OrderedDict[Connection, float] = OrderedDict()
        """Those with no request in progress, oldest first, and when the next one's head is due."""


class _HeadWithBody:
    """A response's transport. The head waits a turn of the loop, to share the body's write."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self.is_closing = transport.is_closing
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
            self._loop.call_soon(self.flush)
        elif self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        else:
            self._transport.write(data)

    def flush(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


class Connection(HttpToolsProtocol):
    server_state: Connections
    _answering: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # The kernel would take megabytes, and a slow reader's progress would not show for minutes.
        self._set_option(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_KERNEL_BYTES)
        self._head_room = MAX_HEAD_BYTES
        self._queued, self._progressed = 0, self.loop.time()
        self._next_check = self.loop.call_later(CHECK_SECONDS, self._check)
        self._wait_for_request(HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._next_check.cancel()
        self.server_state.waiting.pop(self, None)
        if self._answering:  # uvicorn tells only the last of pipelined requests.
            self._answering.disconnected = True
            self._answering.message_event.set()

    def data_received(self, data: bytes) -> None:
        """The parser gathers a header or a trailer in silence, so it gets only what has room."""
        rest: Any = memoryview(data)
        while rest and not self.transport.is_closing():
            piece, rest = rest[: self._head_room], rest[self._head_room :]
            self._head_room -= len(piece)
            super().data_received(piece)
            if not self._head_room or len(self.headers or ()) > MAX_HEADERS:
                self._refuse_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self in self.server_state.waiting:
            self.server_state.waiting[self] = self.loop.time() + HEAD_SECONDS

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            self._refuse_head()
        elif len(self.pipeline) >= MAX_PIPELINED:
            self._abort()
        if self.transport.is_closing():
            raise ConnectionAbortedError  # This stops the parser.
        self._head_room = MAX_HEAD_BYTES
        self.server_state.waiting.pop(self, None)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_room = MAX_HEAD_BYTES
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._refuse(ApiError(400, "invalid_http", msg))

    def on_response_complete(self) -> None:
        self._answering = None
        if not self.pipeline and not self.transport.is_closing():
            self.cycle.body.clear()  # After an early error, the rest of it gets the same time.
            self._wait_for_request(self.timeout_keep_alive)
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._progressed = self.loop.time()
        super().resume_writing()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        async def answer(*arguments: Any) -> None:
            try:
                await app(*arguments)
            except asyncio.CancelledError:
                if not self._end_unfinished(cycle):
                    raise
            else:
                self._end_unfinished(cycle)

        self._answering = cycle
        cycle.transport = _HeadWithBody(self.transport, self.loop)  # type: ignore[assignment]
        super()._start_asgi_task(cycle, answer)

    def _end_unfinished(self, cycle: RequestResponseCycle) -> bool:
        """An app gives up on its client by leaving the response unfinished. Say whether it did."""
        if cycle.response_complete or cycle.disconnected:
            return False
        if self.transport.get_write_buffer_size():
            self._abort()
        elif cycle.response_started:
            cycle.transport.close()
        cycle.disconnected = self.transport.is_closing()
        return cycle.disconnected

    def _wait_for_request(self, seconds: float) -> None:
        waiting = self.server_state.waiting
        waiting[self] = self.loop.time() + seconds
        if len(waiting) > MAX_WAITING:
            oldest, _ = waiting.popitem(last=False)
            oldest.transport.close()

    def _check(self) -> None:
        self._next_check = self.loop.call_later(CHECK_SECONDS, self._check)
        now, queued = self.loop.time(), self.transport.get_write_buffer_size()
        if not self._queued or queued < self._queued:
            self._progressed = now
        self._queued = queued
        if now - self._progressed > STALL_SECONDS:
            self._abort()
        elif now > self.server_state.waiting.get(self, now):
            self.transport.close()

    def _refuse_head(self) -> None:
        limits = f"{MAX_HEAD_BYTES:,} bytes, or of {MAX_HEADERS} headers"
        message = f"The request's URL and headers are over the limit of {limits}."
        self._refuse(ApiError(431, "headers_too_large", message))

    def _refuse(self, error: ApiError) -> None:
        if self.transport.is_closing():
            return
        if not (self._answering and self._answering.response_started):
            body = msgspec.json.encode(error.body())
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                "connection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()

    def _abort(self) -> None:
        """`close` would wait for the client to read. Not lingering frees the kernel's part too."""
        self._set_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def _set_option(self, level: int, option: int, value: int | bytes) -> None:
        with suppress(OSError):  # macOS refuses once the client has reset the connection.
            self.transport.get_extra_info("socket").setsockopt(level, option, value)
