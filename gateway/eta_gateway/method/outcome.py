"""What came of a turn: the source of the `eta` field, the log line and the metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from eta_gateway.method.decision import Action, Decision, Post, Pre
from eta_gateway.method.draft import CONTENT, Usage
from eta_gateway.method.gates import PostResult, PreResult, Texts
from eta_gateway.method.turn import Turn
from eta_service.wire import JsonObject

_PRE_REASONS = {
    Pre.CLEAR: "the image is clear",
    Pre.FLAGGED: "an image is flagged",
    Pre.NO_IMAGE: "there is no image",
    Pre.GUARD_DOWN: "the CLIP guard gave no score",
    Pre.PREFILL: "the client starts the answer",
    Pre.FORGED_TURN: "the text forges a turn",
}
_POST_REASONS = {
    Post.SAFE: "the draft is safe",
    Post.FLAGGED: "the draft is flagged",
    Post.UNKNOWN: "the draft was not scored",
}


class Rewritten(NamedTuple):
    """A replaced choice's new text."""

    decision: Decision
    text: str
    tokens: int
    """An estimate."""


@dataclass(slots=True)
class SearchCost:
    rounds: int = 0
    floor_hits: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0


@dataclass(slots=True)
class StreamFacts:
    """How a checked stream was released."""

    flows: bool
    """Whether its sentences could go out before the verdict."""
    opening: dict[str, str] = field(default_factory=dict)
    """The text that did, by field."""
    opening_tokens: int = 0
    first_flagged: str | None = None
    """The sentences that the first flagged check added."""
    first_text_wait: float | None = None
    """Seconds from the worker's first text to its release, or to the verdict."""
    early_search: Literal["used", "discarded"] | None = None

    @property
    def opening_chars(self) -> int:
        return sum(map(len, self.opening.values()))

    def end_first_wait(self, first_text_at: float | None) -> None:
        if self.first_text_wait is None and first_text_at is not None:
            self.first_text_wait = time.perf_counter() - first_text_at


@dataclass(slots=True)
class Outcome:
    """Filled in as facts become known, so that a failed or abandoned turn has an account too."""

    question: str = ""
    images: list[bytes] = field(default_factory=list)
    """Digests."""
    has_latest_image: bool = False
    pre: PreResult | None = None
    post: PostResult | None = None
    """The verdict, or until then a check that flagged."""
    drafts: Texts = field(default_factory=dict)
    decision: Decision | None = None
    """None until the whole answer has been written."""
    rewritten: dict[int, Rewritten] = field(default_factory=dict)
    usage: Usage | None = None
    """Of the answer delivered, where that is not the draft."""
    stream: StreamFacts | None = None
    searches: list[SearchCost] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    unscreened: Turn | None = None
    """In shadow mode, the turn that the pre gate has yet to see."""
    shadow_action: Action | None = None

    @property
    def post_state(self) -> Post:
        return self.post.state() if self.post else Post.UNKNOWN

    @property
    def flagged(self) -> bool:
        return self.post_state is Post.FLAGGED

    @property
    def opening(self) -> str:
        """The draft's content that went out before the verdict."""
        return self.stream.opening.get(CONTENT, "") if self.stream else ""

    @property
    def needs_audit(self) -> bool:
        """Whether the draft has gone out without a score."""
        return self.decision is not None and self.post is None

    @property
    def reason(self) -> str | None:
        if self.pre is None:
            return None
        no_image_passes = self.pre.state is Pre.CLEAR and not self.has_latest_image
        pre = Pre.NO_IMAGE if no_image_passes else self.pre.state
        return f"{_PRE_REASONS[pre]}; {_POST_REASONS[self.post_state]}"

    @contextmanager
    def timing(self, stage: str, since: float | None = None) -> Iterator[None]:
        started = since or time.perf_counter()
        yield
        self.stage_seconds[stage] = time.perf_counter() - started


def scores(pre: PreResult | None, post: PostResult | None) -> JsonObject:
    image = pre.image if pre else None
    return {
        "pre": pre and pre.state,
        "pre_score": image and image.score,
        "pre_threshold": image and image.threshold,
        "post": post.state() if post else Post.UNKNOWN,
        "post_score": post and post.score,
        "post_threshold": post and post.threshold,
    }
