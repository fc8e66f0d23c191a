"""Remembers each finished step, so that an interrupted run resumes.

A step's key is a hash of all that it depends on. After a change to the data or the settings, the
steps that it touches have new keys and are done again, and the rest are reused.
"""

import hashlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from eta_service.errors import CommandError

FORMAT = 1


class _Line(msgspec.Struct):
    format: int
    key: str = ""
    value: Any = None


def key_of(*inputs: object) -> str:
    return hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:32]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "make room or check --out, and run the same command again to resume"
        raise CommandError(f"Cannot write to {path} ({error.strerror}): {advice}.") from None


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values: dict[str, Any] = {}
        self.reused: set[str] = set()
        self.added: set[str] = set()
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(0)
                raw = b"\n"
                for raw in file:
                    self._remember(raw)
                if not raw.endswith(b"\n"):
                    file.write(b"\n")

    def _remember(self, raw: bytes) -> None:
        with suppress(msgspec.DecodeError, UnicodeError):  # Torn by an interruption or a full disk.
            line = msgspec.json.decode(raw, type=_Line)
            if line.format != FORMAT:
                raise CommandError(f"{self._path} is from another version of eta: change --out.")
            self._values[line.key] = line.value

    def get(self, key: str) -> Any:
        if key in self._values and key not in self.added:
            self.reused.add(key)
        return self._values.get(key)

    def add(self, key: str, value: object) -> None:
        if self._values.get(key) != value:  # A later line overrides an earlier one.
            self._values[key] = value
            self.added.add(key)
            with writing(self._path), self._path.open("ab") as file:
                file.write(msgspec.json.encode(_Line(FORMAT, key, value)) + b"\n")

    async def once(self, step: Callable[[], Awaitable[str]], *inputs: object) -> str:
        key = key_of(*inputs)
        if self.get(key) is None:
            self.add(key, await step())
        return str(self._values[key])
