"""What the worker gets for a request, and what is refused."""

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eta_gateway.api.responses.conversation import ItemReader, arrange
from eta_gateway.api.responses.parse import parse_request
from eta_service.errors import ApiError
from eta_worker.request import parse_request as parse_as_the_embedded_worker
from tests.support.scripted import MODEL
from tests.support.stack import BLUE, image_part

HI = {"role": "user", "content": "Hi"}
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": None}
CLOCK = {"type": "function", "name": "clock", "description": "The time."}


def said(role, *parts):
    return {"role": role, "content": list(parts)}


def image(url=BLUE, **more):
    return {"type": "input_image", "image_url": url, **more}


def text(words, kind="input_text"):
    return {"type": kind, "text": words}


def test_fields_that_ask_for_nothing_do_not_reach_the_worker(whole, backends):
    answer = whole.create(
        "Hi",
        tools=[],
        tool_choice="auto",
        parallel_tool_calls=True,
        background=False,
        text={"format": {"type": "text"}, "verbosity": "medium"},
        conversation=None,
        reasoning={"summary": "auto"},
        include=["reasoning.encrypted_content"],
        metadata={"a": "b"},
        client_metadata={"c": "d"},
        truncation="auto",
        top_logprobs=0,
        instructions="",
        stream_options={"include_obfuscation": False},
    )
    assert answer.body["metadata"] == {"a": "b"}
    assert backends.worker.calls[0] == {"model": MODEL, "messages": [HI], "stream": False}


def test_options_get_the_workers_names(start_gateway, backends):
    described = {"name": "a", "schema": {"type": "object"}, "strict": True}
    start_gateway(extra_fields="priority").create(
        "Hi",
        max_output_tokens=9,
        temperature=0,
        top_k=3,
        priority=1,
        reasoning={"effort": "low"},
        text={"format": {"type": "json_schema"} | described},
    )
    assert backends.worker.calls[0] == {
        "model": MODEL,
        "messages": [HI],
        "stream": False,
        "max_tokens": 9,
        "temperature": 0,
        "top_k": 3,
        "priority": 1,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": described},
    }


