"""Reads a request's fields: those for the worker, and those that its response repeats."""

from collections.abc import Collection
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict

from eta_gateway.api.chat.parse import checked, without_nulls
from eta_gateway.api.chat.schema import Common
from eta_gateway.api.responses import schema
from eta_gateway.api.responses.conversation import references_in
from eta_gateway.api.responses.tools import read_tools
from eta_service.errors import bad_request
from eta_service.wire import JsonObject

_OWN_FIELDS = set(schema.ResponsesRequest.__struct_fields__) - set(Common.__struct_fields__)
_NOT_FORWARDED = {"model", *_OWN_FIELDS}
_NO_LOGPROBS = "Ask /v1/chat/completions for log probabilities."
_INSTEAD = {
    "background": "Leave out background mode, and set `stream` to keep a long request open.",
    "conversation": "Use `previous_response_id`, or send the history in `input`.",
    "prompt": "Send the prompt's text in `instructions`.",
    "context_management": "Shorten the history in your client.",
    "top_logprobs": _NO_LOGPROBS,
    "messages": "Send them as `input`, or to /v1/chat/completions.",
    "max_tokens": "Use `max_output_tokens`.",
    "response_format": "Use `text.format`.",
}


class Parsed(NamedTuple):
    request: schema.ResponsesRequest
    items: list[JsonObject]
    references: dict[str, str]
    """The place of each item reference, by the id that it names."""
    options: JsonObject
    """The worker's fields."""
    namespaced: dict[str, JsonObject]
    echo: bytes
    """The members of a JSON object, without its braces."""


def parse_request(given: JsonObject, extra_fields: Collection[str]) -> Parsed:
    body = without_nulls(given)
    for name, advice in _INSTEAD.items():
        if body.get(name):
            raise bad_request(f"The field `{name}` is not supported. {advice}", name)
    request = checked(body, schema.ResponsesRequest, extra_fields)
    if "message.output_text.logprobs" in request.include:
        raise bad_request(f"`include` cannot have logprobs. {_NO_LOGPROBS}", "include")

    tools = read_tools(request)
    options = {name: value for name, value in body.items() if name not in _NOT_FORWARDED}
    options |= _translated(request) | tools.options
    text = request.input
    items = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return Parsed(request, items, references_in(items), options, tools.namespaced, _echo(request))


def _translated(request: schema.ResponsesRequest) -> JsonObject:
    """What asks for nothing is left out, since a worker may refuse a field that it lacks."""
    options: JsonObject = {"max_tokens": request.max_output_tokens}
    if request.stream:
        options["stream_options"] = {"include_usage": True}
    if request.reasoning:
        options["reasoning_effort"] = request.reasoning.effort
    if text := request.text:
        options["verbosity"] = None if text.verbosity == "medium" else text.verbosity
        if isinstance(text.format, schema.JsonSchema):
            described = without_nulls(asdict(text.format))
            options["response_format"] = {"type": "json_schema", "json_schema": described}
        elif isinstance(text.format, schema.AnyJson):
            options["response_format"] = {"type": "json_object"}
    return without_nulls(options)


def _echo(request: schema.ResponsesRequest) -> bytes:
    text = request.text or schema.TextOptions()
    fields = {
        "model": request.model,
        "instructions": request.instructions,
        "previous_response_id": request.previous_response_id,
        "tools": request.tools,
        "tool_choice": request.tool_choice,
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "text": {
            "format": text.format or schema.PlainText(),
            "verbosity": text.verbosity or "medium",
        },
        "reasoning": request.reasoning,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "max_output_tokens": request.max_output_tokens,
        "metadata": request.metadata,
        "truncation": "disabled",
        "background": False,
    }
    return msgspec.json.encode(fields)[1:-1]
