"""Gives the guard and the worker the same bytes, in a form that no decoder reads differently."""

import asyncio
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import msgspec
import pybase64
from blake3 import blake3
from cachetools import RRCache

from eta_gateway.images.decoder import Decoder
from eta_gateway.images.decoder_process import LIMITS
from eta_gateway.images.fetch import Fetcher
from eta_gateway.images.plain import Plain, plain_form
from eta_gateway.images.rewrite import FULL_SIZE_PIXELS, Rewritten
from eta_gateway.method.turn import Picture
from eta_service.errors import ApiError
from eta_service.images import data_url_pieces, is_data_url
from eta_service.tasks import together

CACHE_BYTES = 40 << 20
# The loop gets a turn after this many bytes. A multiple of three, so that base64 can be joined.
STEP_BYTES = 3 << 18
AT_ONCE_BYTES = 4 << 20  # Copying this much takes about two milliseconds, and needs no steps.

Piece = bytes | memoryview


class _File(NamedTuple):
    digest: bytes
    media_type: bytes
    data: bytes


class PictureLoader:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._small, self._large = Decoder("small"), Decoder("large")
        self._encoding = asyncio.Lock()
        # Every turn of a chat brings the earlier images again, in order. Once they no longer fit,
        # evicting the oldest would miss on every one. Evicting at random misses on a few more.
        self._forms = RRCache[bytes, Plain | Rewritten](CACHE_BYTES, getsizeof=_size)

    async def load(
        self, urls: Mapping[str, str], reserve: Callable[[int], None], owner: str | None = None
    ) -> dict[str, Picture]:
        """The picture for each place in a request.

        `reserve` is told of the bytes that they add, once the caller has dropped the data URLs
        that it gave. Owners take turns at the decoders.
        """
        places: dict[str, list[str]] = {}
        for param, url in urls.items():  # A data URL is too long to be worth hashing here.
            places.setdefault(param if is_data_url(url) else url, []).append(param)
        account = _Account(reserve)
        one_at_a_time = asyncio.Lock()  # So that a request has one place in any queue.

        async def load_one(param: str) -> _File:
            url = urls[param]
            try:
                if not is_data_url(url):
                    data = await self._fetcher.fetch(url, account.add, owner)
                async with one_at_a_time:
                    if is_data_url(url):
                        account.add(size := len(url) * 3 // 4)
                        data = await _joined(data_url_pieces(url), size)
                    file = await self._one_form(data, owner)
                    account.add(len(file.data) - len(data))
                    if len(places) > 1:
                        await asyncio.sleep(0)
                    return file
            except ApiError as error:
                raise error.at(param) from None

        files = await together(load_one(params[0]) for params in places.values())
        account.add(-sum(len(url) for url in urls.values() if is_data_url(url)))
        # Each place has a copy of its own in the worker's request.
        loaded = list(zip(places.values(), files, strict=True))
        url_bytes = sum(len(params) * _url_size(file) for params, file in loaded)
        account.add(url_bytes)
        pictures: dict[str, Picture] = {}
        # Until the caller drops its data URLs, ours are beside them: one large request at a time.
        async with self._encoding if url_bytes > AT_ONCE_BYTES else nullcontext():
            for params, file in loaded:
                if pictures:
                    await asyncio.sleep(0)
                data_url = msgspec.Raw(await _joined(_as_json_string(file), _url_size(file)))
                picture = Picture(file.digest, file.data, data_url, params[0])
                pictures |= dict.fromkeys(params, picture)
        return pictures

    async def close(self) -> None:
        await self._small.close()
        await self._large.close()
        await self._fetcher.close()

    async def _one_form(self, data: bytes, owner: str | None) -> _File:
        hasher = blake3()
        await _paced(_steps(data), hasher.update)
        digest = hasher.digest()
        form = self._forms.get(digest)
        if form is None:
            quick = len(data) <= STEP_BYTES
            form = plain_form(data) if quick else await asyncio.to_thread(plain_form, data)
            if form:
                self._remember(digest, form)
            else:
                form = await self._rewrite(digest, data, owner)
        if isinstance(form, Rewritten):
            data = form.data
        elif form.spans != [(0, len(data))]:
            view = memoryview(data)
            kept = (step for start, end in form.spans for step in _steps(view[start:end]))
            data = await _joined(kept, sum(end - start for start, end in form.spans))
        return _File(digest, form.media_type, data)

    async def _rewrite(self, digest: bytes, data: bytes, owner: str | None) -> Plain | Rewritten:
        """The small decoder reads the header first, and passes on what it cannot do."""
        fits_small = len(data) < LIMITS["small"].memory // 3
        huge = not fits_small
        for decoder in (self._small, self._large) if fits_small else (self._large,):
            async with decoder.turn((owner, huge)):
                if known := self._forms.get(digest):  # From a request that was ahead in the queue.
                    return known
                report, rewritten = await decoder.rewrite(data)
                huge = report.pixels is None or report.pixels > FULL_SIZE_PIXELS
                if huge and decoder is self._large:
                    decoder.stop()  # Some libraries keep memory that the next one would need.
            if report.media_type:
                return self._remember(digest, Rewritten(report.media_type, rewritten))
        raise ApiError(400, *report.error or ("image_too_large", _TOO_MUCH))

    def _remember(self, digest: bytes, form: Plain | Rewritten) -> Plain | Rewritten:
        if _size(form) < CACHE_BYTES // 4:
            self._forms[digest] = form
        return form


_TOO_MUCH = (
    f"The image is damaged, or cannot be decoded within {LIMITS['large'].memory >> 20} MiB and "
    f"{LIMITS['large'].cpu_seconds} seconds. Send it with fewer pixels, or as a JPEG."
)


class _Account:
    """Reserves the most that has been held at once, since a reservation cannot be given back."""

    def __init__(self, reserve: Callable[[int], None]) -> None:
        self._reserve = reserve
        self._spare = 0

    def add(self, size: int) -> None:
        if size > self._spare:
            self._reserve(size - self._spare)
        self._spare = max(self._spare - size, 0)


def _size(form: Plain | Rewritten) -> int:
    return 1024 + (len(form.data) if isinstance(form, Rewritten) else 128 * len(form.spans))


def _url_size(file: _File) -> int:
    return len(file.data) * 4 // 3 + 32


def _as_json_string(file: _File) -> Iterator[bytes]:
    """As ready JSON, it is not searched for characters to escape in every call."""
    yield b'"data:%b;base64,' % file.media_type
    yield from map(pybase64.b64encode, _steps(file.data))
    yield b'"'


def _steps(data: Piece) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[start : start + STEP_BYTES] for start in range(0, len(view), STEP_BYTES))


async def _paced(pieces: Iterable[Piece], use: Callable[[Piece], object]) -> None:
    done = 0
    for piece in pieces:
        use(piece)
        if (done := done + len(piece)) >= STEP_BYTES:
            done = 0
            await asyncio.sleep(0)


async def _joined(pieces: Iterable[Piece], at_most: int) -> bytes:
    if at_most <= AT_ONCE_BYTES:
        return b"".join(pieces)
    file = io.BytesIO(bytes(at_most))  # Growing would copy all of it in one step.
    await _paced(pieces, file.write)
    file.truncate()
    return file.getvalue()
