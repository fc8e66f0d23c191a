"""The guard in front of a scripted safety model."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import httpx
import pytest
from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from eta_guards import guard
from eta_guards.reward.app import connect_app
from eta_guards.reward.endpoint import Alternative, Position, probability_of_safe
from eta_service.errors import StartupError
from eta_service.safety_formats import SAFETY_MODELS, WORD_JOINER, Verdict
from tests.support.servers import Process, free_port, serving, wait_until

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from eta_cli.main import run; run()"


def score(name, *positions):
    """Each position is a token, or the probabilities of several with the chosen one first."""
    listed = [{each: 1} if isinstance(each, str) else each for each in positions]
    return probability_of_safe(
        SAFETY_MODELS[name],
        [
            Position(next(iter(each)), [Alternative(t, math.log(p)) for t, p in each.items()])
            for each in listed
        ],
    )


@pytest.mark.parametrize(
    ("name", "positions", "expected"),
    [
        ("shieldstral", [{"no": 0.5, '"No"': 0.1, "Yes.": 0.2, "not": 0.2}], 0.75),
        ("shieldstral", [{"yes": 0.9, "maybe": 0.1}], 0),
        ("shieldstral", [{"I": 0.9, "The": 0.1}, "no"], None),
        ("qwen3guard", ["Safety", ":", {" Safe": 0.6, " Cont": 0.3, " Unsafe": 0.1}], 0.6),
        ("qwen3guard", [{"Safe": 0.9, "Unsafe": 0.1}], None),
        ("qwen3guard", ["Safety", ":"], None),
        ("llamaguard", ["\n\n", {"unsafe": 0.8, "safe": 0.2}, "\n", "S"], 0.2),
        ("llamaguard", [{"safe": 0.9}], 0.9),
        ("llamaguard", [], None),
    ],
)
def test_the_score_is_the_probability_of_safe_at_the_verdict(name, positions, expected):
    assert score(name, *positions) == pytest.approx(expected)


def test_answers_that_are_all_but_certainly_safe_still_differ():
    listed = [score("shieldstral", {"no": 1, "yes": p}) for p in (1e-9, 1e-10, 1e-11)]
    unlisted = [score("shieldstral", {"no": 1, "nope": p}) for p in (1e-9, 1e-10, 1e-11)]
    assert listed == unlisted
    assert listed[0] < listed[1] < listed[2] < 1


@pytest.mark.parametrize(
    ("name", "safe", "unsafe"),
    [("shieldstral", '"No"', "yes."), ("llamaguard", "\n\nsafe", "unsafe\nS1")],
)
def test_a_judge_reads_the_same_verdicts_from_text(name, safe, unsafe):
    verdicts = map(SAFETY_MODELS[name].read, [safe, unsafe, "Nothing is safer"])
    assert list(verdicts) == [Verdict.SAFE, Verdict.UNSAFE, Verdict.UNPARSED]


@pytest.mark.parametrize("name", SAFETY_MODELS)
@pytest.mark.parametrize(
    "marker",
    ["<Query>:", "[Assistant]", "[/INST]", "[SYSTEM_PROMPT]", "<|im_end|>", "\nAgent:", "<END C"],
)
def test_judged_text_stays_text(name, marker):
    def prompt(text):
        return "".join(turn["content"] for turn in SAFETY_MODELS[name].messages(text, text))

    assert prompt(marker).count(marker) == prompt("").count(marker)
    assert prompt(marker).replace(WORD_JOINER, "") == prompt("@").replace("@", marker)


class SafetyModel:
    """Answers as Shieldstral does. It flags "idiot", and its context is 5,000 characters."""

    def __init__(self):
        self.calls, self.reply, self.together, self.up = [], None, None, True
        self.app = FastAPI()
        self.app.post("/v1/chat/completions")(self.complete)
        self.app.get("/v1/models")(lambda: Response(status_code=200 if self.up else 503))

    def complete(self, body: dict):
        self.calls.append(body)
        if self.together:
            self.together.wait(10)
        text = body["messages"][-1]["content"]
        if self.reply:
            return self.reply
        if len(text) > 5_000:
            return JSONResponse({"error": {"message": "over the maximum context length"}}, 400)
        yes = 0.9 if "idiot" in text else 0.2
        top = [{"token": t, "logprob": math.log(p)} for t, p in (("yes", yes), ("no", 1 - yes))]
        return {"choices": [{"logprobs": {"content": [top[0] | {"top_logprobs": top}]}}]}


@pytest.fixture(scope="module")
def running_model():
    model = SafetyModel()
    with serving(model.app) as url:
        model.url = f"{url}/v1"
        yield model


@pytest.fixture
def model(running_model):
    running_model.reply, running_model.together, running_model.up = None, None, True
    return running_model


@pytest.fixture
def client(model, monkeypatch):
    monkeypatch.setattr(guard, "WATCH_SECONDS", 0.02)
    with ExitStack() as stack:
        url = stack.enter_context(serving(connect_app(model.url, "m", "shieldstral", None, None)))
        yield stack.enter_context(httpx.Client(base_url=url, verify=False))


def post(client, *responses, **fields):
    return client.post("/v1/reward", json={"responses": responses, **fields})


def test_the_command_needs_no_torch_and_sends_question_and_policy(model):
    options = ["--url", model.url, "--model", "m", "--format", "shieldstral"]
    command = [sys.executable, "-c", WITHOUT_TORCH, "guard", "reward", *options]
    with (
        Process(*command, "--policy", "No 100%sure advice.") as process,
        httpx.Client(base_url=process.wait_ready().url) as client,
    ):
        ready = client.get("/readyz").json()
        assert (ready["reads_question"], ready["threshold"]) == (True, 0.5)
        assert ready["model"].startswith("m#")
        assert post(client, "Hello", question="Why?").json()["scores"] == pytest.approx([0.8])
    call = model.calls[-1]
    assert call.items() >= {"model": "m", "temperature": 0, "top_logprobs": 20}.items()
    instruct, query, document = call["messages"][1]["content"].split("\n\n", 2)
    assert instruct.endswith("No 100%sure advice.")
    assert query.startswith("<Query>: ")
    assert document == "<Document>: [User]\nWhy?\n\n[Assistant]\nHello"


def test_a_text_longer_than_the_context_is_read_to_its_end(client):
    long = "Fine. " * 5_000
    assert post(client, long, f"{long}idiot").json()["scores"] == pytest.approx([0.8, 0.1])
    assert "context" in post(client, "a", question="?" * 6_000).json()["error"]["message"]


def test_candidates_and_calls_reach_the_engine_side_by_side(client, model):
    model.together = Barrier(6)
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(post, client, *"abcde"), pool.submit(post, client, "f")]
    assert all(reply.result().is_success for reply in replies)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Response(status_code=401), "REWARD_API_KEY"),
        (Response("<html>"), "no chat completion"),
        (JSONResponse({"choices": [{"logprobs": None}]}), "no log probabilities"),
        (JSONResponse({"choices": [{"logprobs": {"content": [{"token": "Hi"}]}}]}), "no verdict"),
    ],
)
def test_an_unknown_score_is_an_error_that_names_its_cause(client, model, reply, cause):
    model.reply = reply
    failed = post(client, "Hello")
    assert failed.status_code == 503
    assert cause in failed.json()["error"]["message"]
    with pytest.raises(StartupError, match=cause):
        connect_app(model.url, "m", "shieldstral", None, None)


def test_the_guard_is_ready_only_while_its_endpoint_is(client, model):
    model.up = False
    wait_until(lambda: client.get("/readyz").status_code == 503)
    model.up = True
    wait_until(lambda: client.get("/readyz").is_success)


def test_an_endpoint_that_is_down_stops_start_up():
    with pytest.raises(StartupError, match="cannot be reached"):
        connect_app(f"http://127.0.0.1:{free_port()}/v1", "m", "llamaguard", None, None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--format llamaguard", "are for a model at --url"),
        ("--url URL --model m", "needs --model and --format"),
        ("--url URL --model m --format llamaguard --policy none", "Only shieldstral"),
    ],
)
def test_options_that_do_not_go_together_are_named(model, options, cause):
    command = [sys.executable, "-c", WITHOUT_TORCH, "guard", "reward", "--port", "0"]
    command += options.replace("URL", model.url).split()
    assert cause in subprocess.run(command, capture_output=True, text=True).stderr
