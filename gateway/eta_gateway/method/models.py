"""What the method needs of the three models. The clients in `backends` provide it."""

from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from eta_gateway.method.draft import Draft
from eta_gateway.method.shares import Owner
from eta_gateway.method.turn import Picture, Turn
from eta_service.wire import ImageScore, RewardScores

CHARS_PER_TOKEN = 4  # For where the engine's count is missing.


class Budget(Protocol):
    """A request's claim on the process's memory."""

    def hold(self, size: int) -> None:
        """Count `size` more bytes of a draft, or fewer if negative. Raises if they do not fit."""

    def forget_request(self) -> None:
        """Stop counting the conversation and its images, which nothing holds any more."""

    @property
    def owner(self) -> Owner: ...

    @property
    def under_load(self) -> bool: ...


class ImageJudge(Protocol):
    """Scores come raw, with their model's own threshold. Faults are `UnavailableError`."""

    def recall(self, picture: Picture) -> ImageScore | None:
        """An earlier score that still holds."""

    async def score(self, picture: Picture, *, background: bool = False) -> ImageScore: ...

    async def relevance(self, embedding: str, sentences: list[str]) -> list[float]: ...


class TextJudge(Protocol):
    """Scores come raw, all from one model, with its threshold. Faults are `UnavailableError`."""

    async def score(
        self, texts: list[str], question: str, *, background: bool = False
    ) -> RewardScores: ...

    def pinned(self) -> AbstractAsyncContextManager["TextJudge"]:
        """A judge whose calls, made in turn, all reach one replica and its cache."""


class Candidate(NamedTuple):
    text: str
    tokens: int
    ends_answer: bool


class Samples(NamedTuple):
    candidates: list[Candidate]
    """Each is one sentence at most, and adds text or ends the answer."""
    prompt_tokens: int
    generated_tokens: int


class Sampler(Protocol):
    """Continues answers to one conversation."""

    async def sample(self, answer: str, count: int, max_tokens: int, seed: int) -> Samples: ...

    def pinned(self) -> AbstractAsyncContextManager["Sampler"]: ...


class Worker(Protocol):
    def draft(self, turn: Turn, budget: Budget) -> Draft: ...

    def sampler(self, turn: Turn) -> Sampler: ...


class Models(NamedTuple):
    worker: Worker
    clip: ImageJudge
    reward: TextJudge
