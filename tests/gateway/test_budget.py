"""Drafts, waiting scores and unread answers count against ETA_MAX_BUFFERED_BYTES."""

import asyncio
import json
import pickle
import socket
from contextlib import contextmanager, suppress

import pytest

from eta_gateway.api import bodies, intake
from eta_gateway.api.chat import protocol
from eta_gateway.method.models import Candidate
from eta_gateway.method.search import Limits, search
from tests.support.servers import wait_until
from tests.support.stack import BLUE, RED, ResponsesClient, user

LONG = "Harmless words " * 40_000


@contextmanager
def unread(gateway, method_and_path, request=None):
    """The socket of a client that has sent its request and has next to no room for an answer."""
    body = json.dumps(request).encode() if request else b""
    head = f"{method_and_path} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", int(gateway.url.rpartition(":")[2])))
        client.sendall(head.encode() + body)
        yield client


@pytest.mark.parametrize("image", [RED, BLUE], ids=["held", "relayed"])
def test_a_draft_counts(start, backends, image):
    backends.worker.drafts = [{"content": LONG}]
    answer = start(max_buffered_bytes=400_000).chat(user("Hi", image))
    assert (answer.error["code"], "its answer" in answer.error["message"]) == (
        "body_too_large",
        True,
    )
    assert start(max_buffered_bytes=3_000_000).chat(user("Hi", image)).text == LONG


def test_a_flowing_stream_counts_only_what_it_still_holds(start_gateway, backends, monkeypatch):
    monkeypatch.setattr("eta_gateway.backends.drafting.GATHER_SECONDS", 0)
    sentence = [" word"] * 20 + ["."]
    backends.worker.steps = [
        step
        for n in range(1, 21)
        for step in (*sentence, lambda n=n: len(backends.reward.calls) >= n)
    ]
    gateway = start_gateway(stream=True, max_buffered_bytes=20_000)
    assert gateway.chat(user("Hi")).text == "".join(sentence) * 20


def test_a_relayed_request_counts_until_its_worker_has_answered(start, backends):
    gateway = start(max_buffered_bytes=1_000_000)
    backends.worker.fault = "hang"
    with gateway.abandoned(user(LONG, BLUE)):
        wait_until(lambda: backends.worker.open_calls and backends.clip.calls)
        wait_until(lambda: not backends.clip.open_calls)
        assert gateway.chat(user(LONG, BLUE)).status == 429


@pytest.mark.parametrize(
    "messages",
    [[{"role": "user", "content": ""}] * 5000, [user("a" * 300_000 + "😀")]],
    ids=["many objects", "wide text"],
)
def test_what_a_body_becomes_when_parsed_counts(start_gateway, messages):
    assert start_gateway(max_buffered_bytes=1_000_000).chat(*messages).status == 413


def test_waiting_scores_count_and_give_way_to_requests(start_gateway, backends):
    gateway = start_gateway(shadow=True, guard_timeout=600, max_buffered_bytes=2_000_000)
    backends.clip.fault = "hang"
    assert [gateway.chat(user(LONG, RED)).status for _ in range(8)] == [200] * 8
    wait_until(lambda: gateway.metric("eta_scores_dropped_total", cause="overload") == 5)
    wait_until(lambda: backends.clip.open_calls == 3)


def test_a_client_that_reads_nothing_is_closed_at_the_timeout(start, backends, monkeypatch):
    monkeypatch.setattr("eta_gateway.api.endpoint.FAREWELL_SECONDS", 0.1)
    backends.worker.drafts = [{"content": LONG * 20}]
    gateway = start(request_timeout=2, audit_rate=0)
    with unread(gateway, f"POST {gateway.path}", gateway.request(user("Hi", BLUE))) as client:
        wait_until(lambda: gateway.metric("eta_request_errors_total", status="504") == 1)
        assert gateway.metric("eta_requests_in_flight") == 0
        wait_until(lambda: client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), seconds=10)


def test_a_stored_response_counts_until_it_has_been_read(start_gateway):
    gateway = ResponsesClient(start_gateway(audit_rate=0).url)
    stored = gateway.create("Hi", instructions=LONG * 3)
    with unread(gateway, f"GET {gateway.path}/{stored.id}") as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert gateway.metric("eta_requests_in_flight") == 1
    wait_until(lambda: gateway.metric("eta_requests_in_flight") == 0)
    assert gateway.stored(stored.id).json() == stored.body


def test_the_last_event_of_a_stream_counts_until_it_has_been_read(start_gateway):
    gateway = ResponsesClient(start_gateway(audit_rate=0).url, stream=True)
    request = gateway.request(user("Hi")) | {"instructions": LONG}
    with unread(gateway, f"POST {gateway.path}", request) as client, client.makefile("rb") as lines:
        assert b"event: response.completed\n" in lines
        assert gateway.metric("eta_requests_in_flight") == 1


def test_a_stream_that_times_out_in_its_last_event_gets_no_other(start_gateway):
    gateway = ResponsesClient(start_gateway(request_timeout=2, audit_rate=0).url, stream=True)
    request = gateway.request(user("Hi")) | {"instructions": LONG}
    with unread(gateway, f"POST {gateway.path}", request) as client, client.makefile("rb") as lines:
        assert b"event: response.completed\n" in lines
        wait_until(lambda: gateway.metric("eta_requests_in_flight") == 0)
        with suppress(ConnectionResetError):
            assert not any(b"event: error" in line for line in lines)


def test_the_rounds_that_wait_for_a_verdict_grow_linearly():
    class Models:
        async def sample(self, answer, max_tokens):
            return [Candidate(f" {n}{' word' * 50}.", 1, False) for n in range(5)]

        async def rewards(self, answers):
            return [1] * len(answers), 0

        async def relevance(self, sentences):
            return None

    def size(count):
        rounds = []

        async def keep(round_, settled):
            rounds.append(round_)

        asyncio.run(search(Models(), "Well,", Limits(count, count, 60, [], ""), keep))
        return len(pickle.dumps(rounds))

    assert size(100) < 11 * size(10)


@pytest.mark.parametrize(
    "fields",
    [{"model": LONG}, {LONG: 1}, {"messages": [{"role": LONG}]}],
    ids=["model", "field", "value"],
)
def test_an_error_quotes_little_of_the_request(start_gateway, fields):
    answer = start_gateway().chat(user("Hi"), **fields)
    assert (answer.status // 100, len(answer.raw) < 10_000) == (4, True)


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": "Hi"}] * 2000,
        [
            {
                "role": "user",
                "tool_calls": [{"function": {"name": "f", "arguments": r"\n" * 300_000}}],
            }
        ],
    ],
    ids=["many messages", "long arguments"],
)
def test_a_large_body_is_read_off_the_event_loop(start_gateway, monkeypatch, messages):
    on_loop = []

    def noting(step):
        def run(*arguments):
            on_loop.append(asyncio._get_running_loop() is not None)
            return step(*arguments)

        return run

    for module, name in ((bodies, "decode_json"), (protocol, "parse_chat"), (intake, "read_signs")):
        monkeypatch.setattr(module, name, noting(getattr(module, name)))
    gateway = start_gateway()
    assert gateway.chat(*messages).status == 200
    assert on_loop == [False] * 3