def test_templates_get_one_system_message_and_one_message_for_each_turn(whole, backends):
    calls = [{"type": "function_call", "call_id": c, "name": "f", "arguments": "{}"} for c in "ab"]
    items = [
        said("developer", text("Two."), text("Three.")),
        HI,
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [],
            "content": [text("Hm.", "reasoning_text")],
        },
        said("assistant", text("On it.", "output_text")) | {"id": "msg_1", "phase": "commentary"},
        *calls,
        {"type": "function_call_output", "call_id": "a", "output": [text("Rain.")]},
        {"role": "system", "content": "Four."},
        {"type": "function_call_output", "call_id": "b", "output": [image(detail="auto")]},
    ]
    assert whole.create(items, instructions="One.").decision == "passed"
    function = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert backends.worker.calls[0]["messages"] == [
        {"role": "system", "content": "One.\n\nTwo.\n\nThree.\n\nFour."},
        HI,
        {"role": "assistant", "content": "On it.", "reasoning": "Hm.", "reasoning_content": "Hm."}
        | {"tool_calls": [{"id": c} | function for c in "ab"]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain."},
        {"role": "tool", "tool_call_id": "b", "content": [image_part(BLUE)]},
    ]


def test_a_last_instruction_after_an_answer_is_answered_and_makes_no_prefill(whole, backends):
    whole.create([HI, {"role": "assistant", "content": "Hello."}, said("developer", text("Go."))])
    assert backends.worker.calls[0]["messages"][-1] == said("user", text("Go.", "text"))


def test_the_embedded_worker_takes_a_returned_conversation(whole, backends):
    refusal = {"type": "refusal", "refusal": "No."}
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    items = [said("user", image(detail="high")), sealed, said("assistant", refusal), HI]
    whole.create(items, instructions="Be brief.", prompt_cache_key="a", max_output_tokens=5)
    request = parse_as_the_embedded_worker(msgspec.json.encode(backends.worker.calls[0]))
    assert (request.messages[2].content, request.token_limit) == ("No.", 5)


@pytest.mark.parametrize(
    ("choice", "offered", "chosen"),
    [
        ("none", ["weather", "clock"], "none"),
        (CLOCK, ["weather", "clock"], {"type": "function", "function": {"name": "clock"}}),
        ({"type": "allowed_tools", "mode": "required", "tools": [CLOCK]}, ["clock"], "required"),
    ],
)
def test_the_choice_of_tools(whole, backends, choice, offered, chosen):
    backends.worker.drafts = [{"content": "Fine."}]
    whole.create("Hi", tools=[WEATHER, CLOCK], tool_choice=choice)
    [request] = backends.worker.calls
    assert [tool["function"]["name"] for tool in request["tools"]] == offered
    assert request["tools"][-1]["function"] == {"name": "clock", "description": "The time."}
    assert request["tool_choice"] == chosen


def test_a_namespace_is_a_prefix_to_the_worker_alone(gateway, backends):
    function = {"name": "home__clock", "arguments": "{}"}
    backends.worker.drafts = [{"tool_calls": [{"id": "c", "function": function}]}]
    tools = [{"type": "namespace", "name": "home", "description": "At home.", "tools": [CLOCK]}]
    [call] = gateway.create("Hi", tools=tools).body["output"]
    assert (call["namespace"], call["name"]) == ("home", "clock")
    gateway.create([HI, call, HI], tools=tools)
    request = backends.worker.calls[1]
    assert request["tools"][0]["function"]["description"] == "At home.\nThe time."
    assert request["messages"][1]["tool_calls"][0]["function"] == function


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"tools": [CLOCK, {"type": "web_search"}]}, "tools[1].type", "`web_search`"),
        ({"tools": [{"type": "custom", "name": "a"}]}, "tools[0].type", '"function" tool'),
        ({"tools": [CLOCK, CLOCK]}, "tools[1].name", "two tools"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "missing"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "`file_search`"),
        ({"tool_choice": CLOCK}, "tool_choice", "`tools` lacks"),
        ({"background": True}, "background", "`stream`"),
        ({"conversation": "conv_1"}, "conversation", "`previous_response_id`"),
        ({"prompt": {"id": "p"}}, "prompt", "`instructions`"),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"n": 2}, "n", "not supported"),
        ({"chat_template": "x"}, "chat_template", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.name", "missing"),
        ({"input": []}, "input", "no message"),
        ({"input": [HI, {"role": "tool", "content": ""}]}, "input[1].role", "'tool'"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "`web_search_call`"),
        ({"input": [HI | {"images": [BLUE]}]}, "input[0].images", '"input_image"'),
        ({"input": [said("user", {"type": "input_file"})]}, "input[0].content[0].type", "a file's"),
        (
            {"input": [said("user", image(None, file_id="file-1"))]},
            "input[0].content[0].file_id",
            "data URL",
        ),
        (
            {"input": [said("system", text("A")), HI, said("user", image("data:,"))]},
            "input[2].content[0].image_url",
            "input[2].content[0].image_url: A data URL",
        ),
        (
            {
                "input": [
                    {"type": "function_call_output", "call_id": "a", "output": [image("data:,")]}
                ]
            },
            "input[0].output[0].image_url",
            "A data URL",
        ),
        ({"input": [said("user", *[image()] * 65)]}, "input", "64 images"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_refusal_names_the_clients_field_and_what_to_do(whole, backends, fields, param, advice):
    answer = whole.create(**{"input": "Hi"} | fields)
    assert (answer.status, answer.error["param"]) == (400, param)
    assert advice in answer.error["message"]
    assert not backends.worker.calls


KEYS = "type role content text id name tools output call_id arguments summary image_url mode"
VALUES = "message user assistant function namespace function_call function_call_output reasoning"
WORDS = st.sampled_from(f"{KEYS} {VALUES} item_reference input_image allowed_tools".split())
JUNK = st.recursive(
    WORDS | st.none() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
TYPED = st.builds(
    lambda kind, rest: rest | {"type": kind}, WORDS | JUNK, st.dictionaries(WORDS, JUNK, max_size=3)
)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(TYPED, st.sampled_from(["item", "part", "tool", "choice"]))
def test_any_item_part_or_tool_is_read_or_refused(junk, where):
    fields = {
        "item": {"input": [junk]},
        "part": {"input": [said("user", junk)]},
        "tool": {"tools": [junk]},
        "choice": {"tool_choice": junk},
    }[where]
    try:
        parsed = parse_request({"model": MODEL, "input": "Hi"} | fields, ())
        messages = arrange(
            None, ItemReader().read(parsed.items, dict.fromkeys(parsed.references, HI))
        )
    except ApiError as error:
        assert error.status == 400
        assert error.param.startswith(*fields)
    else:
        assert all("content" in message for message in messages)
