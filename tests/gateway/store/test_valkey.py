"""Gateways over a real valkey-server, also while it is down."""

import signal

import pytest

from eta_gateway.app import create_app
from eta_gateway.settings import parse_settings
from eta_gateway.store import valkey as valkey_store
from eta_service.errors import StartupError
from tests.support.stack import RED, ResponsesClient, image_part, user
from tests.support.valkey import PASSWORD, ValkeyServer


@pytest.fixture
def client():
    return ResponsesClient


@pytest.mark.tools
def test_two_gateways_share_their_responses(start, valkey, backends):
    one, other = (start(store=valkey.url, api_keys="a:a,b:b", store_ttl=600) for _ in range(2))
    first = one.chat(user("say:Red.", RED), headers={"authorization": "Bearer a"})
    assert other.stored(first.id, "a").json() == first.body
    assert other.stored(first.id, "b").status_code == 404
    second = other.create("say:Two.", "a", previous_response_id=first.id)
    one.create(
        [{"id": first.body["output"][0]["id"]}, {"role": "user", "content": "Three"}],
        "a",
        previous_response_id=second.id,
    )
    start_of_it, *rest = (message["content"] for message in backends.worker.calls[-1]["messages"])
    assert (start_of_it[0], rest) == (
        image_part(RED),
        ["Red.", "say:Two.", "Two.\n\nRed.", "Three"],
    )
    assert all(0 < valkey.client.ttl(key) <= 600 for key in valkey.client.keys("eta:value:*"))
    assert other.stored(first.id, "a", "DELETE").status_code == 200
    assert one.create("Hi", "a", previous_response_id=second.id).status == 404


def assert_only_reads_fail(gateway, earlier):
    answer = gateway.create("say:Fine.")
    assert (answer.text, answer.body["store"]) == ("Fine.", False)
    reading = gateway.create("Hi", previous_response_id=earlier.id)
    assert (reading.status, reading.error["code"]) == (503, "store_unavailable")
    assert gateway.stored(earlier.id).status_code == 503
    assert gateway.get("/readyz").status_code == 200


@pytest.mark.tools
def test_it_answers_while_the_store_is_down_and_stores_again_once_it_is_back(start, caplog):
    with ValkeyServer() as server:
        gateway = start(store=server.url)
        earlier = gateway.create("Hi")
    with ValkeyServer(port=server.port):  # The gateway still has a connection to the first.
        assert gateway.create("Hi").body["store"]
    assert_only_reads_fail(gateway, earlier)
    assert gateway.metric("eta_responses_not_stored_total", cause="unavailable") == 1
    assert caplog.text.count("the store is failing") == 1
    assert PASSWORD not in str([vars(record) for record in caplog.records])
    with ValkeyServer(port=server.port):
        assert gateway.create("Hi").body["store"]


@pytest.mark.tools
def test_a_store_that_hangs_is_waited_for_once(start_gateway, valkey, monkeypatch):
    gateway = start_gateway(store=valkey.url)
    earlier = gateway.create("Hi")
    monkeypatch.setattr(valkey_store, "CALL_SECONDS", 0.2)
    monkeypatch.setattr(valkey_store, "REST_SECONDS", 3600)
    valkey.popen.send_signal(signal.SIGSTOP)
    try:
        assert_only_reads_fail(gateway, earlier)
        monkeypatch.setattr(valkey_store, "CALL_SECONDS", 3600)
        assert gateway.create("Hi").body["store"] is False
    finally:
        valkey.popen.send_signal(signal.SIGCONT)
    assert gateway.stored(earlier.id).json() == earlier.body
    assert gateway.create("Hi").body["store"]


@pytest.mark.tools
def test_a_store_that_fails_during_a_stream_is_told_in_its_last_event(start_gateway, backends):
    with ValkeyServer() as server:
        gateway = start_gateway(store=server.url, stream=True)
        backends.worker.steps = ["Fine.", lambda: server.popen.kill() or server.popen.poll()]
        answer = gateway.create("Hi")
    assert (answer.text, answer.body["store"]) == ("Fine.", False)


@pytest.mark.parametrize(
    "store", ["disk", "http://:secret@host", "valkey://:secret/x@host", "valkey://:secret@h?bad=1"]
)
def test_a_wrong_store_stops_start_up_without_showing_its_password(backends, store):
    with pytest.raises(StartupError, match="ETA_STORE is wrong") as raised:
        create_app(parse_settings(backends.env | {"ETA_STORE": store}))
    assert "secret" not in str(raised.value)
