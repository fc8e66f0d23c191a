"""Clients of the two guards. Anything but a finite score for each input is a `BackendError`."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec
from cachetools import TTLCache

from eta_gateway.backends.connection import Connection
from eta_gateway.method.turn import Picture
from eta_service.errors import ApiError
from eta_service.images import bad_image
from eta_service.wire import (
    BACKGROUND,
    MAX_TEXTS_PER_CALL,
    PRIORITY_HEADER,
    ImageScore,
    RelevanceRequest,
    RelevanceScores,
    RewardRequest,
    RewardScores,
)

CACHED_SCORES = 4096
CACHE_SECONDS = 600
# A guard takes 8 MiB in a call, and JSON spells a character in six bytes at most.
CHARS_PER_CALL = 1_000_000


class Serving(msgspec.Struct, frozen=True):
    """What a guard says of itself in /readyz. One of another make may say nothing."""

    model: str | None = None
    threshold: float | None = None

    def gave(self, score: ImageScore) -> bool:
        return self.model in (None, score.model) and self.threshold in (None, score.threshold)


class ClipGuard:
    """Every turn of a chat brings the earlier images again, so their scores can be remembered."""

    def __init__(self, connection: Connection, on_recall: Callable[[bool], None]) -> None:
        self.connection = connection
        self.serving = Serving()
        self._on_recall = on_recall
        self._scores: TTLCache[bytes, ImageScore] = TTLCache(CACHED_SCORES, CACHE_SECONDS)

    def recall(self, picture: Picture) -> ImageScore | None:
        if self.connection.intercept:  # It is to see every call.
            return None
        score = self._scores.get(picture.digest)
        score = score if score and self.serving.gave(score) else None
        self._on_recall(score is not None)
        return score

    async def score(self, picture: Picture, *, background: bool = False) -> ImageScore:
        headers = {"content-type": "application/octet-stream", **_priority(background)}
        answer = await self.connection.call("/v1/image", picture.data, headers=headers)
        if answer.status in (400, 413):
            raise bad_image(answer.error_message()).at(picture.param)
        self._scores[picture.digest] = score = self.connection.read(answer, ImageScore)
        return score

    async def relevance(self, embedding: str, sentences: list[str]) -> list[float]:
        distinct = list(dict.fromkeys(sentences))
        request = msgspec.json.encode(RelevanceRequest(embedding, distinct))
        answer = await self.connection.call("/v1/relevance", request)
        got = self.connection.read(answer, RelevanceScores)
        scores = _by_text(self.connection, distinct, got.scores)
        return [scores[sentence] for sentence in sentences]


@dataclass(frozen=True)
class RewardGuard:
    connection: Connection

    @asynccontextmanager
    async def pinned(self) -> AsyncIterator["RewardGuard"]:
        async with self.connection.pin() as connection:
            yield RewardGuard(connection)

    async def score(
        self, texts: list[str], question: str, *, background: bool = False
    ) -> RewardScores:
        """Score one text or more."""
        scores: dict[str, float] = {}
        scales = set()
        for batch in _batches(list(dict.fromkeys(texts))):
            request = msgspec.json.encode(RewardRequest(batch, question or None))
            answer = await self.connection.call(
                "/v1/reward", request, headers=_priority(background)
            )
            if answer.status == 413:
                message = "The answer, with any prefill, is too long for the reward guard."
                raise ApiError(413, "body_too_large", message)
            got = self.connection.read(answer, RewardScores)
            scores |= _by_text(self.connection, batch, got.scores)
            scales.add((got.model, got.threshold))
        if len(scales) > 1:
            raise self.connection.fault("failed", ": its model changed between two calls")
        return RewardScores([scores[text] for text in texts], got.threshold, got.model)


def _batches(texts: list[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    chars = 0
    for text in texts:
        if batch and (len(batch) == MAX_TEXTS_PER_CALL or chars + len(text) > CHARS_PER_CALL):
            yield batch
            batch, chars = [], 0
        batch.append(text)
        chars += len(text)
    yield batch


def _priority(background: bool) -> dict[str, str]:
    return {PRIORITY_HEADER: BACKGROUND} if background else {}


def _by_text(connection: Connection, texts: list[str], scores: list[float]) -> dict[str, float]:
    if len(scores) != len(texts):
        raise connection.fault("garbled")
    return dict(zip(texts, scores, strict=True))
