"""Puts the journal between the gateway's code and the back ends.

The gateway's code runs in full for each condition. A call that an earlier condition or an earlier
run has made is answered from the journal, so all conditions share their drafts and scores.
"""

import hashlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

import msgspec

from eta_eval.journal import Journal, key_of
from eta_gateway.library import Answer, BackendError, Call
from eta_service.errors import ApiError, CommandError
from eta_service.wire import JsonObject, RewardRequest


class _Scale(msgspec.Struct):
    model: str
    threshold: float


@dataclass
class Tape:
    """The calls behind one result."""

    answers: dict[str, tuple[str, float]] = field(default_factory=dict)
    gating: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Seconds in each back end, up to the verdict."""
    searching: bool = False
    search_seconds: float = 0

    def start_search(self) -> None:
        self.searching = True

    def add(self, backend: str, key: str, answer: str, seconds: float) -> None:
        self.answers[key] = answer, seconds
        if not self.searching:
            self.gating[backend] += seconds
        elif backend != "clip":  # Relevance is scored beside the reward.
            self.search_seconds += seconds

    @property
    def seconds(self) -> float:
        """The calls' own times, put together as the gateway overlaps them."""
        drafting = max(self.gating["worker"], self.gating["clip"])
        return drafting + self.gating["reward"] + self.search_seconds


_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


class Replay:
    def __init__(self, journal: Journal, serves: Mapping[str, JsonObject]) -> None:
        """`serves` has what each back end said of itself when the run began."""
        self._journal = journal
        self._serves = serves
        self._first_scales: dict[str, _Scale] = {}

    @contextmanager
    def recording(self) -> Iterator[Tape]:
        """Only calls that led to a result are kept, so a garbled answer is never replayed."""
        token = _tape.set(tape := Tape())
        try:
            yield tape
        finally:
            _tape.reset(token)
        for key, answer in tape.answers.items():
            self._journal.add(key, list(answer))

    async def intercept(self, call: Call, send: Callable[[], Awaitable[Answer]]) -> Answer:
        if (tape := _tape.get()) is None:
            return await send()
        key = key_of(self._serves.get(call.backend), call.url, self._digest(call))
        known = self._journal.get(key)
        if known is None or not self._on_first_scale(call.backend, known[0]):
            started = time.perf_counter()
            answer = await _send_or_fail(call, send)
            if answer.status != 200:
                return answer
            known = answer.body.decode(errors="replace"), time.perf_counter() - started
            if not self._on_first_scale(call.backend, known[0]):
                raise CommandError(
                    f"The {call.backend} guard's model or threshold changed during the run. "
                    "Run the same command again once all its replicas serve the same."
                )
        tape.add(call.backend, key, *known)
        return Answer(200, known[0].encode(), {})

    def _digest(self, call: Call) -> str:
        body = b"".join(call.body)
        if call.backend == "reward" and not self._serves["reward"].get("reads_question"):
            responses = msgspec.json.decode(body, type=RewardRequest).responses
            body = msgspec.json.encode(RewardRequest(responses))  # The score depends on no more.
        return hashlib.sha256(body).hexdigest()

    def _on_first_scale(self, backend: str, answer: str) -> bool:
        """Whether an answer's scores, if it has any, are of the model that the run began with."""
        with suppress(msgspec.DecodeError):
            got, serves = msgspec.json.decode(answer, type=_Scale), self._serves[backend]
            said = _Scale(serves.get("model", got.model), serves.get("threshold", got.threshold))
            return got == self._first_scales.setdefault(backend, said)
        return True


async def _send_or_fail(call: Call, send: Callable[[], Awaitable[Answer]]) -> Answer:
    """The gateway works around some outages. A measurement must not count those answers."""
    try:
        answer = await send()
        if answer.status >= 429:
            raise BackendError(call.backend, "failed", f" (HTTP {answer.status})")
    except BackendError as error:
        raise ApiError(error.status, error.code, error.message) from None
    return answer
