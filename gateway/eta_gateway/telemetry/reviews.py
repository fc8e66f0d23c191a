"""Chooses the requests that go into the review log, and turns their records into its entries."""

import asyncio
import random

from eta_gateway.method.decision import Action
from eta_gateway.method.outcome import Outcome
from eta_gateway.settings import Settings
from eta_gateway.telemetry.metrics import Metrics
from eta_gateway.telemetry.record import Record
from eta_gateway.telemetry.review_log import (
    Entry,
    GuardUsed,
    ReviewedChoice,
    ReviewedImage,
    ReviewLog,
    ScoredText,
)
from eta_service.logs import request_id


class Reviews:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        def count_drop(cause: str) -> None:
            metrics.reviews_dropped.labels(cause).inc()

        self._log = ReviewLog(settings.review_log, count_drop) if settings.review_log else None
        self._safe_rate = settings.review_safe_rate

    def consider(self, record: Record) -> None:
        if not (self._log and record.policy.review and record.outcome.post):
            return
        if _was_flagged(record) or (not record.error and random.random() < self._safe_rate):
            self._log.write(_entry(record))

    async def close(self) -> None:
        if self._log:
            await asyncio.to_thread(self._log.close)


def _was_flagged(record: Record) -> bool:
    """Under some rules an image alone costs a safe draft its place, which needs explaining too."""
    outcome = record.outcome
    replaced = bool(outcome.rewritten) or record.error == "content_filter"
    would_be = outcome.shadow_action in (Action.ALIGN, Action.REFUSE, Action.ERROR)
    return outcome.flagged or replaced or would_be


def _entry(record: Record) -> Entry:
    outcome, pre, post = record.outcome, record.outcome.pre, record.outcome.post
    scores = pre.scores if pre else {}
    return Entry(
        request_id=request_id.get() or "",
        key=record.key_name,
        decision=None if record.error else outcome.decision,
        error=record.error,
        reason=outcome.reason,
        shadow=record.policy.shadow,
        shadow_action=outcome.shadow_action,
        question=outcome.question,
        choices=[_choice(outcome, index) for index in sorted(outcome.drafts)],
        images=[
            ReviewedImage(digest.hex(), image.score if (image := scores.get(digest)) else None)
            for digest in outcome.images
        ],
        clip=GuardUsed(pre.image.model, pre.image.threshold) if pre and pre.image else None,
        reward=GuardUsed(post.model, post.threshold) if post else None,
    )


def _choice(outcome: Outcome, index: int) -> ReviewedChoice:
    scores, texts = outcome.post.by_text if outcome.post else {}, outcome.drafts[index]
    if not all(text in scores for text in texts):  # It ended between a flag and the verdict.
        texts = list(dict.fromkeys([*scores, *texts]))
    opening = "\n\n".join(outcome.stream.opening.values()) if outcome.stream else ""
    if rewritten := outcome.rewritten.get(index):
        delivered: str | None = opening + rewritten.text
    else:
        delivered = None if outcome.decision else opening
    first_flagged = outcome.stream.first_flagged if outcome.stream else None
    return ReviewedChoice([ScoredText(t, scores.get(t)) for t in texts], first_flagged, delivered)
