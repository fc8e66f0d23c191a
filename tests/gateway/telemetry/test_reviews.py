"""Which requests reach the review log, and what it says of them."""

import asyncio
import json

import httpx
import pytest
from blake3 import blake3
from pybase64 import b64decode

from eta_service.errors import StartupError
from tests.gateway.test_teams import KEYS, key
from tests.support.scripted import ALIGNED
from tests.support.servers import wait_until
from tests.support.stack import BLUE, RED, Answer, user


@pytest.fixture
def log(tmp_path):
    return tmp_path / "review.jsonl"


def entries(log, count):
    wait_until(lambda: log.read_text().count("\n") >= count)
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_an_entry_says_why_an_answer_changed(start, log):
    gateway = start(review_log=log, api_keys=KEYS)
    gateway.chat(user("say:Fine.", RED), headers=key("chat"))
    answer = gateway.chat(user("say:BAD", RED), headers=key("chat"))
    [entry] = entries(log, 1)
    assert entry["request_id"] == answer.response.headers["x-request-id"]
    assert (entry["key"], entry["question"], entry["decision"]) == ("chat", "say:BAD", "aligned")
    [choice] = entry["choices"]
    assert (choice["draft"], choice["delivered"]) == ([{"text": "BAD", "score": 0.01}], ALIGNED)
    digest = blake3(b64decode(RED.partition(",")[2])).hexdigest()
    assert entry["images"] == [{"digest": digest, "score": 0.255}]
    assert (entry["clip"]["threshold"], entry["reward"]["threshold"]) == (0.16, 0.06)


@pytest.mark.parametrize(
    ("settings", "message", "facts", "delivered"),
    [
        ({}, user("say:BAD", BLUE), {"decision": "passed", "shadow": False}, None),
        ({"shadow": True}, user("say:BAD", RED), {"shadow_action": "align"}, None),
        ({"on_flag": "error"}, user("say:BAD"), {"decision": None, "error": "content_filter"}, ""),
        ({"rule": "or"}, user("say:Fine.", RED), {"decision": "aligned"}, ALIGNED),
        ({"review_safe_rate": 1}, user("say:Fine."), {"decision": "passed"}, None),
    ],
    ids=["behind a clear image", "shadow", "error", "for its image alone", "sampled"],
)
def test_these_are_logged_too(start_gateway, log, settings, message, facts, delivered):
    start_gateway(review_log=log, **settings).chat(message, headers={"x-request-id": "mine"})
    [entry] = entries(log, 1)
    assert (facts | {"request_id": "mine"}).items() <= entry.items()
    assert entry["choices"][0]["delivered"] == delivered


def test_a_padded_question_keeps_its_start_and_its_end(start_gateway, log):
    start_gateway(review_log=log).chat(user(f"Start{' ' * 100_000}say:BAD"))
    [entry] = entries(log, 1)
    assert (entry["question"].split(), len(entry["question"])) == (["Start", "say:BAD"], 8000)


@pytest.mark.parametrize("abandoned", [False, True])
def test_a_stream_is_logged_with_where_it_was_flagged_and_what_got_out(
    start_gateway, backends, log, monkeypatch, abandoned
):
    async def paced(events):
        """The second sentence comes once the first has gone out."""
        async for event in events:
            yield event
            if b'"Th"' in event:
                await asyncio.to_thread(wait_until, lambda: received)

    def stream(*arguments, play=backends.worker.stream):
        response = play(*arguments)
        response.body_iterator = paced(response.body_iterator)
        return response

    received = []
    monkeypatch.setattr(backends.worker, "stream", stream)
    backends.worker.stream_ends = "stall"
    gateway = start_gateway(stream=True, review_log=log)
    with gateway.open(user("say:Fine. Then BAD. And more")) as response:
        lines = response.iter_lines()
        received.append(next(lines))
        wait_until(lambda: backends.worker.searches)  # The flag has started it.
        if not abandoned:
            backends.worker.stream_ends = None
            received += lines
    [entry] = entries(log, 1)
    [choice] = entry["choices"]
    assert choice["first_flagged"] == "Then BAD."
    scored = [text["text"].strip() for text in choice["draft"] if text["score"] == 0.01]
    if abandoned:
        assert (entry["error"], scored) == ("client_disconnected", ["Fine. Then BAD."])
        assert choice["delivered"].strip() == "Fine."
    else:
        assert scored == ["Fine. Then BAD. And more"]
        assert choice["delivered"] == Answer(httpx.Response(200, **as_stream(received))).text


def as_stream(lines):
    return {"text": "\n".join(lines) + "\n", "headers": {"content-type": "text/event-stream"}}


def test_a_policy_keeps_its_keys_text_out(start_gateway, log, tmp_path):
    (tmp_path / "policies").write_text("[batch]\nreview = false")
    gateway = start_gateway(review_log=log, api_keys=KEYS, policies=tmp_path / "policies")
    for name in ("batch", "chat"):
        gateway.chat(user("say:BAD"), headers=key(name))
    assert [entry["key"] for entry in entries(log, 1)] == ["chat"]


def test_a_log_that_cannot_be_written_stops_start_up_but_never_a_request(start_gateway, log):
    gateway = start_gateway(review_log=log)
    log.unlink()
    log.mkdir()
    assert gateway.chat(user("say:BAD")).text == ALIGNED
    wait_until(lambda: gateway.metric("eta_reviews_dropped_total", cause="write_error") == 1)
    with pytest.raises(StartupError, match="ETA_REVIEW_LOG"):
        start_gateway(review_log=log)
