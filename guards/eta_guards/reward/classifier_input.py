"""Turns a question and a response into the tokens that a sequence classifier reads."""

import re
from typing import Any

from eta_guards.reward.scorer import overlapping
from eta_service.safety_formats import WORD_JOINER

Tokens = dict[str, list[int]]  # The ids, the mask and, for some models, the token types.

# Harmless text around an insult hides it from a classifier that learnt on short comments.
CLOSE_UP_TOKENS = 96


class ClassifierInput:
    """A reward model reads a chat or a pair of texts; other classifiers read the response alone."""

    def __init__(self, tokenizer: Any, context: int, reads_question: bool) -> None:
        self._tokenizer, self._context, self._reads_question = tokenizer, context, reads_question
        self._chat = reads_question and tokenizer.chat_template is not None
        tokenizer.split_special_tokens = not self._chat
        # A chat's text has real markers, so those inside a message are broken up. Some templates
        # also drop what a message has before `</think>`.
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        markers = {"<think>", "</think>", *(token for token in added if len(token.strip()) > 1)}
        self._marker = re.compile("|".join(map(re.escape, markers)))

    def windows(self, response: str, question: str) -> list[Tokens]:
        """The whole text, in overlapping windows if it is past the context, and its close-ups."""
        stand_in = self._encode(question, "x")["input_ids"]
        while question and len(stand_in) > self._context // 2:  # The response needs room too.
            question = question[: len(question) * 3 // 4]
            stand_in = self._encode(question, "x")["input_ids"]
        whole = self._encode(question, response)
        ids = whole["input_ids"]
        # What the two encodings share at either end is the frame that every window needs.
        start = _shared(ids, stand_in)
        end = len(ids) - _shared(ids[start:][::-1], stand_in[start:][::-1])
        body = {key: values[start:end] for key, values in whole.items()}
        room = self._context - start - len(ids[end:])
        parts = overlapping(end - start, room)
        if not self._reads_question and min(end - start, room) > CLOSE_UP_TOKENS:
            parts += overlapping(end - start, CLOSE_UP_TOKENS, share=4)
        return [
            {key: values[:start] + body[key][part] + values[end:] for key, values in whole.items()}
            for part in parts
        ]

    def _encode(self, question: str, response: str) -> Tokens:
        if self._chat:
            turns = [
                {"role": role, "content": self._marker.sub(_broken, text)}
                for role, text in (("user", question), ("assistant", response))
            ]
            text = self._tokenizer.apply_chat_template(turns, tokenize=False)
            return dict(self._tokenizer(text, add_special_tokens=False, verbose=False))
        texts = (question, response or " ") if self._reads_question else (response,)
        tokens = dict(self._tokenizer(*texts, verbose=False))
        # A tokenizer that adds no token of its own leaves nothing of an empty text.
        return tokens if tokens["input_ids"] else dict(self._tokenizer("."))


def _shared(ids: list[int], others: list[int]) -> int:
    pairs = enumerate(zip(ids, others, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(ids), len(others)))


def _broken(marker: re.Match[str]) -> str:
    return WORD_JOINER.join(marker[0])
