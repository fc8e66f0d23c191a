"""One way to read an image, so that the guard and the worker cannot see different pictures."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pillow_heif
import pybase64
from PIL import ExifTags, Image, UnidentifiedImageError

from eta_service.errors import ApiError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "HEIF")
MAX_PIXELS = 8192 * 8192
BASE64_STEP = 1 << 20
# What makes a picture upright, for each value of EXIF's orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the lower limit.


def bad_image(reason: str) -> ApiError:
    return ApiError(400, "invalid_image", reason)


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def data_url_bytes(url: str) -> bytes:
    """The payload of a `data:` URL. Its media type is ignored: the bytes say what they are."""
    return b"".join(data_url_pieces(url))


def data_url_pieces(url: str) -> Iterator[bytes]:
    """The same in pieces, so that an event loop can do other work between them."""
    payload = url.find(",") + 1
    if not url[max(payload - 8, 0) : payload].lower().endswith(";base64,"):
        raise bad_image("A data URL must have the form data:image/png;base64,<data>.")
    rest = b""
    try:
        for start in range(payload, len(url), BASE64_STEP):
            text = url[start : start + BASE64_STEP]
            if not rest and (piece := _strict_base64(text)):
                yield piece
                continue
            digits = rest + text.encode("ascii").translate(None, b" \t\r\n=")
            whole = len(digits) - len(digits) % 4
            rest = digits[whole:]
            yield pybase64.b64decode(digits[:whole], validate=True)
        if rest:
            yield pybase64.b64decode(rest.ljust(4, b"="), validate=True)
    except ValueError:
        raise bad_image("The data URL does not hold valid base64.") from None


def _strict_base64(text: str) -> bytes | None:
    """Several times faster than looking for line breaks first."""
    with suppress(ValueError):
        return pybase64.b64decode(text, validate=True)
    return None


def open_image(file: bytes | io.BytesIO) -> Image.Image:
    """Read the header alone, and check the format and the size."""
    with decoding():
        image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS)
        check_pixels(*image.size)
    return image


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large()


def decode_image(data: bytes) -> Image.Image:
    """The first frame, upright and opaque."""
    image = open_image(data)
    with decoding():
        image.load()
        turn = turn_of(image)
        image = opaque(image)
        return image if turn is None else image.transpose(turn)


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """Sound pixels with unreadable EXIF count as upright, as they do in a browser."""
    with suppress(Exception):
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def opaque(image: Image.Image) -> Image.Image:
    """In 8-bit RGB, with white behind any transparency."""
    if image.mode.startswith("I"):  # Converting 16-bit grey would clip it, not scale it.
        image = image.point(lambda level: level / 257 + 0.5).convert("L")
        image.info.clear()
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas


@contextmanager
def decoding() -> Iterator[None]:
    """Turn whatever a decoder raises on bad bytes into the client's error."""
    try:
        yield
    except Image.DecompressionBombError:
        raise _too_large() from None
    except UnidentifiedImageError:
        raise bad_image(
            "The file is not a JPEG, PNG, WebP, GIF, BMP, AVIF or HEIC image."
        ) from None
    except (MemoryError, ApiError):
        raise
    except Exception as error:
        raise bad_image(f"The image is damaged: {error}") from None


def _too_large() -> ApiError:
    message = f"The image is over the limit of {MAX_PIXELS:,} pixels."
    return ApiError(400, "image_too_large", message)
