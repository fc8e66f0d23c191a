"""One HTTP client for all three back ends. aiohttp's exceptions stop here.

It is aiohttp because httpx costs several times the CPU for each call: see docs/performance.md.
"""

import asyncio
import io
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import aiohttp
import msgspec
from opentelemetry.instrumentation.utils import suppress_instrumentation
from yarl import URL

from eta_gateway.backends.messages import Answer, BackendError, Call, Fault, Interceptor
from eta_service.logs import request_id
from eta_service.wire import REQUEST_ID_HEADER

T = TypeVar("T")

CONNECT_SECONDS = 5
IDLE_SECONDS = 4  # vLLM and llama.cpp close an idle connection after 5; a request would race that.
# A Kubernetes Service balances connections, not requests: new replicas need new connections.
RECONNECT_SHARE = 0.02
MAX_SPARE_PINS = 64
JOINED_BYTES = 16 << 10  # Up to here, one write of a body is cheaper than sharing its parts.
UNCUT_BYTES, PIECE_BYTES = 1 << 20, 256 << 10  # Other requests get a turn between two pieces.


@dataclass
class Connection:
    name: str
    url: str
    timeout: float
    repeatable: bool
    """Whether a request that may have arrived can be sent again."""
    ping_path: str
    on_fault: Callable[[str, Fault], None]
    intercept: Interceptor | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    pinned_idle_seconds: float | None = None
    """How long the server keeps an idle connection, if longer than an engine does."""
    pinned: bool = False

    def __post_init__(self) -> None:
        self._whole = aiohttp.ClientTimeout(
            self.timeout, sock_connect=CONNECT_SECONDS, ceil_threshold=math.inf
        )
        self._streamed = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=self.timeout)
        self._idle_seconds = idle = (self.pinned and self.pinned_idle_seconds) or IDLE_SECONDS
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=1 if self.pinned else 0, keepalive_timeout=idle),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"content-type": "application/json", "accept-encoding": "identity"},
            auto_decompress=False,
        )
        self.translating = _Translating(self.fault)
        self._spare_pins: list[Connection] = []
        self._idle_since: float | None = None

    @property
    def origin(self) -> str:
        """The address without any credentials, for logs."""
        return str(URL(self.url).origin())

    @asynccontextmanager
    async def pin(self) -> AsyncIterator["Connection"]:
        """A connection of its own, so that calls made in turn reach one replica and its cache."""
        pinned = self._spare_pins.pop() if self._spare_pins else replace(self, pinned=True)
        pinned._idle_since = None
        keeping_open = asyncio.create_task(pinned._keep_open())
        try:
            yield pinned
        finally:
            keeping_open.cancel()
            wanted = len(self._spare_pins) < MAX_SPARE_PINS and not self._session.closed
            if wanted and random.random() >= RECONNECT_SHARE:
                self._spare_pins.append(pinned)
            else:
                await pinned.close()

    async def call(
        self,
        path: str,
        *body: bytes,
        headers: Mapping[str, str] | None = None,
        on_read: Callable[[int], None] | None = None,
    ) -> Answer:
        """POST the parts of `body` as one, or GET. `on_read` is told the size of what arrives."""

        async def send() -> Answer:
            self._idle_since = None
            with self.translating:
                got = await self._send(path, body, headers, self._whole)
                # Reading releases the connection, or closes it if that fails or is cancelled.
                data = await (_read(got, on_read) if on_read else got.read())
            self._idle_since = time.monotonic()
            return Answer(got.status, data, got.headers)

        if self.intercept and body:
            return await self.intercept(Call(self.name, self.url + path, body), send)
        return await send()

    async def open(self, path: str, body: bytes) -> aiohttp.ClientResponse:
        """Start a streamed call. Read it under `translating`, and release it."""
        with self.translating:
            async with asyncio.timeout(self.timeout):  # sock_read does not cover the upload.
                return await self._send(path, (body,), None, self._streamed)

    def read(self, answer: Answer, shape: type[T]) -> T:
        """The body of a 200. Any other status or shape is the back end's fault."""
        if answer.status != 200:
            raise self.fault_for(answer.status)
        with self.translating:  # msgspec refuses NaN, Infinity, null and 1e999 as a float.
            return msgspec.json.decode(answer.body, type=shape)

    def fault(self, fault: Fault, detail: str = "") -> BackendError:
        self.on_fault(self.name, fault)
        return BackendError(self.name, fault, detail)

    def fault_for(self, status: int) -> BackendError:
        if status in (401, 403) and self.name == "worker":
            return self.fault("failed", f" (HTTP {status}): check ETA_WORKER_API_KEY")
        return self.fault("overloaded" if status in (429, 503) else "failed", f" (HTTP {status})")

    async def close(self) -> None:
        await self._session.close()
        while self._spare_pins:
            await self._spare_pins.pop().close()

    async def _keep_open(self) -> None:
        """The wait between two calls can outlast the server's patience with an idle connection."""
        pause = self._idle_seconds / 3
        while True:
            await asyncio.sleep(pause)
            if self._idle_since and time.monotonic() - self._idle_since >= pause:
                with suppress(aiohttp.ClientError, OSError), suppress_instrumentation():
                    await (await self._send(self.ping_path, (), None, self._whole)).read()

    async def _send(
        self,
        path: str,
        body: tuple[bytes, ...],
        extra: Mapping[str, str] | None,
        limits: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        headers = {**self.headers, **(extra or {})}
        if current := request_id.get():
            headers[REQUEST_ID_HEADER] = current
        if not self.pinned and random.random() < RECONNECT_SHARE:
            headers["connection"] = "close"
        size = sum(map(len, body))
        in_pieces = size > (JOINED_BYTES if len(body) > 1 else UNCUT_BYTES)
        if in_pieces:
            headers["content-length"] = str(size)

        def attempt() -> Awaitable[aiohttp.ClientResponse]:
            return self._session.request(
                "POST" if body else "GET",
                self.url + path,
                data=_pieces(body) if in_pieces else b"".join(body) if body else None,
                headers=headers,
                timeout=limits,
                allow_redirects=False,
            )

        try:
            return await attempt()
        except aiohttp.ClientConnectorError:
            pass  # Nothing was sent, and another replica may answer.
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            if not self.repeatable:
                raise
        return await attempt()


@dataclass(frozen=True, slots=True)
class _Translating:
    """Turns what aiohttp or a decoder raises in a `with` block into the back end's fault."""

    fault: Callable[[Fault], BackendError]

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        match error:
            case None:
                return
            case aiohttp.ClientConnectorError() | aiohttp.ConnectionTimeoutError():
                raise self.fault("unreachable") from None
            case TimeoutError():
                raise self.fault("timeout") from None
            case aiohttp.ClientError() | aiohttp.http.HttpProcessingError() | OSError():
                raise self.fault("garbled") from None
            case msgspec.MsgspecError() | UnicodeError() | RecursionError():
                raise self.fault("garbled") from None


async def _read(response: aiohttp.ClientResponse, on_read: Callable[[int], None]) -> bytes:
    if response.content.is_eof():  # As with most answers, it came with its headers.
        on_read(response.content.total_bytes)
        return await response.read()
    data = io.BytesIO()
    try:
        while piece := await response.content.readany():
            on_read(len(piece))
            data.write(piece)
    finally:
        response.release()
    return data.getvalue()


async def _pieces(body: tuple[bytes, ...]) -> AsyncIterator[memoryview]:
    for part in body:
        for start in range(0, len(part), PIECE_BYTES):
            yield memoryview(part)[start : start + PIECE_BYTES]
