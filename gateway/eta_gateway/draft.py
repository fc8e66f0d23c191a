"""The worker's first answer, whole or streamed, and the texts in it that a client would get."""

import io
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any, Protocol

from msgspec import Struct, json

from eta_gateway.escapes import decode_json_escapes
from eta_service.wire import JsonObject

_CALL_FIELDS = ("tool_calls", "function_call")
_BOOKKEEPING_KEYS = frozenset({"id", "type", "index"})


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Chunk(Struct, gc=False):
    """One event of a stream, as the worker wrote it."""

    data: bytes
    has_choice: bool
    finishes_choice: bool


class Choice:
    """Gathers one choice's text from a message or from its deltas, to the same result.

    It takes every string, whatever its field is called, so a new field cannot go out unscored.
    """

    def __init__(self) -> None:
        self._strings: defaultdict[tuple[str, ...], io.StringIO] = defaultdict(io.StringIO)
        self._tokens: list[str] = []
        self.finished = False

    def add(self, message: JsonObject, logprobs: JsonObject | None = None) -> None:
        if logprobs:
            self._add_tokens(logprobs)
        for field, value in message.items():
            if value and field != "role":
                self._add((field,), value)

    def texts(self, prefill: str = "", content_is_json: bool = False) -> list[str]:
        """The texts to score apart, so that a long harmless one cannot dilute another."""
        fields = defaultdict[str, list[str]](list)
        for path in sorted(self._strings, key=lambda path: (path[:-1], path[-1] != "name", path)):
            text = self._strings[path].getvalue()
            is_json = path[0] in _CALL_FIELDS or (path[0] == "content" and content_is_json)
            fields[path[0]].append(decode_json_escapes(text) if is_json else text)
        texts = {field: "\n".join(parts) for field, parts in fields.items()}
        # Mostly they spell the content and an end-of-sequence, which needs no second score.
        if "".join(self._tokens[:-1]).strip() not in texts.get("content", ""):
            texts["logprobs"] = "".join(self._tokens)
        if prefill:  # Some engines repeat it.
            texts["prefill"] = prefill + texts.get("content", "").removeprefix(prefill)
        return [text for text in texts.values() if text.strip()] or [""]

    def __len__(self) -> int:
        return sum(text.tell() for text in self._strings.values())

    def _add_tokens(self, logprobs: JsonObject) -> None:
        """Tokens can spell text that a parser of the engine's has left out of the message."""
        for entries in logprobs.values():
            for entry in entries if isinstance(entries, list) else ():
                self._tokens.append(
                    str(entry.get("token", "") if isinstance(entry, dict) else entry)
                )

    def _add(self, path: tuple[str, ...], value: Any) -> None:
        if isinstance(value, str):
            self._strings[path].write(value)
        elif path[-1] == "arguments" and value:
            self._strings[path].write(json.encode(value).decode())
        elif isinstance(value, dict):
            for key in value.keys() - _BOOKKEEPING_KEYS:
                self._add((*path, key), value[key])
        elif isinstance(value, list):
            for position, item in enumerate(value):
                index = item.get("index", position) if isinstance(item, dict) else position
                self._add((*path, str(index)), item)


class Draft(Protocol):
    choices: defaultdict[int, Choice]
    usage: Usage
    body: JsonObject
    """The whole response, or a stream's first chunk."""
    held: list[Chunk]

    async def start(self) -> None:
        """Send the request, and wait for a whole response or for a stream's headers."""

    def chunks(self) -> AsyncIterator[list[Chunk]]:
        """A stream's chunks as they arrive. Raises, and never just ends, if the stream is cut."""

    async def hold(self) -> None:
        """Read the rest into `held`."""
