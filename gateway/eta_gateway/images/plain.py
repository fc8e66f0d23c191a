"""Most JPEGs and PNGs need no decoding: leaving parts out makes every decoder read them alike.

What stays is the first picture's own data. EXIF, XMP, colour profiles, gain maps, further pictures
and whatever follows the end all go. A file that may be turned, transparent or unusual is not plain.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import regex
from PIL import ExifTags

from eta_service.images import MAX_PIXELS, TURNS

MAX_PARTS = 8192  # A sound file has far fewer, and each is a step in Python.
MAX_SCANS = 64  # Each is a pass over all the pixels. Encoders write about ten.

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_KEPT = {b"IHDR", b"pHYs", b"IDAT", b"IEND"}
# These can turn, hide or animate the picture, even from behind the pixels.
_PNG_NEEDS_DECODING = {b"eXIf", b"tEXt", b"zTXt", b"iTXt", b"tRNS", b"acTL", b"fcTL", b"fdAT"}

_FRAMES = {0xC0, 0xC1, 0xC2}  # Baseline, extended and progressive.
_TABLES = {0xC4, 0xDB, 0xDD}
_END, _SCAN, _JFIF, _EXIF_OR_XMP, _ADOBE, _COMMENT = 0xD9, 0xDA, 0xE0, 0xE1, 0xEE, 0xFE
_METADATA = range(0xE1, 0xF0)
_MARKER_AFTER_SCAN = regex.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_XMP_TURN = regex.compile(rb"""tiff:Orientation(?:=["']|>)[2-8]""")


class Plain(NamedTuple):
    media_type: bytes
    spans: list[tuple[int, int]]
    """The start and end of each run of bytes to keep."""


class _NotPlainError(Exception):
    pass


def plain_form(data: bytes) -> Plain | None:
    try:
        if data.startswith(b"\xff\xd8"):
            return Plain(b"image/jpeg", _merged(_jpeg_spans(data)))
        if data.startswith(_PNG_SIGNATURE):
            return Plain(b"image/png", _merged(_png_spans(data)))
    except (_NotPlainError, struct.error):  # A decoder will say what, if anything, is wrong.
        pass
    return None


def _require(condition: object) -> None:
    if not condition:
        raise _NotPlainError


def _merged(spans: Iterator[tuple[int, int]]) -> list[tuple[int, int]]:
    runs = [next(spans)]
    for start, end in spans:
        if start == runs[-1][1]:
            runs[-1] = runs[-1][0], end
        else:
            runs.append((start, end))
    return runs


def _png_spans(data: bytes) -> Iterator[tuple[int, int]]:
    start = len(_PNG_SIGNATURE)
    yield 0, start
    width, height, depth, colour = struct.unpack_from(">IIBB", data, start + 8)
    _require(0 < width * height <= MAX_PIXELS and depth == 8 and colour in (0, 2))  # Grey or RGB.
    for index in range(MAX_PARTS):
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + length + 12
        _require(end <= len(data) and kind not in _PNG_NEEDS_DECODING)
        _require((kind == b"IHDR") == (index == 0))
        if kind in _PNG_KEPT:
            yield start, end
        if kind == b"IEND":
            return
        start = end
    raise _NotPlainError


def _jpeg_spans(data: bytes) -> Iterator[tuple[int, int]]:
    yield 0, 2
    start, frames, scans, exif_read = 2, 0, 0, False
    for _ in range(MAX_PARTS):
        lead, marker = struct.unpack_from("BB", data, start)
        _require(lead == 0xFF)
        if marker == _END:
            _require(frames == 1 and scans)
            yield start, start + 2
            return
        end = start + 2 + struct.unpack_from(">H", data, start + 2)[0]
        body = data[start + 4 : end]
        if marker == _SCAN:
            scans += 1
            following = _MARKER_AFTER_SCAN.search(data, end, concurrent=True)
            if not following or scans > MAX_SCANS:
                raise _NotPlainError
            end = following.start()
        elif marker in _FRAMES:
            frames += 1
            _require(_is_grey_or_ycbcr(body))
        elif marker == _ADOBE:  # Its last byte can say that the colours are not YCbCr.
            _require(body[11:12] == b"\x01")
        elif marker == _EXIF_OR_XMP and body.startswith(b"Exif\0\0"):
            _require(exif_read or not _may_turn(body[6:]))
            exif_read = True
        elif marker == _EXIF_OR_XMP:
            _require(not _XMP_TURN.search(body))
        else:
            _require(marker in _TABLES or marker in _METADATA or marker in (_JFIF, _COMMENT))
        # Under JFIF's marker, only the bare header stays: a longer one holds a thumbnail.
        if marker not in _METADATA and (marker != _JFIF or len(body) == 14):
            yield start, end
        start = end
    raise _NotPlainError


def _is_grey_or_ycbcr(frame: bytes) -> bool:
    """Decoders guess the colours from the components' names, and differ on all but the usual."""
    depth, height, width = struct.unpack_from(">BHH", frame)
    names = frame[6::3]
    usual = len(names) == 1 or names in (b"\1\2\3", b"\0\1\2")
    return bool(usual and depth == 8 and 0 < width * height <= MAX_PIXELS)


def _may_turn(exif: bytes) -> bool:
    """Pillow's reader copies every tag's value, which a hostile file can make gigabytes."""
    order = "<" if exif.startswith(b"II") else ">"
    [directory] = struct.unpack_from(f"{order}I", exif, 4)
    [count] = struct.unpack_from(f"{order}H", exif, directory)
    tags = struct.iter_unpack(f"{order}HHIH2x", exif[directory + 2 :][: 12 * count])
    short = 3
    return any(
        tag == ExifTags.Base.Orientation and (kind != short or value in TURNS)
        for tag, kind, _, value in tags
    )
