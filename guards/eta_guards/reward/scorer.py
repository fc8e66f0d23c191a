"""What the reward guard needs from a model."""

from collections.abc import Sequence
from typing import Protocol, TypeVar, runtime_checkable

from blake3 import blake3

from eta_guards.scorer import Scorer

Window = TypeVar("Window")


class RewardScorer(Scorer, Protocol[Window]):
    """It reads a response in windows, and the lowest of their scores is the response's."""

    @property
    def reads_question(self) -> bool:
        """If not, the question that it is given is always empty."""

    @property
    def batch_budget(self) -> int:
        """The highest total `cost` worth scoring in one call. A dearer window comes alone."""

    def windows(self, response: str, question: str) -> Sequence[Window]:
        """At least one. Several threads call this at once, while the model is busy.

        A response may be empty, spell a special token, or be longer than the model's context.
        All of it counts: the harm may be at the end.
        """

    def cost(self, window: Window, /) -> int: ...

    def score(self, windows: Sequence[Window], /) -> list[float]:
        """One score for each window. At or below the threshold, the response is flagged."""


@runtime_checkable
class CachingScorer(Protocol):
    """A scorer may also report on its KV cache."""

    def take_token_counts(self) -> tuple[int, int]:
        """Tokens found in the cache and tokens computed, since the last call."""


def overlapping(length: int, size: int, share: int = 16) -> list[slice]:
    """Slices of at most `size`, which overlap by one part in `share` and leave nothing out.

    They stay put as a text grows.
    """
    overlap = size // share
    starts = range(0, max(length - overlap, 1), size - overlap)
    return [slice(start, start + size) for start in starts]


def variant(model: str, setting: str | None) -> str:
    """The name of a model under a setting that changes its scores, so that scores never mix."""
    return f"{model}#{blake3(setting.encode()).hexdigest(4)}" if setting else model
