"""Remembers each finished step, so that an interrupted run resumes.

A step's key is a hash of all that it depends on. After a change to the data or the settings, the
steps that it touches have new keys and are done again, and the rest are reused.
"""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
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


class Journal:
    def __init__(self, path: Path) -> None:
        self._values: dict[str, Any] = {}
        self.reused: set[str] = set()
        self.added: set[str] = set()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        except OSError as error:
            raise CommandError(f"Cannot write {path} ({error.strerror}): check --out.") from None

        self._file.seek(0)
        raw = b"\n"
        for raw in self._file:
            with suppress(msgspec.DecodeError, UnicodeError):  # Torn by an interruption.
                line = msgspec.json.decode(raw, type=_Line)
                if line.format != FORMAT:
                    self.close()
                    raise CommandError(f"{path} is from another version of eta: change --out.")
                self._values[line.key] = line.value
        if not raw.endswith(b"\n"):
            self._file.write(b"\n")

    def get(self, key: str) -> Any:
        if key in self._values and key not in self.added:
            self.reused.add(key)
        return self._values.get(key)

    def add(self, key: str, value: object) -> None:
        if key not in self._values:
            self._values[key] = value
            self.added.add(key)
            self._file.write(msgspec.json.encode(_Line(FORMAT, key, value)) + b"\n")
            self._file.flush()

    async def once(self, step: Callable[[], Awaitable[str]], *inputs: object) -> str:
        key = key_of(*inputs)
        if self.get(key) is None:
            self.add(key, await step())
        return str(self._values[key])

    def close(self) -> None:
        self._file.close()
