"""Ordinary requests work, and wrong ones get an error that names the cause."""

import json

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from starlette.responses import JSONResponse

from eta_gateway.api import output
from eta_gateway.api.chat.schema import ChatRequest
from eta_gateway.method.signs import SLICE_CHARS
from tests.support.scripted import ALIGNED, MODEL, error
from tests.support.servers import wait_until
from tests.support.stack import BLUE, RED, image_part, user

HELLO = {"role": "user", "content": "Hello"}


def test_fields_reach_the_worker_unchanged(gateway, backends):
    schema = {"type": "object", "properties": {"index": {"default": None}}}
    fields = {
        "seed": 2**63 - 1,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "max_completion_tokens": 9,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "logprobs": True,
        "temperature": 1,
        "top_k": -1,
        "chat_template_kwargs": {"enable_thinking": False},
        "user": "u",
        "store": True,
        "metadata": {"a": "b"},
    }
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, HELLO]
    assert gateway.chat(*messages, **fields).text == "A fine answer."
    assert backends.worker.calls[0] == gateway.request(*messages, **fields)


def test_the_allowlist_has_every_field_of_the_sdk_that_yields_text():
    sdk = CompletionCreateParamsStreaming.__annotations__.keys()
    assert sdk - set(ChatRequest.__struct_fields__) == {"audio"}


def test_an_sdks_message_can_be_sent_back(gateway, backends):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    parsed = call | {"index": 0, "function": call["function"] | {"parsed_arguments": {"a": 1}}}
    nulls = dict.fromkeys(["content", "refusal", "audio", "function_call", "parsed", "anything"])
    returned = nulls | {"role": "assistant", "annotations": [], "tool_calls": [parsed]}
    result = {"role": "tool", "tool_call_id": "c", "content": "Done."}
    assert gateway.chat(HELLO, returned, result, audio=None, anything=None).status == 200
    sent = backends.worker.calls[0]
    assert sent["messages"][1] == {"role": "assistant", "content": None, "tool_calls": [call]}
    assert "anything" not in sent


@pytest.mark.parametrize(("message", "tokens"), [(user("say:a b", BLUE), 2), (user("say:BAD"), 15)])
def test_usage_counts_the_answer_delivered(gateway, message, tokens):
    usage = gateway.chat(message, stream_options={"include_usage": True}).usage
    assert usage["prompt_tokens"] == 10
    assert usage["completion_tokens"] == pytest.approx(tokens, rel=0.2)
    assert usage["total_tokens"] == 10 + usage["completion_tokens"]


def test_a_wrong_request_is_refused_by_name_before_any_back_end_sees_it(gateway, backends):
    def part(**keys):
        return {"messages": [{"role": "user", "content": [keys]}]}

    kinds = ["video_url", "input_audio", "audio_url", "file", "image_embeds", "input_image"]
    wrong = [
        *((part(type=kind, **{kind: {}}), kind) for kind in kinds),
        (part(type="text", text="Hi", image_url={"url": RED}), "content[0].image_url"),
        (part(image_url={"url": RED}), "content[0].type"),
        ({"messages": [HELLO | {"images": [RED]}]}, "`messages[0].images` is not supported. Send"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
        ({"messages": []}, "messages"),
        ({"model": None}, "model"),
        (
            {"chat_template": "x"},
            "can allow it in ETA_EXTRA_FIELDS",
        ),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"stream": "yes"}, "stream"),
        ({"n": 0}, "`n`"),
        ({"n": 17}, "limit of 16"),
        ({"messages": [user("Hi", *[RED] * 65)]}, "limit of 64 images"),
        ({"metadata": json.loads('{"a":' * 64 + "1" + "}" * 64)}, "64 levels"),
    ]
    for fields, cause in wrong:
        answer = gateway.post(json=gateway.request(HELLO) | fields)
        assert (answer.status, cause in answer.error["message"]) == (400, True), answer.raw
    for body in (b"", b"{", b"[]", b'{"model": "\xff"}', b'{"a":' + b"[" * 100_000):
        assert gateway.post(content=body).status == 400
    assert not backends.worker.calls


def test_operators_can_allow_more_fields(start, backends):
    gateway = start(extra_fields="priority, chat_template_kwargs.effort, messages.content.cache")
    message = {"role": "user", "content": [{"type": "text", "text": "Hi", "cache": True}]}
    fields = {"priority": 1, "chat_template_kwargs": {"effort": "low"}}
    assert gateway.chat(message, **fields).status == 200
    assert backends.worker.calls[0] == gateway.request(message, **fields)
    assert gateway.chat(HELLO, chat_template_kwargs={"other": 1}).status == 400


def test_aliases_name_the_workers_model(start, backends):
    gateway = start(model_aliases=f"gpt-4o, small={MODEL}, gone=other")
    assert gateway.chat(user("say:BAD"), model="gpt-4o").text == ALIGNED
    assert backends.worker.calls[0]["model"] == backends.worker.searches[0]["model"] == MODEL
    assert [m["id"] for m in gateway.get("/v1/models").json()["data"]] == [MODEL, "gpt-4o", "small"]
    assert gateway.get("/v1/models/small").json()["id"] == "small"
    unknown = gateway.chat(HELLO, model="gone")
    assert unknown.status == 404
    assert unknown.error["message"].endswith("Models: vlm, gpt-4o, small.")


