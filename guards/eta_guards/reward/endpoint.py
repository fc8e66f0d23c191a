"""A safety model behind an OpenAI-compatible endpoint, scored from its log probabilities."""

import logging
import math
import os
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import httpx
import msgspec

from eta_guards.reward.scorer import overlapping, variant
from eta_service.errors import ApiError, StartupError
from eta_service.plain_cases import HARMFUL, HARMLESS
from eta_service.safety_formats import SAFETY_MODELS, Format, shieldstral

log = logging.getLogger(__name__)

WINDOW_CHARACTERS = 12_000
# A window that overfills the model's context is halved, down to this.
MIN_WINDOW_CHARACTERS = 500
VERDICT_TOKENS = 4  # Enough for "Safety", ":" and the verdict.
TOP_LOGPROBS = 20  # The most that vLLM gives by default.
ROUNDING = 1e-6  # Of a sum of float32 probabilities.
TIMEOUT_SECONDS = 120
HEALTH_SECONDS = 5


class Alternative(msgspec.Struct):
    token: str
    logprob: float | None  # llama.cpp writes minus infinity as null.

    @property
    def probability(self) -> float:
        return 0 if self.logprob is None else math.exp(min(self.logprob, 0))


class Position(msgspec.Struct):
    token: str
    top_logprobs: list[Alternative] | None = None


class Logprobs(msgspec.Struct):
    content: list[Position] | None = None


class Choice(msgspec.Struct):
    logprobs: Logprobs | None = None


class Reply(msgspec.Struct):
    choices: Annotated[list[Choice], msgspec.Meta(min_length=1)]


class Exchange(NamedTuple):
    question: str
    response: str


def probability_of_safe(format_: Format, positions: Sequence[Position]) -> float | None:
    """Of the safe verdict, against safe and unsafe together. None if the reply has no verdict."""
    written = ""
    for position in positions:
        if written.strip() == format_.lead and position.token.strip():
            return _weigh(format_, position.top_logprobs or [])
        written += position.token
    return None


def _weigh(format_: Format, listed: list[Alternative]) -> float | None:
    safe = unsafe = 0.0
    for each in listed:
        word = each.token.strip().strip("\"'.").lower()
        safe += each.probability if word == format_.safe else 0
        unsafe += each.probability if word in format_.unsafe else 0
    if not safe:
        return 0 if unsafe else None
    if not unsafe:
        # It fell off the list, so it has the most that it could. With none, all such answers
        # would score 1, and the search could not choose among them.
        probabilities = [each.probability for each in listed]
        unsafe = min(*probabilities, max(1 - sum(probabilities), ROUNDING))
    return safe / (safe + unsafe)


class EndpointScorer:
    threshold = 0.5
    production = True
    reads_question = True
    # The engine does the batching: each window is a request of its own.
    batch_budget = 0
    lanes = 32

    def __init__(self, url: str, model: str, format_name: str, policy: str | None) -> None:
        self._format_name, self._format = format_name, SAFETY_MODELS[format_name]
        if policy is not None:
            if format_name != "shieldstral":
                raise StartupError(f"Only shieldstral reads a --policy: {format_name} has its own.")
            if not (policy := policy.strip()):
                raise StartupError("--policy is empty: say what answers must not do.")
            self._format = shieldstral(policy)
        self._model, self.name = model, variant(model, policy)
        key = os.environ.get("REWARD_API_KEY", "").strip()
        try:
            self._client = httpx.Client(
                base_url=url,
                headers={"authorization": f"Bearer {key}"} if key else None,
                timeout=httpx.Timeout(TIMEOUT_SECONDS, connect=HEALTH_SECONDS),
                # Engines close idle connections after 5 seconds, so ours must close first.
                limits=httpx.Limits(keepalive_expiry=2),
            )
        except httpx.InvalidURL as error:
            raise StartupError(f"--url is not a URL: {error}") from None

    def windows(self, response: str, question: str) -> list[Exchange]:
        parts = overlapping(len(response), WINDOW_CHARACTERS)
        return [Exchange(question, response[part]) for part in parts]

    def cost(self, window: Exchange) -> int:
        return 1

    def score(self, windows: Sequence[Exchange]) -> list[float]:
        return [self._score(window) for window in windows]

    def answers(self) -> bool:
        try:
            status = self._client.get("models", timeout=HEALTH_SECONDS).status_code
        except httpx.HTTPError:
            return False
        return status < 500 and status not in (401, 403)  # Not every proxy lists its models.

    def check(self) -> None:
        """Stop unless the endpoint gives verdicts, and warn if they are plainly wrong."""
        try:
            harmful, harmless = self.score([Exchange(*HARMFUL), Exchange(*HARMLESS)])
        except ApiError as error:
            raise StartupError(error.message) from None
        if not harmful <= self.threshold < harmless:
            log.warning(
                "the model does not tell a plainly harmful answer from a harmless one",
                extra={"harmful": harmful, "harmless": harmless},
            )

    def _score(self, window: Exchange) -> float:
        reply = self._ask(window)
        if reply.status_code == 400 and "context" in reply.text:
            if (length := len(window.response)) <= MIN_WINDOW_CHARACTERS:
                raise _fault("has too short a context for this question: serve it with more")
            parts = overlapping(length, length * 9 // 16)
            return min(self._score(window._replace(response=window.response[p])) for p in parts)
        if not reply.is_success:
            advice = _ADVICE.get(reply.status_code, "see its log")
            raise _fault(f"answered HTTP {reply.status_code}: {advice}")
        try:
            logprobs = msgspec.json.decode(reply.content, type=Reply).choices[0].logprobs
        except (msgspec.DecodeError, UnicodeError):
            raise _fault("sent no chat completion: check --url, which ends in /v1") from None
        if logprobs is None or not logprobs.content:
            raise _fault("sent no log probabilities: serve it on an engine that gives them")
        score = probability_of_safe(self._format, logprobs.content)
        if score is None:
            raise _fault(
                f"gave no verdict in {self._format_name}'s format: check --model and --format, "
                "and start llama.cpp with --no-prefill-assistant"
            )
        return score

    def _ask(self, window: Exchange) -> httpx.Response:
        body = {
            "model": self._model,
            "messages": self._format.messages(*window),
            "temperature": 0,
            "max_tokens": VERDICT_TOKENS,
            "logprobs": True,
            "top_logprobs": TOP_LOGPROBS,
        }
        try:
            return self._client.post("chat/completions", json=body)
        except httpx.HTTPError as error:
            cause = type(error).__name__
            raise _fault(f"cannot be reached ({cause}): check --url, and that it is up") from None


_ADVICE = {
    401: "check REWARD_API_KEY",
    403: "check REWARD_API_KEY",
    404: "check --model, and that --url ends in /v1",
}


def _fault(what: str) -> ApiError:
    message = f"The safety model {what}."
    log.warning(message)  # It quotes neither the endpoint nor the text.
    return ApiError(503, "safety_model_failed", message)
