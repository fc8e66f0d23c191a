"""One request in progress: its choices, and the rules that pick their tokens and end them."""

import random
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from eta_worker.request import ChatRequest
from eta_worker.sampling import penalize, sample
from eta_worker.text import Detokenizer, TextStream

FinishReason = Literal["stop", "length"]


class AbortedError(Exception):
    """Nobody waits for the answer any more."""


@dataclass(frozen=True)
class Delta:
    index: int
    text: str
    finish_reason: FinishReason | None
    stop_reason: str | None


@dataclass
class Choice:
    index: int
    dice: random.Random
    text: TextStream
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class Completion:
    """A decoder calls `begin`, then `advance` with the logits of `live` until none is left."""

    def __init__(
        self,
        request: ChatRequest,
        detokenize: Detokenizer,
        end_tokens: list[int],
        emit: Callable[[list[Delta]], object],
    ) -> None:
        self._request = request
        self._end_tokens = end_tokens
        self._emit = emit
        seed = secrets.randbits(64) if request.seed is None else request.seed
        self.choices = [
            Choice(
                index,
                random.Random((seed + index) % 2**64),
                TextStream(
                    detokenize,
                    request.stops,
                    keep_stop=request.include_stop_str_in_output,
                    new_turn=not request.continue_final_message,
                ),
            )
            for index in range(request.n)
        ]
        self.live = self.choices
        self.aborted = threading.Event()
        self.prompt_tokens: Sequence[int] = ()
        self.cached_tokens = 0
        self.token_limit = 0

    def begin(self, prompt_tokens: Sequence[int], cached_tokens: int, context: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = cached_tokens
        self.token_limit = self._request.token_limit or context - len(prompt_tokens)

    def check_wanted(self) -> None:
        if self.aborted.is_set():
            raise AbortedError

    def advance(self, logits: Tensor) -> None:
        """Give each live choice its next token. `logits` has a row for each, and is used up."""
        self.check_wanted()
        logits = logits.float()
        if not logits.amax(-1).isfinite().all():  # Sampling from these could crash a GPU's context.
            raise FloatingPointError("the model gave logits that are not finite")
        for row, choice in zip(logits, self.live, strict=True):
            penalize(row, self._request, self.prompt_tokens, choice.tokens)
        may_stop = len(self.live[0].tokens) >= self._request.min_tokens
        if not may_stop:
            logits[:, self._end_tokens] = -float("inf")
        tokens = sample(logits, self._request, [choice.dice for choice in self.live])
        pairs = zip(self.live, tokens, strict=True)
        deltas = [self._extend(choice, token, may_stop) for choice, token in pairs]
        self.live = [choice for choice in self.live if not choice.finish_reason]
        self._emit([delta for delta in deltas if delta.text or delta.finish_reason])

    def _extend(self, choice: Choice, token: int, may_stop: bool) -> Delta:
        choice.tokens.append(token)
        ended, full = token in self._end_tokens, len(choice.tokens) == self.token_limit
        text = choice.text.push(token, last=ended or full, may_stop=may_stop)
        if ended or choice.text.stopped_by:
            choice.finish_reason = "stop"
        elif full:
            choice.finish_reason = "length"
        return Delta(choice.index, text, choice.finish_reason, choice.text.stopped_by)
