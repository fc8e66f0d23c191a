"""Reading a request within limits, and noticing when its client has gone."""

import asyncio
import io
import re
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import islice
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from eta_service.errors import ApiError, bad_request

T = TypeVar("T")

BODY_SECONDS = 120
GUNZIP_STEP_BYTES = 512 << 10
MAX_GZIP_MEMBERS = 1024
MAX_ESCAPES_TO_MEND = 100_000

# A surrogate pair, half of one (the group), or any other escape, such as that of a backslash.
_ESCAPE = re.compile(
    rb"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u([dD][89a-fA-F][0-9a-fA-F]{2})|.)", re.DOTALL
)
_REPLACEMENT = bytearray(b"fffd")


async def read_body(
    request: Request, limit: int, on_read: Callable[[int], None] | None = None
) -> bytes:
    """Read and decode at most `limit` bytes, telling `on_read` the size of each decoded piece."""
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = io.BytesIO()  # It gives up its bytes without a copy.
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in _decoded(request, limit):
                _check_size(body.tell() + len(piece), limit)
                if on_read:
                    on_read(len(piece))
                body.write(piece)
    except TimeoutError:
        message = f"The request body did not arrive within {BODY_SECONDS} seconds."
        raise ApiError(408, "body_timeout", message) from None
    except zlib.error as error:
        raise bad_request(f"The request body is not the gzip that it claims: {error}") from None
    return body.getvalue()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The request body is over the limit of {limit:,} bytes."
        raise ApiError(413, "body_too_large", message)


def _decoded(request: Request, limit: int) -> AsyncIterator[bytes]:
    encoding = ", ".join(request.headers.getlist("content-encoding")).lower()
    if encoding in ("", "identity"):
        return request.stream()
    if encoding in ("gzip", "x-gzip"):
        return _gunzip(request.stream(), limit)
    message = f"Content-Encoding {encoding!r} is not supported: send the body plain or as gzip."
    error = ApiError(415, "unsupported_encoding", message)
    error.headers["accept-encoding"] = "gzip"
    raise error


async def _gunzip(pieces: AsyncIterator[bytes], limit: int) -> AsyncIterator[bytes]:
    member, members, size = zlib.decompressobj(16 + zlib.MAX_WBITS), 1, 0
    async for piece in pieces:
        _check_size(size := size + len(piece), limit)
        while piece:
            if member.eof:
                member, members = zlib.decompressobj(16 + zlib.MAX_WBITS), members + 1
                if members > MAX_GZIP_MEMBERS:
                    raise zlib.error(f"it has over {MAX_GZIP_MEMBERS:,} members")
            yield member.decompress(piece, GUNZIP_STEP_BYTES)
            piece = member.unused_data if member.eof else member.unconsumed_tail
            await asyncio.sleep(0)
    if not member.eof:
        raise zlib.error("it ends early")


def decode_json(body: bytes, shape: type[T]) -> T:
    """Half an emoji, as JavaScript leaves when it cuts a string, becomes U+FFFD."""
    try:
        try:
            return msgspec.json.decode(body, type=shape)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return msgspec.json.decode(_without_lone_surrogates(body), type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise bad_request(f"Invalid request body: {error}") from None
    except RecursionError:
        raise bad_request("Invalid request body: JSON is nested too deeply.") from None


def _without_lone_surrogates(body: bytes) -> bytearray:
    mended = bytearray(body)
    for escape in islice(_ESCAPE.finditer(body), MAX_ESCAPES_TO_MEND):
        if escape.lastindex:
            start, end = escape.span(1)
            mended[start:end] = _REPLACEMENT
    return mended


@asynccontextmanager
async def cancel_on_disconnect(
    receive: Receive, seconds: float | None = None
) -> AsyncIterator[None]:
    """Cancel the block if the client hangs up (ClientDisconnect) or time is up (TimeoutError).

    Read the body first. ASGI reports a finished response as a disconnect too, so await nothing
    in the block after the response has ended.
    """
    task = asyncio.current_task()
    assert task
    earlier_cancellations, disconnected = task.cancelling(), False

    async def watch() -> None:
        nonlocal disconnected
        while (await receive())["type"] != "http.disconnect":
            pass
        disconnected = True
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(seconds):
            yield
    except asyncio.CancelledError:
        if disconnected and task.cancelling() == earlier_cancellations + 1:  # By `watch` alone.
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
        if disconnected:
            task.uncancel()
