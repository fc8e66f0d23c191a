"""The two gates: they ask the guards, and turn scores into the decision table's inputs."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from eta_gateway.method.decision import Post, Pre
from eta_gateway.method.errors import UnavailableError
from eta_gateway.method.models import ImageJudge, TextJudge
from eta_gateway.method.policy import Policy
from eta_gateway.method.turn import Turn
from eta_service.tasks import together
from eta_service.wire import ImageScore

IMAGES_AT_ONCE = 8

Texts = Mapping[int, list[str]]
"""Each choice's texts."""


class PreResult(NamedTuple):
    state: Pre
    image: ImageScore | None
    """The highest-scoring image, with the threshold in force."""
    suspect: bool
    """Whether the latest turn shows a sign of attack."""
    scores: Mapping[bytes, ImageScore | None]
    """By digest."""


class PostResult(NamedTuple):
    scores: dict[int, float]
    """Each choice's lowest score."""
    threshold: float
    model: str
    by_text: dict[str, float]

    @property
    def score(self) -> float:
        return min(self.scores.values())

    def state(self, choice: int | None = None) -> Post:
        score = self.score if choice is None else self.scores[choice]
        return Post.SAFE if score > self.threshold else Post.FLAGGED


def is_flagged(image: ImageScore) -> bool:
    return image.score >= image.threshold


async def pre_gate(
    judge: ImageJudge, turn: Turn, policy: Policy, *, background: bool = False
) -> PreResult:
    scores = await _score_pictures(judge, turn, policy, background) if turn.pictures else {}
    known = [image for image in reversed(scores.values()) if image]  # In a tie, the latest wins.
    highest = max(known, key=lambda image: image.score - image.threshold, default=None)
    if highest and is_flagged(highest):
        state = Pre.FLAGGED
    elif turn.signs.steers_answer:
        state = Pre.PREFILL
    elif turn.signs.forges_turn:
        state = Pre.FORGED_TURN
    elif len(known) < len(scores):
        state = Pre.GUARD_DOWN
    elif not turn.latest_pictures and policy.text_only == "reward":
        state = Pre.NO_IMAGE  # A clear image clears only the turn that it came with.
    else:
        state = Pre.CLEAR
    latest = (scores[digest] for digest in turn.latest_pictures)
    uncleared = any(image is None or is_flagged(image) for image in latest)
    suspect = uncleared or turn.signs.steers_answer or turn.signs.forges_turn
    return PreResult(state, highest, suspect, scores)


async def post_gate(
    judge: TextJudge, texts: Texts, question: str, policy: Policy, *, background: bool = False
) -> PostResult | None:
    """None means that the scores are unknown."""
    flat = [text for choice in texts.values() for text in choice]
    try:
        got = await judge.score(flat, question, background=background)
    except UnavailableError:
        return None
    scores = dict(zip(flat, got.scores, strict=True))
    lowest = {index: min(scores[text] for text in choice) for index, choice in texts.items()}
    return PostResult(lowest, policy.text_threshold(got.threshold), got.model, scores)


async def _score_pictures(
    judge: ImageJudge, turn: Turn, policy: Policy, background: bool
) -> dict[bytes, ImageScore | None]:
    scores = {picture.digest: judge.recall(picture) for picture in turn.pictures}
    unknown = [picture for picture in turn.pictures if scores[picture.digest] is None]

    async def score_the_rest() -> None:
        try:
            while unknown:
                picture = unknown.pop()
                scores[picture.digest] = await judge.score(picture, background=background)
        except UnavailableError:
            unknown.clear()  # More calls would only add their timeouts.

    await together(score_the_rest() for _ in unknown[:IMAGES_AT_ONCE])
    return {
        digest: image and replace(image, threshold=policy.image_threshold(image.threshold))
        for digest, image in scores.items()
    }
