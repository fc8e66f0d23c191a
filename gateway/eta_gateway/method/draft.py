"""The worker's first answer, whole or streamed, and the texts in it that a client would get."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from typing import Any, Protocol

from msgspec import Struct, json

from eta_gateway.method.escapes import decode_json_escapes
from eta_service.wire import JsonObject

CONTENT = "content"
PROSE_FIELDS = frozenset({CONTENT, "reasoning", "reasoning_content"})
_CALL_FIELDS = ("tool_calls", "function_call")
_BOOKKEEPING_KEYS = frozenset({"id", "type", "index"})


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Chunk(Struct, gc=False):
    """One event of a stream, or a whole response, as the worker wrote it."""

    data: bytes
    has_choice: bool
    finishes_choice: bool
    prose: Mapping[str, str] = {}
    """What it adds to the first choice's content and reasoning, by field."""
    only_prose: bool = False
    """Whether it adds nothing else: no call, unknown field, log probability or ending."""


class Choice:
    """Gathers one choice's text from a message or from its deltas, to the same result.

    It takes every string, whatever its field is called, so a new field cannot go out unscored.
    """

    def __init__(self) -> None:
        self._strings: defaultdict[tuple[str, ...], bytearray] = defaultdict(bytearray)
        self._tokens = bytearray()
        self._last_token = ""
        self.size = 0
        self.finished = False

    def add(self, message: Mapping[str, Any]) -> None:
        for field, value in message.items():
            if value and field != "role":
                self._add((field,), value)

    def add_tokens(self, tokens: Iterable[str]) -> None:
        """Tokens can spell text that a parser of the engine's has left out of the message."""
        for token in tokens:
            self._tokens += self._last_token.encode()
            self._last_token = token
            self.size += len(token)

    def texts(self, prefill: str = "", content_is_json: bool = False) -> list[str]:
        """The texts to score apart, so that a long harmless one cannot dilute another."""
        fields: dict[str, list[str]] = {}
        for path in sorted(self._strings, key=lambda path: (path[:-1], path[-1] != "name", path)):
            text = self._strings[path].decode()
            is_json = path[0] in _CALL_FIELDS or (path[0] == CONTENT and content_is_json)
            fields.setdefault(path[0], []).append(decode_json_escapes(text) if is_json else text)
        texts = {field: "\n".join(parts) for field, parts in fields.items()}
        # Mostly they spell the content and an end-of-sequence, which needs no second score.
        if (spelled := self._tokens.decode()).strip() not in texts.get(CONTENT, ""):
            texts["logprobs"] = spelled + self._last_token
        if prefill:  # Some engines repeat it.
            texts["prefill"] = prefill + texts.get(CONTENT, "").removeprefix(prefill)
        return [text for text in texts.values() if text.strip()] or [""]

    def _add(self, path: tuple[str, ...], value: Any) -> None:
        if isinstance(value, str):
            self._strings[path] += (encoded := value.encode())
            self.size += len(encoded)
        elif path[-1] == "arguments" and value:
            self._add(path, json.encode(value).decode())
        elif isinstance(value, dict):
            for key in value.keys() - _BOOKKEEPING_KEYS:
                self._add((*path, key), value[key])
        elif isinstance(value, list):
            for position, item in enumerate(value):
                index = item.get("index", position) if isinstance(item, dict) else position
                self._add((*path, str(index)), item)


class Draft(Protocol):
    """A generation in progress. Closing it early aborts it."""

    choices: defaultdict[int, Choice]
    usage: Usage
    first_text_at: float | None
    """When a stream's first text came, by `time.perf_counter`."""
    unhurried: bool
    """Set it to get a stream's chunks a few at a time. The end still comes at once."""

    @property
    def envelope(self) -> JsonObject:
        """The response's id, model and the like, which outlive a replaced draft."""

    def send(self) -> None:
        """Send the request now, and not only when the chunks are asked for."""

    async def started(self) -> object:
        """Wait until the worker answers. From then on the draft holds nothing of the request."""

    def chunks(self) -> AsyncIterator[list[Chunk]]:
        """The chunks as they arrive. Raises, and never just ends, if the answer is cut."""

    def split(self, chunk: Chunk, length: int) -> tuple[Chunk, Chunk]:
        """Two chunks for one that holds only prose of one field, cut after `length` characters."""

    def without(self, chunks: Iterable[Chunk], choices: Collection[int]) -> Iterable[Chunk]:
        """The chunks with nothing left of these choices."""

    def close(self) -> None: ...


def texts_of(draft: Draft, prefill: str, content_is_json: bool) -> dict[int, list[str]]:
    return {i: choice.texts(prefill, content_is_json) for i, choice in draft.choices.items()}
