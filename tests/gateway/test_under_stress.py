"""Chaos, generated requests, and inputs past the limits under a memory cap."""

import json
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from schemathesis.checks import not_a_server_error

from eta_gateway.images import fetch
from tests import chaos
from tests.support.scripted import MODEL
from tests.support.servers import ETA, Process
from tests.support.stack import Client, data_url, encoded, user


def test_a_short_chaos_run():
    report = chaos.run(requests=1000, concurrency=50)
    assert report["faults"].total() == 18


def test_requests_generated_from_the_openapi_description_cause_no_server_error(
    start_gateway, backends, monkeypatch
):
    monkeypatch.setattr(fetch, "_session", lambda _: NoNetwork())  # Generated URLs stay undialled.
    gateway = start_gateway()
    schema = schemathesis.openapi.from_url(f"{gateway.url}/openapi.json")
    operation = schema["/v1/chat/completions"]["POST"]
    statuses = set()

    @settings(max_examples=120, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]))
    def send(case):
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body["model"] = MODEL
        statuses.add(case.call_and_validate(checks=[not_a_server_error]).status_code)

    send()
    assert {200, 400} <= statuses


class NoNetwork:
    def get(self, *_, **__):
        raise aiohttp.ClientError

    async def close(self):
        pass


def test_the_openapi_example_works(start_gateway):
    gateway = start_gateway()
    operation = gateway.get("/openapi.json").json()["paths"]["/v1/chat/completions"]["post"]
    example = operation["requestBody"]["content"]["application/json"]["example"]
    assert gateway.post(json=example).decision == "passed"
    assert gateway.get("/docs").status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="The cap is Linux's.")
def test_inputs_at_and_past_the_limits_fit_in_two_gigabytes(backends):
    def request(**fields):
        return json.dumps({"model": MODEL, "messages": [user("Hi")]} | fields).encode()

    def picture(mode, side):
        return request(messages=[user("Hi", data_url(encoded(Image.new(mode, (side, side)))))])

    bodies = [
        (b'{"tools": [' + b"{}," * 16_000_000 + b"{}]}", 413),
        (b'{"tools": ' + b"[" * 400_000, 400),
        (request(messages=[user("<|" * 5_000_000)]), 413),
        (request(messages=[user("<|" * 1_000_000)]), 200),
        (picture("1", 30_000), 400),
        *[(picture("LA", 8192), 200)] * 3,
    ]
    with Process(ETA, "gateway", env=backends.env) as process, ThreadPoolExecutor(8) as pool:
        psutil.Process(process.popen.pid).rlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        gateway = Client(process.wait_ready().url)
        statuses = pool.map(lambda case: gateway.post(content=case[0]).status, bodies)
        assert list(statuses) == [status for _, status in bodies]
