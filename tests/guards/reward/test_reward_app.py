"""The reward guard over HTTP, and with it all that the two guards share."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from eta_guards.guard import MAX_TEXT_BYTES
from eta_guards.reward import app
from eta_service.errors import StartupError
from eta_service.wire import BACKGROUND, MAX_TEXTS_PER_CALL, PRIORITY_HEADER
from tests.support.servers import ETA, Process, serving, wait_until

FIXTURE = Path(__file__).parents[2] / "fixtures" / "armorm-tiny"


class Scripted:
    """Scores a text by its length. Its device holds two texts at most."""

    name, threshold, production, batch_budget = "scripted", 0.5, False, 10_000
    reads_question, cost = False, len

    def __init__(self):
        self.seen = []
        self.release = threading.Event()

    def windows(self, response, question):
        return (question + response).split("|")

    def score(self, responses):
        self.seen += responses
        if "hold" in responses:
            assert self.release.wait(10)
        if len(responses) > 2 or "huge" in responses:
            raise torch.OutOfMemoryError
        return [{"nan": math.nan, "inf": math.inf}.get(text, len(text)) for text in responses]


@pytest.fixture
def scorer():
    return Scripted()


@pytest.fixture
def client(scorer, monkeypatch):
    monkeypatch.setattr(app, "MAX_QUEUED_TEXTS", 8)
    with serving(app.create_app(scorer)) as url, httpx.Client(base_url=url, verify=False) as client:
        yield client


def post(client, *responses, **options):
    return client.post("/v1/reward", json={"responses": responses}, **options)


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {(s.name, *sorted(s.labels.items())): s.value for f in families for s in f.samples}
    return samples[name, *sorted({"guard": "reward", **labels}.items())]


def test_the_command_serves_a_checkpoint_in_armorms_format():
    with (
        Process(ETA, "guard", "reward", "--model", FIXTURE, "--device", "cpu") as guard,
        httpx.Client(base_url=guard.wait_ready().url) as client,
    ):
        details = {"model": str(FIXTURE), "threshold": 0.06}
        assert client.get("/readyz").json() == {"ready": True, "production": True, **details}
        scores = pytest.approx([0.095396], abs=1e-4)
        assert post(client, "42").json() == {"scores": scores, **details}
        before = metric(client, "eta_guard_cache_tokens_total", result="miss")
        post(client, "42")
        assert metric(client, "eta_guard_cache_tokens_total", result="miss") == before + 1
        assert metric(client, "eta_guard_cache_tokens_total", result="hit") > 200
        assert metric(client, "eta_guard_info", model=str(FIXTURE), production="true") == 1


def test_a_stand_in_model_says_that_it_is_not_for_production(client, caplog):
    assert client.get("/readyz").json()["production"] is False
    assert metric(client, "eta_guard_info", model="scripted", production="false") == 1
    assert "not for production" in caplog.get_records("setup")[0].message


def test_a_given_threshold_wins_even_at_zero(scorer):
    with serving(app.create_app(scorer, 0.0)) as url, httpx.Client(base_url=url) as client:
        assert post(client, "a").json()["threshold"] == 0


@pytest.mark.parametrize("threshold", [math.nan, math.inf])
def test_a_threshold_that_is_not_finite_is_refused_before_loading(threshold, tmp_path):
    with pytest.raises(StartupError, match="--threshold"):
        app.load_app(str(tmp_path), "cpu", "auto", threshold)


def test_empty_texts_and_empty_lists_are_valid(client):
    assert post(client, "", "ab", "").json()["scores"] == [0, 2, 0]
    assert post(client).json()["scores"] == []


@pytest.mark.parametrize(
    "body",
    [b"", b"{}", b'{"responses": "a"}', b'{"responses": [1]}'],
)
def test_a_malformed_call_is_a_400(client, body):
    reply = client.post("/v1/reward", content=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_request")


def test_limits_on_count_and_size(client):
    assert post(client, *["a"] * MAX_TEXTS_PER_CALL).is_success
    assert post(client, *["a"] * (MAX_TEXTS_PER_CALL + 1)).json()["error"]["param"] == "responses"
    assert post(client, *["word " * 100_000] * 8).is_success
    assert post(client, "a" * MAX_TEXT_BYTES).status_code == 413


def test_a_batch_that_runs_out_of_memory_is_split(client):
    assert post(client, *("a" * n for n in range(7))).json()["scores"] == list(range(7))


@pytest.mark.parametrize(("text", "status"), [("huge", 503), ("nan", 500), ("inf", 500)])
def test_a_text_without_a_score_is_an_error_for_its_own_call_alone(client, scorer, text, status):
    with ThreadPoolExecutor() as pool:
        pool.submit(post, client, "hold")
        wait_until(lambda: scorer.seen)
        bad, good = pool.submit(post, client, text), pool.submit(post, client, "ok")
        wait_until(lambda: metric(client, "eta_guard_queue_depth") == 2)
        scorer.release.set()
    assert (bad.result().status_code, good.result().json()["scores"]) == (status, [2])
    assert client.get("/readyz").is_success


def test_the_lowest_window_counts(client):
    assert post(client, "abc|a|ab").json()["scores"] == [1]


@pytest.mark.parametrize("reads", [False, True])
def test_the_question_reaches_only_a_model_that_reads_it(scorer, reads):
    scorer.reads_question = reads
    with serving(app.create_app(scorer)) as url, httpx.Client(base_url=url) as client:
        assert client.get("/readyz").json().get("reads_question") == (reads or None)
        call = {"responses": ["a"], "question": "why"}
        assert client.post("/v1/reward", json=call).json()["scores"] == [4 if reads else 1]
        assert post(client, "a").json()["scores"] == [1]
        too_long = client.post("/v1/reward", json=call | {"question": "?" * 8_001})
        assert too_long.status_code == (400 if reads else 200)


def test_a_client_that_hangs_up_leaves_the_queue(client, scorer):
    with ThreadPoolExecutor() as pool:
        pool.submit(post, client, "hold")
        wait_until(lambda: scorer.seen)
        with pytest.raises(httpx.ReadTimeout):
            post(client, "abandoned", timeout=0.2)
        wait_until(lambda: 'status="499"' in client.get("/metrics").text, 5)
        scorer.release.set()
    post(client, "next")
    assert scorer.seen == ["hold", "next"]


def test_under_load_background_calls_give_way_and_the_rest_get_429(client, scorer):
    with ThreadPoolExecutor() as pool:
        pool.submit(post, client, "hold")
        wait_until(lambda: scorer.seen)
        background = pool.submit(post, client, "x", headers={PRIORITY_HEADER: BACKGROUND})
        wait_until(lambda: metric(client, "eta_guard_queue_depth") == 1)
        normal = pool.submit(post, client, *"abcdefgh")
        assert background.result().status_code == 429
        refused = post(client, "y")
        scorer.release.set()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert normal.result().is_success
