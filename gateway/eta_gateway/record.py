"""What happened to one request: the source of its `eta` field, its log line and its metrics."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from eta_gateway.decision import Action, Decision, Post
from eta_gateway.gates import PostResult, PreResult
from eta_service.wire import JsonObject


@dataclass(slots=True)
class Record:
    key_name: str | None = None
    stream: bool = False
    images: int = 0
    pre: PreResult | None = None
    post: PostResult | None = None
    decision: Decision = Decision.PASSED
    shadow_action: Action | None = None
    status: int = 200
    error: str | None = None
    started: float = field(default_factory=time.perf_counter)
    seconds: float = 0
    first_token_seconds: float | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)
    audit: Callable[[], Awaitable[None]] | None = None
    """Fills in the scores that the answer did not wait for."""

    @property
    def post_state(self) -> Post:
        return self.post.state() if self.post else Post.UNKNOWN

    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.stage_seconds[stage] = time.perf_counter() - started

    def scores(self) -> JsonObject:
        image = self.pre.image if self.pre else None
        return {
            "pre": self.pre and self.pre.state,
            "pre_score": image and image.score,
            "pre_threshold": image and image.threshold,
            "post": self.post_state,
            "post_score": self.post and self.post.score,
            "post_threshold": self.post and self.post.threshold,
        }
