"""Turns any image into its first frame, upright and opaque, as a JPEG or PNG without metadata."""

import io
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import pillow_heif
from PIL import Image

from eta_service.images import TURNS, check_pixels, decoding, opaque, open_image, turn_of

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# A picture above the first is shrunk by a whole factor to at most the second, a strip at a time,
# since two whole copies of it would not fit a decoder's memory.
FULL_SIZE_PIXELS, SHRUNK_PIXELS = 4096 * 4096, 4096 * 3072
STRIP_PIXELS = 1 << 18
MAX_PNG_BYTES = 8 << 20  # More than a screenshot takes: this is a photograph.
JPEG_QUALITIES = 90, 80, 65, 50, 30  # The first is kept that leaves the file small enough.
JPEG_SIDE = 65_500
SMALL_ENOUGH_BYTES = 48 << 10

Box = tuple[int, int, int, int]
Unturned = tuple[Image.Image, Image.Transpose | None]


class Rewritten(NamedTuple):
    media_type: bytes
    data: bytes


def rewrite(file: io.BytesIO, on_size: Callable[[int], None], *, small: bool) -> Rewritten:
    """Closes `file` as soon as it can. `on_size` is told the pixels before any is decoded."""
    head, size = file.getvalue()[:16], len(file.getvalue())
    webp = head[8:12] == b"WEBP"
    lossless = head.startswith((b"\x89PNG", b"GIF", b"BM")) or (webp and _is_lossless_webp(file))
    with decoding():
        shrunk = _shrunk_webp(file.getvalue(), on_size) if webp and not small else None
        image, turn = shrunk or _read(file, on_size)
        if turn is not None:
            image = image.transpose(turn)
        if lossless and (png := _as_png(image)):
            return Rewritten(b"image/png", png)
        growth = 2 if head.startswith(b"\xff\xd8") else 4  # Newer formats take fewer bytes.
        return Rewritten(b"image/jpeg", _as_jpeg(image, max(growth * size, SMALL_ENOUGH_BYTES)))


def _read(file: io.BytesIO, on_size: Callable[[int], None]) -> Unturned:
    image = open_image(file)
    on_size(image.width * image.height)
    if image.format == "HEIF":  # Pillow would copy all of libheif's pixels. They come upright.
        return _flat_heif(pillow_heif.open_heif(file, remove_stride=False)), None
    if image.format in ("JPEG", "MPO") and _factor(image.size) > 1:
        image.draft(None, (image.width // 2, image.height // 2))
    image.load()
    turn = turn_of(image)
    file.close()
    return _flat(image.size, image.crop), turn


def _flat_heif(heif: pillow_heif.HeifFile) -> Image.Image:
    pixels = memoryview(heif.data)

    def strip(box: Box) -> Image.Image:
        _, top, width, bottom = box
        rows = pixels[top * heif.stride :]
        return Image.frombytes(
            heif.mode, (width, bottom - top), rows, "raw", heif.mode, heif.stride
        )

    return _flat(heif.size, strip)


def _shrunk_webp(data: bytes, on_size: Callable[[int], None]) -> Unturned | None:
    """Pillow holds four whole copies of a WebP. libvips can shrink a large one as it decodes."""
    import pyvips

    pyvips.cache_set_max(0)
    header = pyvips.Image.webpload_buffer(data)
    size = header.width, header.height
    turn = TURNS.get(header.get("orientation")) if header.get_typeof("orientation") else None
    del header  # It has set room aside for all the pixels.
    check_pixels(*size)
    on_size(math.prod(size))
    if (factor := _factor(size)) == 1:
        return None
    shrunk = pyvips.Image.webpload_buffer(data, scale=1 / factor, access="sequential")
    region = pyvips.Region.new(shrunk)

    def strip(box: Box) -> Image.Image:
        _, top, width, bottom = box
        rows = region.fetch(0, top, width, bottom - top)
        return Image.frombytes("RGBA"[: shrunk.bands], (width, bottom - top), rows)

    return _flat((shrunk.width, shrunk.height), strip), turn


def _is_lossless_webp(file: io.BytesIO) -> bool:
    """Each frame is a chunk of one of two kinds, and the first frame decides."""
    chunk = re.search(rb"VP8[L ]", file.getvalue())
    return bool(chunk and chunk[0] == b"VP8L")


def _factor(size: tuple[int, int]) -> int:
    pixels = math.prod(size)
    return 1 if pixels <= FULL_SIZE_PIXELS else math.ceil(math.sqrt(pixels / SHRUNK_PIXELS))


def _flat(size: tuple[int, int], strip: Callable[[Box], Image.Image]) -> Image.Image:
    (width, height), factor = size, _factor(size)
    canvas = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    rows = factor * math.ceil(STRIP_PIXELS / width / factor)
    for top in range(0, height, rows):
        piece = opaque(strip((0, top, width, min(top + rows, height))))
        canvas.paste(piece.reduce(factor), (0, top // factor))
    return canvas


class _SmallFile(io.BytesIO):
    def write(self, data: "ReadableBuffer", /) -> int:
        if self.tell() > MAX_PNG_BYTES:
            raise OverflowError
        return super().write(data)


def _as_png(image: Image.Image) -> bytes | None:
    with suppress(OverflowError):
        image.save(file := _SmallFile(), "PNG", compress_level=2)
        return file.getvalue()
    return None


def _as_jpeg(image: Image.Image, wanted_bytes: int) -> bytes:
    image.thumbnail((JPEG_SIDE, JPEG_SIDE))
    for quality in JPEG_QUALITIES:
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        if file.tell() <= wanted_bytes:
            break
    return file.getvalue()
