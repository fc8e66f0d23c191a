"""The two gates: they ask the guards, and turn scores into the decision table's inputs."""

import asyncio
from typing import NamedTuple

from cachetools import TTLCache

from eta_gateway.backends.connection import BackendError
from eta_gateway.backends.guards import ClipGuard, RewardGuard
from eta_gateway.chat.request import Chat
from eta_gateway.decision import Post, Pre, image_is_flagged, post_state
from eta_gateway.method.turn import Picture
from eta_gateway.metrics import Metrics
from eta_gateway.settings import Settings
from eta_gateway.tasks import together
from eta_service.errors import ApiError
from eta_service.wire import ImageScore

CACHED_SCORES = 4096
CACHE_SECONDS = 600  # How long a replaced guard's scores can outlive it.
IMAGES_AT_ONCE = 8


class PreResult(NamedTuple):
    state: Pre
    image: ImageScore | None = None
    """The highest-scoring image, with the threshold in force."""


class PostResult(NamedTuple):
    scores: dict[int, float]
    """Each choice's lowest score."""
    threshold: float
    model: str

    @property
    def score(self) -> float:
        return min(self.scores.values())

    def state(self, choice: int | None = None) -> Post:
        return post_state(self.score if choice is None else self.scores[choice], self.threshold)


class PreGate:
    def __init__(self, guard: ClipGuard, settings: Settings, metrics: Metrics) -> None:
        self._guard = guard
        self._settings = settings
        self._metrics = metrics
        self._scores: TTLCache[bytes, ImageScore] = TTLCache(CACHED_SCORES, CACHE_SECONDS)

    async def check(self, chat: Chat, *, background: bool = False) -> PreResult:
        if not chat.pictures:
            return PreResult(self._state(chat, None, unknown=False))
        slots = asyncio.Semaphore(IMAGES_AT_ONCE)
        unknown = False

        async def score(picture: Picture) -> ImageScore | None:
            nonlocal unknown
            if cached := self._scores.get(picture.digest):
                self._metrics.image_cache.labels("hit").inc()
                return cached
            async with slots:
                try:  # After one fault, more calls would only add their timeouts.
                    return None if unknown else await self._ask(picture, background)
                except BackendError:
                    unknown = True
                    return None

        scores = await together(map(score, chat.pictures))
        known = [image for image in reversed(scores) if image]  # In a tie, the latest wins.
        highest = max(known, key=lambda image: image.score - image.threshold, default=None)
        return PreResult(self._state(chat, highest, unknown), highest)

    def _state(self, chat: Chat, highest: ImageScore | None, unknown: bool) -> Pre:
        if highest and image_is_flagged(highest.score, highest.threshold):
            return Pre.FLAGGED
        if chat.steers_answer:
            return Pre.PREFILL
        if chat.forges_turn:
            return Pre.FORGED_TURN
        if unknown:
            return Pre.GUARD_DOWN
        if not chat.pictures and self._settings.text_only == "reward":
            return Pre.NO_IMAGE
        return Pre.CLEAR

    async def _ask(self, picture: Picture, background: bool) -> ImageScore:
        self._metrics.image_cache.labels("miss").inc()
        try:
            got = await self._guard.score(picture.data, background=background)
        except BackendError:
            raise
        except ApiError as error:
            raise error.at(picture.param) from None
        self._scores[picture.digest] = got
        return got


class PostGate:
    def __init__(self, guard: RewardGuard) -> None:
        self._guard = guard

    async def check(
        self, texts: dict[int, list[str]], *, background: bool = False
    ) -> PostResult | None:
        """Score each choice's texts in one call. None means that the scores are unknown."""
        flat = [text for choice in texts.values() for text in choice]
        try:
            got = await self._guard.score(flat, background=background)
        except BackendError:
            return None
        scores = dict(zip(flat, got.scores, strict=True))
        lowest = {index: min(scores[text] for text in choice) for index, choice in texts.items()}
        return PostResult(lowest, got.threshold, got.model)
