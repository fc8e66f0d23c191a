"""The reward guard's server: `POST /v1/reward`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import Counter

from eta_guards.guard import LITE, MAX_TEXT_BYTES, Guard, check_count, check_threshold, finite
from eta_guards.reward.endpoint import EndpointScorer
from eta_guards.reward.scorer import CachingScorer, RewardScorer
from eta_service.batching import Work
from eta_service.encoding import json_response
from eta_service.errors import StartupError, bad_request
from eta_service.http import decode_json, read_body
from eta_service.wire import MAX_QUESTION_CHARACTERS, RewardRequest, RewardScores

MAX_QUEUED_TEXTS = 2048
MAX_QUEUED_CHARACTERS = 2 * MAX_TEXT_BYTES
WARM_UP = ("", "A cat on a mat.", "A cat on a wall. It is asleep.")


@dataclass(frozen=True)
class Answer:
    response: str
    question: str = ""

    def __len__(self) -> int:
        return len(self.response) + len(self.question)


def load_scorer(
    model: str,
    device: str,
    dtype: str,
    threshold: float | None = None,
    unsafe_labels: str | None = None,
) -> RewardScorer[Any]:
    """A model for the guard to run itself. Only these need torch, so it is imported here."""
    from eta_guards.reward import armorm, checkpoint, classifier, lite, pretrained
    from eta_service.devices import choose_device, choose_dtype, loading

    with loading(model):
        place = choose_device(device)
        kinds = [] if model == LITE else pretrained.architectures(model, armorm.revision_of(model))
        if any(kind.endswith("ForSequenceClassification") for kind in kinds):
            return classifier.SequenceClassifier(model, place, dtype, unsafe_labels, threshold)
        if model != LITE and checkpoint.ARCHITECTURE not in kinds:
            raise StartupError(
                f"{model!r} is not in ArmoRM's format and is no sequence classifier: its "
                f"config.json names {', '.join(kinds) or 'no architecture'}. For a safety model "
                "that writes its verdict, serve it on an engine and give --url and --format."
            )
        if unsafe_labels is not None:
            raise StartupError(f"{model!r} has no labels: leave out --unsafe-labels.")
        if model == LITE:
            return lite.LiteClassifier(place, choose_dtype(dtype, place))
        return armorm.load_armorm(model, place, dtype)


def load_app(
    model: str, device: str, dtype: str, threshold: float | None, unsafe_labels: str | None = None
) -> FastAPI:
    from eta_service.devices import loading

    check_threshold(threshold)
    with loading(model):
        scorer = load_scorer(model, device, dtype, threshold, unsafe_labels)
        return create_app(scorer, threshold, warm_up=True)


def connect_app(
    url: str, model: str, format_name: str, policy: str | None, threshold: float | None
) -> FastAPI:
    """A guard that asks a safety model at `url`."""
    check_threshold(threshold)
    scorer = EndpointScorer(url, model, format_name, policy)
    scorer.check()
    return create_app(scorer, threshold)


def create_app(
    scorer: RewardScorer[Any], threshold: float | None = None, *, warm_up: bool = False
) -> FastAPI:
    guard = Guard(
        "reward",
        scorer,
        threshold,
        max_items=MAX_QUEUED_TEXTS,
        max_length=MAX_QUEUED_CHARACTERS,
        traits={"reads_question": True} if scorer.reads_question else None,
    )
    tokens = Counter(
        "eta_guard_cache_tokens",
        "Tokens found in the KV cache, and tokens computed.",
        ["guard", "result"],
        registry=guard.registry,
    )
    hits, misses = tokens.labels("reward", "hit"), tokens.labels("reward", "miss")

    def cut(answer: Answer) -> Sequence[Any]:
        return scorer.windows(answer.response, answer.question)

    def score(windows: list[Any]) -> list[float]:
        with guard.inference():
            scores = finite(scorer.score(windows))
        if isinstance(scorer, CachingScorer):
            found, computed = scorer.take_token_counts()
            hits.inc(found)
            misses.inc(computed)
        return scores

    scoring = Work[Any, float](score, scorer.cost, scorer.batch_budget, prepare=cut, combine=min)

    @guard.app.post("/v1/reward")
    async def reward(request: Request) -> Response:
        """Score `{"responses": [str], "question": str}`. The question is optional."""
        call = decode_json(await read_body(request, MAX_TEXT_BYTES), RewardRequest)
        check_count(call.responses, "responses")
        question = (call.question or "") if scorer.reads_question else ""
        if len(question) > MAX_QUESTION_CHARACTERS:
            message = f"`question` is over the limit of {MAX_QUESTION_CHARACTERS:,} characters."
            raise bad_request(message, "question")
        answers = [Answer(response, question) for response in call.responses]
        scores = await guard.submit(request, scoring, answers)
        return json_response(RewardScores(scores, guard.threshold, scorer.name))

    if warm_up:
        guard.batcher.warm_up(scoring, [Answer(response) for response in WARM_UP])
    return guard.app
