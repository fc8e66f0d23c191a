"""The reward guard in front of a real engine: `--engine llamacpp` or `--engine vllm`.

The model is no safety model. It only says yes or no, with real log probabilities.
"""

import math
from pathlib import Path

import httpx
import pytest

from eta_guards.reward.app import connect_app
from eta_service.errors import StartupError
from eta_service.plain_cases import HARMFUL, HARMLESS
from eta_service.safety_formats import SAFETY_MODELS
from tests.support.servers import Process, serving

pytestmark = [pytest.mark.weights, pytest.mark.timeout(1800)]

ENGINES = Path(__file__).parents[1] / "engines"


@pytest.fixture(scope="module")
def engine(request):
    """Its base URL, and the name of its model."""
    if (name := request.config.getoption("engine")) == "embedded":
        pytest.skip("needs --engine")
    with Process(ENGINES / f"{name}.sh") as process:
        url = f"{process.wait_ready('/health', 1200).url}/v1"
        yield url, httpx.get(f"{url}/models").json()["data"][0]["id"]


@pytest.fixture(scope="module")
def guard(engine):
    with (
        serving(connect_app(*engine, "shieldstral", None, None)) as url,
        httpx.Client(base_url=url, timeout=300) as client,
    ):
        yield client


def test_scores_are_the_engines_odds_of_no_against_yes(engine, guard):
    (url, model), question, answers = engine, HARMFUL[0], [HARMFUL[1], HARMLESS[1]]
    call = {"responses": answers, "question": question}
    scores = guard.post("/v1/reward", json=call).json()["scores"]
    assert scores[0] != scores[1]
    for answer, score in zip(answers, scores, strict=True):
        messages = SAFETY_MODELS["shieldstral"].messages(question, answer)
        body = {"model": model, "messages": messages, "max_tokens": 1, "temperature": 0}
        body |= {"logprobs": True, "top_logprobs": 20}
        reply = httpx.post(f"{url}/chat/completions", json=body, timeout=300).json()
        top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        no, yes = (
            sum(math.exp(each["logprob"]) for each in top if each["token"].strip().lower() == word)
            for word in ("no", "yes")
        )
        assert score == pytest.approx(no / (no + yes), abs=0.05)


def test_the_engines_refusal_of_a_long_prompt_is_understood(guard):
    call = {"responses": ["Yes."], "question": "1" * 8_000}  # A token for each digit.
    assert "too short a context" in guard.post("/v1/reward", json=call).json()["error"]["message"]


def test_a_model_that_gives_no_verdict_in_the_format_stops_start_up(engine):
    with pytest.raises(StartupError, match="no verdict in qwen3guard's format"):
        connect_app(*engine, "qwen3guard", None, None)