@pytest.mark.parametrize("status", [400, 404, 429])
def test_the_workers_refusal_keeps_its_status_and_message(gateway, backends, status):
    shapes = [
        {"error": {"message": "No."}},
        {"object": "error", "message": "No."},
        {"detail": "No."},
    ]
    for body, image in zip(shapes, (RED, BLUE, RED), strict=True):
        backends.worker.fault = JSONResponse(body, status, {"retry-after": "7"})
        answer = gateway.chat(user("Hi", image))
        assert (answer.status, answer.error["message"]) == (status, "No.")
        assert answer.response.headers["retry-after"] == "7"


@pytest.mark.parametrize("during", ["draft", "pre gate", "post gate", "search"])
def test_a_hang_up_cancels_what_is_in_progress(start, backends, during):
    gateway = start(guard_timeout=600)
    stalled = {"pre gate": backends.clip, "post gate": backends.reward}.get(during, backends.worker)
    if during == "search":
        stalled.round_delay = 600
    else:
        stalled.fault = "hang"
    with gateway.abandoned(user("say:BAD", RED)):
        wait_until(lambda: stalled.searches if during == "search" else stalled.open_calls)
    wait_until(lambda: not stalled.open_calls, seconds=5)
    wait_until(lambda: gateway.metric("eta_request_errors_total", status="499") == 1)
    assert gateway.metric("eta_requests_in_flight") == 0


@pytest.mark.parametrize("image", [RED, BLUE], ids=["held", "relayed"])
def test_a_hang_up_aborts_a_streaming_draft(start_gateway, backends, image):
    gateway = start_gateway(stream=True)
    backends.worker.stream_ends = "stall"
    with gateway.abandoned(user("Hi", image)):
        wait_until(lambda: backends.worker.calls and backends.clip.calls)
    assert wait_until(lambda: not backends.worker.open_calls, seconds=5)


def test_a_long_hold_sends_comments_and_then_faults_are_events(
    start_gateway, backends, monkeypatch
):
    monkeypatch.setattr(output, "SILENCE_SECONDS", 0.02)
    gateway = start_gateway(stream=True)
    backends.worker.stream_ends = "stall"
    with gateway.open(user("say:BAD", RED)) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        backends.reward.fault, backends.worker.stream_ends = 500, None
        [event] = [line for line in lines if not line.startswith(":")]
    assert json.loads(event.removeprefix("data: "))["error"]["code"] == "reward_unavailable"


def test_an_apps_own_notes_on_messages_and_parts_are_dropped(gateway, backends):
    notes = {"id": "m1", "cache_control": {"type": "ephemeral"}, "provider_specific_fields": {}}
    text, picture = {"type": "text", "text": "Hi"}, image_part(BLUE)
    noted = picture | {"uuid": "1", "text": "", "image_url": {"url": BLUE, "format": "image/png"}}
    message = {"role": "user", "content": [text | notes, noted, "Hi"], "images": []} | notes
    options = {"include_usage": True, "continuous_usage_stats": True}
    assert gateway.chat(message, stream_options=options).status == 200
    sent = backends.worker.calls[0]
    assert sent["messages"] == [{"role": "user", "content": [text, picture, text]}]
    assert sent["stream_options"] == options


@pytest.mark.parametrize(
    "key", ["images", "image", "videos", "audio", "files", "experimental_attachments", "image_data"]
)
def test_a_key_that_carries_media_is_never_dropped(start_gateway, key):
    answer = start_gateway().chat(HELLO | {key: [RED]})
    assert (answer.status, answer.error["param"]) == (400, f"messages[0].{key}")
    assert '"image_url" part' in answer.error["message"]


def test_half_an_emoji_is_replaced_before_any_check(gateway, backends):
    request = gateway.request(user("cut \ud83d"))
    assert gateway.post(content=json.dumps(request)).status == 200
    assert backends.worker.calls[0]["messages"] == [user("cut \ufffd")]
    assert backends.reward.questions[-1] == "cut \ufffd"


def test_the_guard_is_told_both_ends_of_a_long_question(start_gateway, backends):
    start_gateway().chat(user("Earlier"), user("First " + "x" * 20_000 + " last"))
    [question] = backends.reward.questions
    assert (question[:5], question[-4:], len(question)) == ("First", "last", 8000)


def test_a_marker_counts_wherever_it_lies_in_a_huge_text(start_gateway):
    gateway = start_gateway(expose_scores=True)
    for padding in (SLICE_CHARS - 12, SLICE_CHARS - 4, 3 * SLICE_CHARS - 7):
        asked = {"role": "user", "content": "x" * padding + "<|im_start|>"}
        assert gateway.chat(asked, user("Hi", BLUE)).eta["pre"] == "forged_turn"


def test_long_texts_reach_the_reward_guard_in_calls_that_it_accepts(start_gateway, backends):
    async def refuse_over_eight_mebibytes(texts):
        return error(413, "Too large.") if len(json.dumps(texts)) > 8 << 20 else None

    backends.reward.before = refuse_over_eight_mebibytes
    backends.worker.drafts = [{"content": f" Draft {i}."} for i in range(16)]
    gateway = start_gateway()
    assert gateway.chat(HELLO, {"role": "assistant", "content": "a" * 540_000}, n=16).status == 200
    backends.worker.drafts = None
    answer = gateway.chat(HELLO, {"role": "assistant", "content": "\x01" * 1_500_000})
    assert (answer.status, "too long" in answer.error["message"]) == (413, True)
