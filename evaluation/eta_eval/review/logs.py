"""Reads the entries out of review logs, and out of captured output that holds other lines too."""

import gzip
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from eta_gateway.telemetry.review_log import FORMAT, Entry
from eta_service.errors import CommandError

STANDARD_INPUT = Path("-")

Warn = Callable[[str], None]


class _Marked(msgspec.Struct):
    eta_review: int | None = None


_decode_mark = msgspec.json.Decoder(_Marked).decode
_decode_entry = msgspec.json.Decoder(Entry).decode


def read_logs(paths: Sequence[Path], wanted: Callable[[Entry], bool], warn: Warn) -> list[Entry]:
    """The newest first. An entry that rotation has left in two files counts once."""
    entries = (entry for path in paths for entry in _entries(path, warn) if wanted(entry))
    distinct = {(entry.time, entry.request_id): entry for entry in entries}
    return [distinct[key] for key in sorted(distinct, reverse=True)]


def _entries(path: Path, warn: Warn) -> Iterator[Entry]:
    number, found, damaged = 0, 0, []
    for number, line in enumerate(_lines(path, warn), 1):
        record = line[line.find(b"{") :]  # Docker and kubectl can put a name or a time before it.
        if b'"eta_review"' not in record:
            continue
        try:
            format_ = _decode_mark(record).eta_review
            if format_ == FORMAT:
                yield _decode_entry(record)
                found += 1
            elif format_ is not None:
                cause = f"is in review format {format_}, and this eta reads format {FORMAT}"
                raise CommandError(f"{path}, line {number} {cause}: upgrade eta.")
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            damaged.append(f"line {number}: {error}")
    if damaged:
        warn(f"{path}: torn or damaged lines left out: {len(damaged)}. The first is {damaged[0]}")
    elif number and not found:
        warn(f"{path} has no review entries. They are lines of JSON in UTF-8, plain or in a .gz.")


def _lines(path: Path, warn: Warn) -> Iterator[bytes]:
    if path == STANDARD_INPUT:
        yield from sys.stdin.buffer
        return
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from file
    except (EOFError, zlib.error):
        warn(f"{path} is cut short or damaged, and is read only up to there.")
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror or 'it is not gzip'}.") from None
