"""Reports each request once: one log line without content, and its metrics."""

import logging
from functools import lru_cache
from typing import Any, Literal

from eta_gateway.method.outcome import Outcome, StreamFacts, scores
from eta_gateway.telemetry.metrics import Metrics
from eta_gateway.telemetry.record import Record
from eta_gateway.telemetry.reviews import Reviews
from eta_service.wire import JsonObject

log = logging.getLogger(__name__)


@lru_cache(maxsize=4096)
def _series(metric: Any, *labels: object) -> Any:
    """`labels()` checks its arguments and takes a lock each time."""
    return metric.labels(*labels)


class Reporter:
    def __init__(self, metrics: Metrics, reviews: Reviews) -> None:
        self._metrics = metrics
        self._reviews = reviews

    def report(
        self, record: Record, dropped: Literal["overload", "guard_error"] | None = None
    ) -> None:
        """`dropped` is why a background score was lost."""
        if dropped:
            self._metrics.scores_dropped.labels(dropped).inc()
        self._count_work(record.outcome)
        key = record.key_name or ""
        if record.error:
            _series(self._metrics.request_errors, key, record.status).inc()
            if record.error == "content_filter":
                _series(self._metrics.withheld, key).inc()
        else:
            self._count_answer(record, key)
        self._reviews.consider(record)
        level = logging.WARNING if record.status >= 500 else logging.INFO
        log.log(level, "chat", extra=_line(record))

    def _count_work(self, outcome: Outcome) -> None:
        """Whether or not it led to an answer."""
        metrics, stream = self._metrics, outcome.stream
        if outcome.pre and outcome.pre.image:
            metrics.pre_score.observe(outcome.pre.image.score)
        if outcome.post:
            metrics.post_score.observe(outcome.post.score)
        for search in outcome.searches:
            metrics.search_rounds.observe(search.rounds)
            metrics.search_tokens.observe(search.generated_tokens)
            if not (stream and stream.early_search == "discarded"):
                metrics.floor_hits.inc(search.floor_hits)
        if stream and stream.early_search:
            _series(metrics.early_searches, stream.early_search).inc()
        if stream and stream.flows and outcome.flagged:
            metrics.released_before_flag.observe(stream.opening_chars)

    def _count_answer(self, record: Record, key: str) -> None:
        metrics, outcome, decision = self._metrics, record.outcome, record.outcome.decision
        pre = outcome.pre.state if outcome.pre else "unknown"  # In shadow mode, if not sampled.
        _series(metrics.decisions, key, decision, pre, outcome.post_state).inc()
        if outcome.shadow_action:
            _series(metrics.shadow_actions, key, outcome.shadow_action).inc()
        _series(metrics.request_seconds, decision).observe(record.seconds)
        if record.first_token_seconds is not None:
            _series(metrics.first_token_seconds, decision).observe(record.first_token_seconds)
        for stage, seconds in (("images", record.images_seconds), *outcome.stage_seconds.items()):
            if seconds is not None:
                _series(metrics.stage_seconds, stage, decision).observe(seconds)
        if stream := outcome.stream:
            _series(metrics.checked_streams, _course(outcome, stream)).inc()
            for at, seconds in _waits(outcome, stream).items():
                if seconds is not None:
                    _series(metrics.check_wait_seconds, at).observe(seconds)


def _line(record: Record) -> JsonObject:
    outcome = record.outcome
    image = outcome.pre.image if outcome.pre else None
    line = {
        "key": record.key_name,
        "status": record.status,
        "error": record.error,
        "decision": None if record.error else outcome.decision,
        "reason": outcome.reason,
        "rule": record.policy.rule,
        **scores(outcome.pre, outcome.post),
        "clip_model": image and image.model,
        "reward_model": outcome.post and outcome.post.model,
        "images": record.images,
        "stream": record.stream,
        "ms": _milliseconds(record.seconds),
    }
    if record.policy.shadow:
        line |= {"shadow": True, "shadow_action": outcome.shadow_action}
    if stream := outcome.stream:
        line |= {
            "release": _course(outcome, stream),
            "released_chars": stream.opening_chars,
            "early_search": stream.early_search,
            **{f"{at}_wait_ms": _milliseconds(s) for at, s in _waits(outcome, stream).items()},
        }
    return line


def _course(outcome: Outcome, stream: StreamFacts) -> str:
    if not stream.flows:
        return "held"
    if outcome.flagged:
        return "stopped"
    return "flowed" if stream.first_flagged is None else "paused"


def _waits(outcome: Outcome, stream: StreamFacts) -> dict[str, float | None]:
    return {"first_text": stream.first_text_wait, "end": outcome.stage_seconds.get("post_gate")}


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e3, 1)
