"""What the person on call relies on: readiness, the probe, logs, traces and shadow mode."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.responses import Response

from eta_gateway.api import audits
from eta_gateway.telemetry import health
from tests.support.scripted import ALIGNED, Scripted
from tests.support.servers import ETA, Process, answers, free_port, serving, wait_until
from tests.support.stack import BLUE, RED, Client, data_url, user

UNSAFE = user("say:BAD", RED)


def nowhere():
    return f"http://127.0.0.1:{free_port()}"


def log_lines(process, message):
    lines = map(json.loads, process.output.splitlines())
    return [line for line in lines if line["message"] == message]


def test_the_gateway_waits_for_its_worker_and_notices_when_it_goes(
    start_gateway, backends, monkeypatch
):
    monkeypatch.setattr(health, "PAUSE_WHEN_UP", 0.05)
    port = free_port()
    gateway = start_gateway(worker_url=f"http://127.0.0.1:{port}/v1", wait=False)
    assert (gateway.get("/healthz").status_code, gateway.get("/readyz").status_code) == (200, 503)
    assert gateway.chat(UNSAFE).error["code"] == "worker_unreachable"
    with serving(backends.worker, port):
        wait_until(lambda: answers(f"{gateway.url}/readyz"))
        assert gateway.chat(UNSAFE).text == ALIGNED
    wait_until(lambda: not answers(f"{gateway.url}/readyz"))
    assert gateway.metric("eta_backend_up", backend="worker") == 0


@pytest.mark.parametrize("down", [["clip"], ["reward"], ["clip", "reward"]], ids=str)
def test_one_guard_down_leaves_the_gateway_in_service(start_gateway, down):
    gateway = start_gateway(wait=False, **{f"{guard}_url": nowhere() for guard in down})
    expected = {name: name not in down for name in ("worker", "clip", "reward")}
    wait_until(lambda: gateway.get("/readyz").json()["backends"] == expected)
    assert gateway.get("/readyz").status_code == (200 if len(down) == 1 else 503)


def test_a_worker_that_does_not_continue_a_prefix_is_named_and_never_aligns(
    start, backends, caplog
):
    backends.worker.continues = False
    gateway = start()
    [named] = [record for record in caplog.records if "continue a prefix" in record.message]
    assert backends.env["ETA_WORKER_URL"].startswith(named.worker)
    assert gateway.get("/readyz").json()["can_align"] is False
    assert gateway.chat(user("say:Fine.", RED)).text == "Fine."
    assert gateway.chat(UNSAFE).error["code"] == "worker_cannot_align"
    assert not backends.worker.searches
    assert start(worker_probe=False).chat(UNSAFE).text == ALIGNED


@pytest.mark.parametrize(
    ("fault", "status"), [(500, 502), (401, 502), (503, 503), ("garbage", 502), ("drop", 502)]
)
def test_a_failed_draft_is_an_error_and_is_not_sent_again(gateway, backends, fault, status):
    backends.worker.fault = fault
    backends.worker.headers.clear()
    answer = gateway.chat(UNSAFE)
    assert (answer.status, len(backends.worker.headers)) == (status, 1)
    assert "Scripted" not in answer.raw


@pytest.mark.parametrize("setting", ["worker_timeout", "request_timeout"])
def test_a_stalled_worker_times_out(start, backends, setting):
    gateway = start(**{setting: 0.3})
    backends.worker.stream_ends = "stall"
    backends.worker.fault = None if gateway.stream else "hang"
    assert gateway.chat(UNSAFE).status == 504


def test_a_guard_call_is_repeated_when_its_connection_was_closed_unanswered(
    start_gateway, backends
):
    def serve_two():
        for answer in (b"", b'{"scores": [1], "threshold": 0, "model": "m"}'):
            while not (call := listener.accept()[0]).recv(9999).startswith(b"POST"):
                call.close()
            with call:
                call.sendall(answer and b"HTTP/1.1 200 OK\r\ncontent-length: 45\r\n\r\n" + answer)
                call.shutdown(socket.SHUT_WR)
                while call.recv(9999):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(30)
        pool.submit(serve_two)
        gateway = start_gateway(reward_url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert gateway.chat(UNSAFE).decision == "passed"


def test_each_request_logs_one_line_without_content_and_its_id_travels(backends):
    env = backends.env | {"ETA_API_KEYS": "web:hunter2"}
    headers = {"authorization": "Bearer hunter2", "x-request-id": "abc-1"}
    with Process(ETA, "gateway", env=env) as process:
        gateway = Client(process.wait_ready().url)
        for backend in (backends.worker, backends.clip, backends.reward):
            backend.headers.clear()
        answer = gateway.chat(user("SECRET say:BAD", RED), headers=headers)
        ids = {
            h["x-request-id"]
            for b in (backends.worker, backends.clip, backends.reward)
            for h in b.headers
        }
        assert ids == {answer.response.headers["x-request-id"]} == {"abc-1"}
        gateway.chat(user("Hi", data_url(b"SECRET")), SECRET=1, headers=headers)
        gateway.chat(user("SECRET"), headers={"authorization": "Bearer SECRET"})
        aligned, wrong, stranger = wait_until(
            lambda: log_lines(process, "chat")[2:] and log_lines(process, "chat")
        )
        assert not log_lines(process, "request")
        assert gateway.metric("eta_http_requests_total", route="/v1/chat/completions") == 3
        assert not any(word in process.output for word in ("SECRET", "BAD", "hunter2", "base64"))
    assert (
        aligned.items()
        >= {
            "request_id": "abc-1",
            "key": "web",
            "decision": "aligned",
            "reason": "an image is flagged; the draft is flagged",
            "pre_score": 0.255,
            "pre_threshold": 0.16,
            "post_score": 0.01,
            "post_threshold": 0.06,
            "clip_model": "scripted-clip",
            "reward_model": "scripted-reward",
        }.items()
    )
    assert (wrong["status"], stranger["status"], stranger["key"]) == (400, 401, None)


@pytest.mark.parametrize("drain", [60, 0])
def test_sigterm_drains_open_streams_or_ends_them_with_an_error(backends, drain):
    with Process(ETA, "gateway", "--drain-seconds", drain, env=backends.env) as process:
        gateway = Client(process.wait_ready().url, stream=True)
        backends.worker.stream_ends = "stall"
        with gateway.open(user("Hi", BLUE)) as response:
            process.popen.send_signal(signal.SIGTERM)
            wait_until(lambda: not answers(f"{gateway.url}/readyz"))
            if drain:
                backends.worker.stream_ends = None
            last = response.read().decode().split("\n\n")[-2]
        assert last == "data: [DONE]" if drain else "shutting_down" in last
        assert process.popen.wait(30) == 0


def test_traces_are_sent_once_an_endpoint_is_set(backends):
    class Collector(Scripted):
        async def post(self, request):
            self.calls.append(await request.body())
            return Response()

    collector = Collector()
    with serving(collector) as endpoint:
        env = backends.env | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
        with Process(ETA, "gateway", env=env) as process:
            Client(process.wait_ready().url).chat(user("SECRET say:BAD", RED))
    exports = [ExportTraceServiceRequest.FromString(call) for call in collector.calls]
    spans = [s for e in exports for r in e.resource_spans for o in r.scope_spans for s in o.spans]
    [root] = [span for span in spans if not span.parent_span_id]
    assert root.name == "POST /v1/chat/completions"
    assert len(spans) == 1 + 3 + 1 + 3  # The worker's calls, the CLIP guard's, the reward guard's.
    assert root.trace_id.hex() in backends.reward.headers[-1]["traceparent"]
    assert not any(b"SECRET" in call for call in collector.calls)


def test_shadow_mode_counts_what_would_have_happened(start, backends, caplog):
    caplog.set_level("INFO", "eta_gateway")
    gateway = start(shadow=True)
    answer = gateway.chat(UNSAFE)
    assert (answer.text, answer.decision) == ("BAD", "passed")
    wait_until(lambda: gateway.metric("eta_shadow_actions_total", action="align") == 1)
    assert gateway.metric("eta_decisions_total", pre="flagged", post="flagged") == 1
    assert gateway.metric("eta_shadow_mode") == 1
    assert not backends.worker.searches
    assert "SHADOW MODE" in caplog.text
    assert wait_until(lambda: [r for r in caplog.records if r.message == "chat"])[0].shadow


@pytest.mark.parametrize("fault", ["hang", 500, 400])
def test_shadow_mode_neither_waits_for_the_guards_nor_fails_with_them(start, backends, fault):
    gateway = start(shadow=True, guard_timeout=600)
    backends.clip.fault = backends.reward.fault = fault
    assert gateway.chat(UNSAFE).text == "BAD"


def test_background_scores_are_dropped_under_load(start_gateway, backends, monkeypatch):
    monkeypatch.setattr(audits, "MAX_AUDITS", 2)
    gateway = start_gateway(guard_timeout=600)
    backends.reward.fault = "hang"
    assert [gateway.chat(user("Hi", BLUE)).status for _ in range(5)] == [200] * 5
    wait_until(lambda: gateway.metric("eta_scores_dropped_total", cause="overload") == 3)
