"""Keys, CORS, and the limits on what may be in progress."""

from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest

from eta_gateway.api.access import require_keys_beyond_loopback
from eta_gateway.settings import parse_settings
from eta_service.errors import StartupError
from tests.support.servers import wait_until
from tests.support.stack import BLUE, RED, user


def status_without_sending_the_body(gateway, length):
    with closing(HTTPConnection(gateway.url.removeprefix("http://"), timeout=30)) as connection:
        connection.putrequest("POST", "/v1/chat/completions")
        connection.putheader("content-length", length)
        connection.endheaders()
        return connection.getresponse().status


def test_only_a_listed_key_gets_in(start_gateway):
    gateway = start_gateway(api_keys="first==, web:second")
    given = {"Bearer first==": 200, "bearer second": 200, "Bearer web:second": 401}
    given |= {"Bearer": 401, "Bearer secon": 401, "Basic second": 401, "": 401}
    for header, status in given.items():
        headers = {"authorization": header}
        assert gateway.chat(user("Hi"), headers=headers).status == status
        assert gateway.get("/v1/models", headers=headers).status_code == status
    assert status_without_sending_the_body(gateway, 1000) == 401


def test_the_worker_gets_its_own_key_and_nobody_gets_the_clients(start, backends):
    gateway = start(api_keys="client-key", worker_api_key="worker-key")
    gateway.chat(user("say:BAD", RED), headers={"authorization": "Bearer client-key"})
    assert {sent["authorization"] for sent in backends.worker.headers} == {"Bearer worker-key"}
    assert not any("authorization" in h for h in (*backends.clip.headers, *backends.reward.headers))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_listening_beyond_loopback_needs_keys_or_consent(backends, host):
    require_keys_beyond_loopback("localhost", parse_settings(backends.env))
    for consent in ({"ETA_API_KEYS": "k"}, {"ETA_ALLOW_ANONYMOUS": "true"}):
        require_keys_beyond_loopback(host, parse_settings(backends.env | consent))
    with pytest.raises(StartupError, match="set ETA_API_KEYS"):
        require_keys_beyond_loopback(host, parse_settings(backends.env | {"ETA_API_KEYS": " , "}))


def test_cors_is_opt_in(start_gateway):
    def allowed(gateway, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        headers["access-control-request-headers"] = "authorization, x-stainless-os"
        response = httpx.options(
            f"{gateway.url}/v1/chat/completions", headers=headers, verify=False
        )
        return response.headers.get("access-control-allow-origin") == origin

    assert not allowed(start_gateway(), "http://chat.test")
    gateway = start_gateway(cors_origins="http://chat.test/", api_keys="k")
    assert allowed(gateway, "http://chat.test")
    assert not allowed(gateway, "http://other.test")
    refused = gateway.chat(user("Hi"), headers={"origin": "http://chat.test"}).response
    assert refused.headers["access-control-allow-origin"] == "http://chat.test"


def test_a_body_past_the_limit_is_refused_whether_or_not_it_says_its_length(start_gateway):
    gateway = start_gateway(max_body_bytes=1000)
    assert status_without_sending_the_body(gateway, 1001) == 413
    assert gateway.post(content=iter([b" " * 600] * 2)).status == 413


@pytest.mark.parametrize("limit", [{"max_requests": 1}, {"max_buffered_bytes": 1500}])
def test_past_what_may_be_in_flight_a_request_is_told_to_retry(start, backends, limit):
    gateway = start(**limit)
    message = user("Hi" * 400)
    backends.worker.fault = "hang"
    with gateway.abandoned(message):
        wait_until(lambda: backends.worker.open_calls)
        refused = gateway.chat(message)
        assert (refused.status, refused.response.headers["retry-after"]) == (429, "1")
    backends.worker.fault = None
    wait_until(lambda: gateway.metric("eta_requests_in_flight") == 0)
    assert gateway.chat(message).status == 200


def test_a_relayed_stream_gives_its_bytes_back_while_it_runs(start_gateway, backends):
    gateway = start_gateway(stream=True, max_buffered_bytes=1500)
    message = user("Hi" * 400, BLUE)
    backends.worker.stream_ends = "stall"
    with gateway.open(message) as first, gateway.open(message) as second:
        assert (first.status_code, second.status_code) == (200, 200)
