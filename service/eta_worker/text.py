"""From tokens to text that is safe to send: whole characters, and no part of a stop string."""

from collections.abc import Sequence
from typing import Any

from eta_service.stops import find_stop, settled_length

INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes tokens as the continuation of a text, so a leading space survives."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode([]))

    def __call__(self, tokens: list[int]) -> str:
        return self._decode(tokens)[self._anchor_length :]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            self._anchor + tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text


class TextStream:
    """One choice's text. `stopped_by` is set once a stop string has ended it."""

    def __init__(
        self, detokenize: Detokenizer, stops: Sequence[str], *, keep_stop: bool, new_turn: bool
    ) -> None:
        self._detokenize = detokenize
        self._stops = stops
        self._keep_stop = keep_stop
        self._at_turn_start = new_turn
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped_by: str | None = None

    def push(self, token: int, *, last: bool = False, may_stop: bool = True) -> str:
        """Take a token, and return the text that can now be sent."""
        self._undecoded.append(token)
        piece = self._detokenize(self._undecoded)
        if piece.endswith(INCOMPLETE) and not last:
            return ""
        self._undecoded.clear()
        if piece and self._at_turn_start:  # The space in "Assistant: Hi" is the template's.
            piece, self._at_turn_start = piece.removeprefix(" "), False
        text = self._held + piece.rstrip(INCOMPLETE)
        if may_stop and (stop := find_stop(text, self._stops)):
            self.stopped_by = stop.string
            return text[: stop.end if self._keep_stop else stop.start]
        cut = len(text) if last else settled_length(text, self._stops)
        self._held = text[cut:]
        return text[:cut]
