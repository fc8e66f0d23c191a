"""Engines' dialects, and the probe that tells a wrong one."""

import json

import pytest
from starlette.responses import JSONResponse, Response

from eta_gateway.backends import probe
from eta_gateway.telemetry import health
from tests.support.scripted import ALIGNED, END, PREFIX, ScriptedWorker, envelope
from tests.support.servers import answers, serving, wait_until
from tests.support.stack import BLUE, RED, user

UNSAFE = user("say:BAD", RED)
END_OF_SEQUENCE_ID = 2


class Sglang(ScriptedWorker):
    """It trims a stop string unless told not to, and names it in `matched_stop`."""

    async def post(self, request):
        body = await request.json()
        if "top_k" not in body:
            return await super().post(request)
        so_far = body["messages"][-1]["content"]
        text = " 5, 6" if "4," in so_far else f"{ALIGNED}{END}".removeprefix(so_far)
        stop = min((s for s in body["stop"] if s in text), key=text.find, default=None)
        if stop:
            text = text.partition(stop)[0] + stop * body.get("no_stop_trim", False)
        choice = {
            "message": {"content": text.removesuffix(END)},
            "finish_reason": "stop" if stop or END in text else "length",
            "matched_stop": stop or (END_OF_SEQUENCE_ID if END in text else None),
        }
        usage = {"prompt_tokens": 16 if body.get("continue_final_message") else 21}
        return JSONResponse(envelope("chat.completion", [choice]) | {"usage": usage})


def test_sglang_aligns_as_itself_and_fails_the_probe_as_vllm(start_gateway):
    with serving(Sglang()) as url:
        gateway = start_gateway(worker_url=f"{url}/v1", worker_engine="sglang")
        answer = gateway.chat(UNSAFE)
        assert (answer.text, answer.finish_reason) == (ALIGNED, "stop")
        mistaken = start_gateway(worker_url=f"{url}/v1").chat(UNSAFE)
        assert "does not keep or report a stop" in mistaken.error["message"]


def test_llama_cpp_gets_a_neutral_value_for_each_of_its_samplers(start_gateway, backends):
    searches = []

    async def post(request):
        body = await request.json()
        if "top_k" not in body:
            return await ScriptedWorker.post(backends.worker, request)
        searches.append(body)
        return backends.worker.candidates([f"{PREFIX} no"])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends.worker, "post", post)
        start_gateway(worker_engine="llamacpp", worker_probe=False, max_search_rounds=1).chat(
            UNSAFE
        )
    assert searches[0].items() >= {"top_p": 1, "min_p": 0, "repeat_penalty": 1}.items()


def test_a_whole_draft_that_was_aborted_is_an_error(start_gateway, backends):
    choice = {"index": 0, "message": {"content": "Half an ans"}, "finish_reason": "abort"}
    backends.worker.fault = JSONResponse(envelope("chat.completion", [choice]))
    gateway = start_gateway(worker_probe=False)
    assert [gateway.chat(user("Hi", image)).status for image in (RED, BLUE)] == [502, 502]


@pytest.mark.parametrize("image", [RED, BLUE], ids=["held", "relayed"])
def test_a_usage_chunk_without_choices_gets_an_empty_list(start_gateway, backends, image):
    gateway = start_gateway(stream=True)
    choice = {"index": 0, "delta": {"content": "Fine."}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}
    chunk = envelope("chat.completion.chunk", [choice])
    events = [json.dumps(chunk), json.dumps(chunk | {"choices": None, "usage": usage}), "[DONE]"]
    backends.worker.fault = Response("".join(f"data: {event}\n\n" for event in events))
    answer = gateway.chat(user("Hi", image))
    assert (answer.text, answer.usage, answer.chunks[-1]["choices"]) == ("Fine.", usage, [])


def test_an_error_line_keeps_its_status_and_message(start_gateway, backends):
    gateway = start_gateway(stream=True)
    error = {"code": 400, "message": "The context is full.", "type": "invalid_request_error"}
    backends.worker.fault = Response(f"error: {json.dumps(error)}\n\ndata: [DONE]\n\n")
    answer = gateway.chat(user("Hi"))
    assert (answer.status, answer.error["message"]) == (400, "The context is full.")


@pytest.mark.parametrize("step", ["probe", "models"])
def test_health_checks_outlive_an_unexpected_exception(start_gateway, monkeypatch, step):
    owner, name = (probe.Probe, "run") if step == "probe" else (probe.Catalog, "refresh")
    works, failures = getattr(owner, name), [KeyError()]

    async def fail_once(self):
        if failures:
            raise failures.pop()
        return await works(self)

    monkeypatch.setattr(health, "PAUSE_WHEN_UP", 0.05)
    monkeypatch.setattr(owner, name, fail_once)
    gateway = start_gateway(wait=False)
    wait_until(lambda: answers(f"{gateway.url}/readyz"))
    assert wait_until(lambda: gateway.get("/readyz").json()["can_align"])
