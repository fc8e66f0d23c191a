"""Gives the guard and the worker the same bytes, in a form that no decoder reads differently."""

import asyncio
import io
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import msgspec
import pybase64
from blake3 import blake3
from cachetools import LRUCache
from PIL import ExifTags

from eta_gateway.images.fetch import Fetcher
from eta_gateway.method.turn import Picture
from eta_gateway.tasks import together
from eta_service.errors import ApiError
from eta_service.images import data_url_bytes, decode_image, decoding, is_data_url, open_image

CACHE_BYTES = 96 << 20
DECODER_THREADS = 2  # Each holds up to three copies of the largest image.
# Reading a header this short takes less than handing it to a thread, and cannot stall a stream.
INLINE_HEADER_BYTES, INLINE_FILE_BYTES = 4096, 1 << 20
LOSSLESS_PIXELS = 4_000_000  # Above this, PNG takes seconds and tens of megabytes.

_FILE_ENDS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
# These may follow the pixels, out of the header's sight, and can turn, hide or animate the picture.
_LATE_PNG_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt", b"tRNS", b"fdAT")


class _Form(NamedTuple):
    media_type: bytes
    rewritten: bytes = b""


class PictureLoader:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._decoders = ThreadPoolExecutor(DECODER_THREADS, "decode")
        # Every turn of a chat brings the earlier images again.
        self._forms = LRUCache[bytes, _Form](CACHE_BYTES, lambda form: len(form.rewritten) + 4096)

    async def load(
        self, urls: Mapping[str, str], reserve: Callable[[int], None]
    ) -> dict[str, Picture]:
        """The picture for each place in a request. `reserve` is told of the bytes that they add."""
        places: dict[str, list[str]] = {}
        for param, url in urls.items():  # A data URL is too long to be worth hashing here.
            places.setdefault(param if is_data_url(url) else url, []).append(param)
        one_decoder = asyncio.Lock()  # So that one request cannot take them all.

        async def load_one(params: list[str]) -> Picture:
            url = urls[params[0]]
            try:
                if is_data_url(url):
                    data = data_url_bytes(url)
                else:
                    data = await self._fetcher.fetch(url, reserve)
                digest = blake3(data).digest()
                async with one_decoder:
                    form = self._forms.get(digest) or await self._find_form(digest, data)
                reserve(len(form.rewritten))
            except ApiError as error:
                raise error.at(params[0]) from None
            data = form.rewritten or data
            # As ready JSON, it is not searched for characters to escape in every call.
            parts = b'"data:', form.media_type, b";base64,", pybase64.b64encode(data), b'"'
            reserve(len(data) * (len(params) - 1))
            return Picture(digest, data, msgspec.Raw(b"".join(parts)), params[0])

        pictures = await together(map(load_one, places.values()))
        loaded = zip(places.values(), pictures, strict=True)
        return {param: picture for params, picture in loaded for param in params}

    async def close(self) -> None:
        self._decoders.shutdown(wait=False, cancel_futures=True)
        await self._fetcher.close()

    async def _find_form(self, digest: bytes, data: bytes) -> _Form:
        form = None
        if len(data) < INLINE_FILE_BYTES and data.endswith(tuple(_FILE_ENDS.values())):
            with suppress(ApiError):  # The header may only be longer than that.
                form = _form_if_plain(data, INLINE_HEADER_BYTES)
        form = form or await asyncio.to_thread(_form_if_plain, data, len(data))
        if form is None:
            form = await asyncio.get_running_loop().run_in_executor(self._decoders, _rewrite, data)
        if len(form.rewritten) < CACHE_BYTES // 4:
            self._forms[digest] = form
        return form


def _form_if_plain(data: bytes, header_bytes: int) -> _Form | None:
    """Most images are already whole, opaque, upright and still: their header is enough to tell."""
    image = open_image(data[:header_bytes])
    end = _FILE_ENDS.get(image.format or "")
    if not (end and data.endswith(end)) or image.mode not in ("RGB", "L"):
        return None
    if image.format == "PNG":
        return None if any(chunk in data for chunk in _LATE_PNG_CHUNKS) else _Form(b"image/png")
    with decoding():
        upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return _Form(b"image/jpeg") if upright else None


def _rewrite(data: bytes) -> _Form:
    image = decode_image(data)
    image.info.clear()
    out = io.BytesIO()
    if image.width * image.height <= LOSSLESS_PIXELS:
        image.save(out, "PNG", compress_level=1)
        return _Form(b"image/png", out.getvalue())
    with decoding():  # JPEG cannot hold a side of more than 65,500 pixels.
        image.save(out, "JPEG", quality=92)
    return _Form(b"image/jpeg", out.getvalue())
