"""The review log: its stored format, and a writer that never holds up a request.

It is the one place where the gateway keeps users' text. `eta review` reads it.
"""

import io
import os
import stat
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from eta_service.errors import StartupError

FORMAT = 1
STANDARD_OUTPUT = "-"
MAX_WAITING_BYTES = 32 << 20
CLOSE_SECONDS = 2

DropReason = Literal["backlog", "write_error"]


class ScoredText(Struct):
    text: str
    """Exactly what the reward guard was given."""
    score: float | None = None


class ReviewedChoice(Struct):
    draft: list[ScoredText]
    """Content, reasoning and tool calls are scored apart, so a draft may have several texts."""
    first_flagged: str | None = None
    """The sentence at which a stream was first flagged."""
    delivered: str | None = None
    """What the client got, if that was not the whole draft as it stands."""


class ReviewedImage(Struct):
    digest: str
    """In hexadecimal, of the file as the client gave it."""
    score: float | None = None


class GuardUsed(Struct):
    model: str
    threshold: float
    """The one in force for this request."""


class Entry(Struct, kw_only=True):
    """One line. A new field with a default keeps the format; any other change needs a new one."""

    eta_review: int = FORMAT
    """The format. Its name tells these lines from others on standard output."""
    time: Annotated[datetime, Meta(tz=True)] = msgspec.field(
        default_factory=lambda: datetime.now(UTC)
    )
    request_id: str
    key: str | None = None
    """The key's name."""
    decision: str | None
    """None if the request ended without an answer, and `error` then has the code."""
    error: str | None = None
    reason: str | None = None
    shadow: bool = False
    shadow_action: str | None = None
    """What enforcing would have done."""
    question: str
    choices: list[ReviewedChoice]
    images: list[ReviewedImage] = []
    clip: GuardUsed | None = None
    reward: GuardUsed | None = None


class ReviewLog:
    """Appends entries from a thread of its own. What cannot be written is dropped, not awaited.

    `on_drop` is called once for each lost entry, from the caller's thread or from the writer's.
    """

    def __init__(self, target: str, on_drop: Callable[[DropReason], None]) -> None:
        self._target = target
        self._on_drop = on_drop
        self._changed = threading.Condition()
        self._waiting = bytearray()
        self._writing = b""
        self._closed = False
        try:
            with self._open() as file:
                self._mid_line = target != STANDARD_OUTPUT and _ends_mid_line(file)
        except OSError as error:
            cause = f"Cannot write to ETA_REVIEW_LOG, {target} ({error.strerror})"
            raise StartupError(f"{cause}: give a file, or - for standard output.") from None
        self._thread = threading.Thread(target=self._drain, name="review-log", daemon=True)
        self._thread.start()

    def write(self, entry: Entry) -> None:
        try:
            line = msgspec.json.encode(entry) + b"\n"
        except UnicodeError:
            return self._on_drop("write_error")
        with self._changed:
            held = len(self._waiting) + len(self._writing)
            if not self._closed and held + len(line) <= MAX_WAITING_BYTES:
                self._waiting += line
                return self._changed.notify()
        return self._on_drop("backlog")

    def close(self) -> None:
        """Blocks until all is written, or for `CLOSE_SECONDS` if the disk has stalled."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(CLOSE_SECONDS)
        with self._changed:
            abandoned, self._waiting = self._waiting, bytearray()
        self._drop(abandoned, "backlog")

    def _open(self) -> io.FileIO:
        if self._target == STANDARD_OUTPUT:
            return io.FileIO(1, "w", closefd=False)
        return open_private(Path(self._target))

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._writing = b""
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
                self._writing, self._waiting = bytes(self._waiting), bytearray()
            self._append(self._writing)

    def _append(self, lines: bytes) -> None:
        """The file is opened anew each time, so rotation needs no signal."""
        done = 0
        try:
            with self._open() as file:
                if self._mid_line:  # What a full disk or a crash tore must not spoil the next line.
                    os.write(file.fileno(), b"\n")
                    self._mid_line = False
                while done < len(lines):
                    done += os.write(file.fileno(), memoryview(lines)[done:])
                    self._mid_line = not lines.endswith(b"\n", 0, done)
        except OSError:
            self._drop(lines[done:], "write_error")

    def _drop(self, lines: bytes | bytearray, reason: DropReason) -> None:
        for _ in range(lines.count(b"\n")):
            self._on_drop(reason)


def open_private(path: Path) -> io.FileIO:
    """Open a file to append to, and let only its owner read it, whatever it allowed before."""
    file = io.FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600))
    try:
        mode = os.fstat(file.fileno()).st_mode
        if not stat.S_ISREG(mode):
            raise OSError(None, "Not a regular file")
        if mode & 0o077:
            os.fchmod(file.fileno(), 0o600)
    except OSError:
        file.close()
        raise
    return file


def _ends_mid_line(file: io.FileIO) -> bool:
    file.seek(max(file.tell() - 1, 0))
    return file.read(1) not in (b"", b"\n")
