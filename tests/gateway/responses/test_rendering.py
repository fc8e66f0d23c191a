"""Items, events and endings. The client checks each against the SDK's types and the deltas."""

import json
import logging

import pytest
from starlette.responses import Response

from tests.support import scripted
from tests.support.scripted import ALIGNED
from tests.support.servers import wait_until
from tests.support.stack import BLUE, RED, user


def call(name, arguments):
    return {"id": "workers-own", "function": {"name": name, "arguments": arguments}}


def kinds(answer):
    return [item["type"] for item in answer.body["output"]]


def names(answer):
    return [event["type"].removeprefix("response.") for event in answer.chunks]


def flag_after_an_opening(backends):
    backends.worker.steps = ["Fine. ", "Then", lambda: backends.reward.calls, " BAD."]


def test_a_text_has_its_events_in_order(streamed, backends):
    backends.worker.steps = ["Hello."]
    assert names(streamed.create("Hi")) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]


@pytest.mark.parametrize("image", [RED, BLUE], ids=["held", "relayed"])
def test_reasoning_text_and_calls_are_items_with_ids_of_our_own(gateway, backends, image):
    calls = [call("f", '{"a": "é\\n"}'), call("g", "")]
    backends.worker.drafts = [{"reasoning": "Hm.", "content": 'A "b".', "tool_calls": calls}]
    answer = gateway.chat(user("Hi", image))
    assert kinds(answer) == ["reasoning", "message", "function_call", "function_call"]
    message = answer.messages[0]
    assert (message["reasoning"], message["content"]) == ("Hm.", 'A "b".')
    assert [each["function"] for each in message["tool_calls"]] == [c["function"] for c in calls]
    assert len({each["id"] for each in message["tool_calls"]}) == 2
    assert "workers-own" not in answer.raw
    assert "chatcmpl" not in answer.raw
    assert (answer.usage["input_tokens"], answer.usage["total_tokens"]) == (10, 12)


def test_calls_that_arrive_mixed_go_out_one_after_the_other(streamed, backends):
    pieces = [(0, "fi", ""), (0, "rst", "[1"), (1, "second", "[3"), (0, "", ",2]"), (1, "", "]")]
    backends.worker.steps = [{"tool_calls": [call(*rest) | {"index": i}]} for i, *rest in pieces]
    answer = streamed.chat(user("Hi", BLUE))
    calls = [(item["name"], item["arguments"]) for item in answer.body["output"]]
    assert calls == [("first", "[1,2]"), ("second", "[3]")]
    indexes = [event["output_index"] for event in answer.chunks[2:-1]]
    assert indexes == sorted(indexes)


def test_reasoning_under_both_names_is_said_once(gateway, backends):
    backends.worker.steps = [{"reasoning": "Hm.", "reasoning_content": "Hm."}, "Yes."]
    assert gateway.create("Hi").messages[0]["reasoning"] == "Hm."


def test_an_empty_answer_is_an_empty_message(gateway, backends):
    backends.worker.drafts = [{"content": ""}]
    assert gateway.create("Hi").text == ""


def test_the_workers_details_of_usage_are_kept(gateway, monkeypatch):
    details = {"prompt_tokens_details": {"cached_tokens": 4}, "completion_tokens_details": None}
    monkeypatch.setattr(scripted, "draft_usage", lambda _: scripted.usage(["a"], 10) | details)
    assert gateway.create("Hi").usage["input_tokens_details"]["cached_tokens"] == 4


def test_only_a_cut_off_is_incomplete(gateway, backends, monkeypatch):
    monkeypatch.setattr(scripted, "finish_reason", lambda _: "length")
    cut = gateway.create("say:Once upon").body
    assert (cut["status"], cut["output"][0]["status"]) == ("incomplete", "incomplete")
    assert cut["incomplete_details"] == {"reason": "max_output_tokens"}
    assert gateway.create("say:BAD").body["status"] == "completed"
    assert gateway.create("say:BAD", max_output_tokens=6).body["status"] == "incomplete"
    backends.worker.rounds = [[" BAD. "], [" BAD. "]]
    refused = gateway.create("say:BAD")
    assert (refused.decision, refused.body["status"]) == ("refused", "completed")


def test_events_response_and_store_all_hold_the_opening_and_the_new_text(streamed, backends):
    flag_after_an_opening(backends)
    answer = streamed.create("Hi")
    opening, new = answer.text.split("\n\n")
    assert (opening.strip(), new, kinds(answer)) == ("Fine.", ALIGNED, ["message"])
    assert answer.eta == {"decision": "aligned", "opening_chars": len(opening)}
    assert "Then" not in answer.raw
    assert streamed.stored(answer.id).json() == answer.body
    backends.worker.steps = None
    streamed.create("And?", previous_response_id=answer.id)
    assert backends.worker.calls[-1]["messages"][1]["content"] == answer.text


def test_a_flag_that_is_an_error_fails_the_stream_and_stores_nothing(start_gateway, backends):
    gateway = start_gateway(stream=True, on_flag="error")
    assert gateway.chat(user("say:BAD", RED)).status == 400
    backends.reward.calls.clear()
    flag_after_an_opening(backends)
    answer = gateway.create("Hi")
    assert names(answer)[-3:] == ["output_text.delta", "error", "failed"]
    assert (answer.error["code"], answer.text.strip()) == ("content_filter", "Fine.")
    assert (answer.body["error"]["code"], answer.body["store"]) == ("invalid_prompt", False)
    assert gateway.stored(answer.id).status_code == 404


def test_a_call_that_breaks_off_is_never_done(streamed, backends):
    backends.worker.drafts = [{"tool_calls": [call("f", "{}"), call("g", "{}")]}]
    backends.worker.stream_ends = "cut"
    answer = streamed.chat(user("Hi", BLUE))
    assert answer.body["error"]["code"] == "server_error"
    assert not [name for name in names(answer) if name.endswith("done")]


def test_a_fault_after_only_keep_alives_is_a_whole_failed_stream(streamed, backends, monkeypatch):
    monkeypatch.setattr("eta_gateway.api.output.SILENCE_SECONDS", 0.01)
    backends.worker.fault, backends.worker.delay = 500, 0.2
    assert names(streamed.create("Hi")) == ["created", "in_progress", "error", "failed"]


def test_a_message_of_the_wrong_shape_is_the_workers_fault(whole, backends):
    choice = {"index": 0, "message": {"content": ["A"]}}
    backends.worker.fault = Response(json.dumps({"choices": [choice]}))
    assert whole.chat(user("Hi", BLUE)).error["code"] == "worker_garbled"


def test_keys_the_log_line_and_the_metrics_are_those_of_chat(start_gateway, caplog):
    gateway = start_gateway(api_keys="app:key")
    assert gateway.create("Hi").status == 401
    with caplog.at_level(logging.INFO):
        gateway.create("say:BAD private", "key")
        [line] = wait_until(lambda: [r for r in caplog.records if getattr(r, "decision", None)])
    assert (line.key, line.decision) == ("app", "aligned")
    assert "private" not in str(vars(line))
    assert gateway.metric("eta_decisions_total", decision="aligned") == 1
    assert gateway.metric("eta_http_requests_total", route="/v1/responses", status="401") == 1


def test_the_openapi_example_works(whole):
    operation = whole.get("/openapi.json").json()["paths"][whole.path]["post"]
    example = operation["requestBody"]["content"]["application/json"]["example"]
    assert whole.post(json=example).decision == "passed"
