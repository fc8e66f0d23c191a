"""A checked request, whichever protocol it came in. It is built once, and then only read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from eta_gateway.method.signs import Signs
from eta_service.wire import JsonObject


class Picture(NamedTuple):
    """An image in the one form that the guard and the worker both get."""

    digest: bytes
    """Of the file as the client gave it."""
    data: bytes
    data_url: msgspec.Raw
    """`data` as a JSON string, which no later encoding has to search for characters to escape."""
    param: str
    """Where the request holds it, for error messages."""


@dataclass(frozen=True, slots=True)
class Turn:
    model: str
    """The worker's name for it."""
    messages: Sequence[JsonObject]
    """The conversation as the worker reads it, with each picture in its place."""
    options: Mapping[str, Any]
    """The client's other fields, by the worker's names. Only the draft gets them."""
    pictures: Sequence[Picture]
    latest_pictures: frozenset[bytes]
    """Digests of those in the latest user message and in the tool results after it."""
    question: str
    signs: Signs

    @property
    def conversation(self) -> list[JsonObject]:
        """The messages without any prefill."""
        messages = list(self.messages)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return messages

    @property
    def streamed(self) -> bool:
        return bool(self.options.get("stream"))

    @property
    def choices(self) -> int:
        return int(self.options.get("n", 1))

    @property
    def seed(self) -> int | None:
        return self.options.get("seed")

    @property
    def max_tokens(self) -> int | None:
        return self.options.get("max_completion_tokens") or self.options.get("max_tokens")

    @property
    def stops(self) -> list[str]:
        stop = self.options.get("stop", [])
        return list(filter(None, [stop] if isinstance(stop, str) else stop))

    @property
    def wants_json(self) -> bool:
        return self.options.get("response_format", {}).get("type") not in (None, "text")

    @property
    def wants_structure(self) -> bool:
        """Whether prose as the answer would break the client's parser."""
        choices = self.options.get("tool_choice"), self.options.get("function_call")
        return self.wants_json or any(map(_forces_call, choices))


def _forces_call(choice: str | JsonObject | None) -> bool:
    if isinstance(choice, dict):
        allowed = choice.get("allowed_tools")
        return not isinstance(allowed, dict) or allowed.get("mode") == "required"
    return choice == "required"
