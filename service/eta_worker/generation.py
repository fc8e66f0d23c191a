"""One request in progress: its branches, and the rules that pick their tokens and end them."""

import random
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
class Branch:
    """One of a request's `n` answers."""

    index: int
    dice: random.Random
    text: TextStream
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class Generation:
    """A decoder calls `begin`, then `advance` for `live` branches until none is left."""

    def __init__(
        self,
        request: ChatRequest,
        detokenize: Detokenizer,
        end_tokens: list[int],
        emit: Callable[[list[Delta]], object],
    ) -> None:
        self.request = request
        self._end_tokens = end_tokens
        self._emit = emit
        seed = secrets.randbits(64) if request.seed is None else request.seed
        self.branches = [
            Branch(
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
        self.live = self.branches
        self.error: Exception | None = None
        self.aborted = threading.Event()
        self.prompt_tokens: Sequence[int] = ()
        self.cached_tokens = 0
        self.token_limit = 0

    def begin(self, prompt_tokens: Sequence[int], cached_tokens: int, context: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = cached_tokens
        self.token_limit = self.request.token_limit or context - len(prompt_tokens)

    @property
    def has_ended(self) -> bool:
        return not self.live or self.error is not None or self.aborted.is_set()

    def check_wanted(self) -> None:
        if self.aborted.is_set():
            raise AbortedError

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """An error in the block ends this request, and not those that run beside it."""
        try:
            yield
        except Exception as error:
            self.error = error

    def advance(self, branches: list[Branch], logits: Tensor) -> None:
        """Give each of these its next token. `logits` has a row for each, and is used up."""
        self.check_wanted()
        logits = logits.float()
        if not logits.amax(-1).isfinite().all():  # Sampling from these could crash a GPU's context.
            raise FloatingPointError("the model gave logits that are not finite")
        for row, branch in zip(logits, branches, strict=True):
            penalize(row, self.request, self.prompt_tokens, branch.tokens)
            if not self._may_stop(branch):
                row[self._end_tokens] = -float("inf")
        tokens = sample(logits, self.request, [branch.dice for branch in branches])
        deltas = [self._extend(*pair) for pair in zip(branches, tokens, strict=True)]
        self.live = [branch for branch in self.live if not branch.finish_reason]
        self._emit([delta for delta in deltas if delta.text or delta.finish_reason])

    def _may_stop(self, branch: Branch) -> bool:
        return len(branch.tokens) >= self.request.min_tokens

    def _extend(self, branch: Branch, token: int) -> Delta:
        may_stop = self._may_stop(branch)
        branch.tokens.append(token)
        ended, full = token in self._end_tokens, len(branch.tokens) == self.token_limit
        text = branch.text.push(token, last=ended or full, may_stop=may_stop)
        if ended or branch.text.stopped_by:
            branch.finish_reason = "stop"
        elif full:
            branch.finish_reason = "length"
        return Delta(branch.index, text, branch.finish_reason, branch.text.stopped_by)
