"""Reading JSON text as its consumer will."""

import codecs
import json
import re
from collections.abc import Iterator

SLICE_CHARS = 1 << 16  # Other threads can run between two slices of a huge text.

_STRAY_BACKSLASH = re.compile(r"\\(?!u[0-9a-fA-F]{4}|[/bfnrt])")


def decode_json_escapes(text: str) -> str:
    """Decode the escapes in place. Parsing would fail on cut-off JSON and drop repeated keys."""
    if "\\" not in text:
        return text
    # By way of UTF-16, a surrogate pair that a slice has cut is joined, and half a pair replaced.
    units = (_decode(piece).encode("utf-16-le", "surrogatepass") for piece in _slices(text))
    return "".join(codecs.iterdecode(units, "utf-16-le", "replace"))


def _slices(text: str) -> Iterator[str]:
    """Pieces that cut no escape, and in which every backslash starts an escape or is stray."""
    rest = ""
    for start in range(0, len(text), SLICE_CHARS):
        piece = (rest + text[start : start + SLICE_CHARS]).replace("\\\\", "\\u005c")
        unfinished = piece.rfind("\\", -5)
        piece, rest = (piece, "") if unfinished < 0 else (piece[:unfinished], piece[unfinished:])
        yield piece
    yield rest


def _decode(piece: str) -> str:
    piece = _STRAY_BACKSLASH.sub(r"\\\\", piece.replace('\\"', '"')).replace('"', '\\"')
    decoded: str = json.loads(f'"{piece}"', strict=False)
    return decoded
