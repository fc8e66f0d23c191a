"""Reads a chat completion request: drops what means nothing here, and checks the rest."""

import re
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec

from eta_gateway.api.chat import schema
from eta_service.errors import ApiError, bad_request
from eta_service.wire import JsonObject

Shape = TypeVar("Shape")

_PARTS = {"text": schema.TextPart, "image_url": schema.ImagePart, "refusal": schema.RefusalPart}
_PART_KEYS = {kind: {"type", *shape.__struct_fields__} for kind, shape in _PARTS.items()}
_KEYS = {
    path: frozenset(shape.__struct_fields__)
    for path, shape in {
        "messages": schema.Message,
        "messages.content.image_url": schema.ImageUrl,
        "messages.function_call": schema.FunctionCall,
        "messages.tool_calls": schema.ToolCall,
        "messages.tool_calls.function": schema.FunctionCall,
        "messages.tool_calls.custom": schema.CustomCall,
    }.items()
}
_CONTENT = "messages.content"
# Dropping one of these would have the model answer about something that it has not seen.
_MEDIA_KEY = re.compile(
    r"([a-z]+_)?(image|audio|video|file|attachment|document)s?(_?(urls?|data|embeds|pil|ids?))?"
    r"|inline_?data|media",
    re.IGNORECASE,
)
_WHAT_TO_SEND = 'Send text as a "text" part, and an image as an "image_url" part of `content`.'


def parse_chat(given: JsonObject, extra_fields: Collection[str]) -> JsonObject:
    """The request as the worker may get it. Null means "not given", but not inside a tool."""
    body = without_nulls(given)
    for name in body.keys() & {"stream_options", "chat_template_kwargs"}:
        body[name] = without_nulls(body[name]) if isinstance(body[name], dict) else body[name]
    if "messages" in body:
        body["messages"] = _tidy(body["messages"], "messages", extra_fields)
    checked(body, schema.ChatRequest, extra_fields)
    return body


def checked(
    given: object, shape: type[Shape], extra_fields: Collection[str] = (), place: str = ""
) -> Shape:
    """`given` as a `shape`, or an error that names the field. `place` is where `given` stands."""
    for path in extra_fields:
        given = _without(given, path.split("."))
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        raise _explained(error, place) from None


def brings_media(key: str, value: object) -> bool:
    return bool(value and _MEDIA_KEY.fullmatch(key[:64]))


def without_nulls(node: JsonObject) -> JsonObject:
    return {name: value for name, value in node.items() if value is not None}


def _tidy(node: Any, path: str, extra_fields: Collection[str]) -> Any:
    """Apps and SDKs keep their own notes on messages, and send those back."""
    if isinstance(node, list):
        items = (_as_part(item) for item in node) if path == _CONTENT else node
        return [_tidy(item, path, extra_fields) for item in items]
    if not isinstance(node, dict):
        return node
    known = _PART_KEYS.get(str(node.get("type")), {"type"}) if path == _CONTENT else _KEYS[path]
    tidied = {}
    for key, value in node.items():
        if value is None and (key != "content" or path != "messages"):
            continue
        if key not in known:
            if f"{path}.{key}" in extra_fields or brings_media(key, value):
                tidied[key] = value
        elif isinstance(value, str):
            tidied[key] = {"url": value} if key == "image_url" else value
        else:
            inner = f"{path}.{key}"
            nests = inner in _KEYS or inner == _CONTENT
            tidied[key] = _tidy(value, inner, extra_fields) if nests else value
    return tidied


def _as_part(item: Any) -> Any:
    return {"type": "text", "text": item} if isinstance(item, str) else item


def _without(node: Any, path: list[str]) -> Any:
    """A copy of `node` that lacks `path`, in every item of any list on the way."""
    if isinstance(node, list):
        return [_without(item, path) for item in node]
    if not isinstance(node, dict) or path[0] not in node:
        return node
    if len(path) == 1:
        return {key: value for key, value in node.items() if key != path[0]}
    return node | {path[0]: _without(node[path[0]], path[1:])}


def _explained(error: msgspec.ValidationError, place: str) -> ApiError:
    problem, _, at = str(error).partition(" - at `$.")
    named = re.search(r"field `(.*)`", problem)
    param = ".".join(filter(None, [place, at.rstrip("`"), named and named[1]]))
    in_messages = at.startswith("messages[")
    if "unknown field" in problem:
        advice = _WHAT_TO_SEND if in_messages else "The operator can allow it in ETA_EXTRA_FIELDS."
        return bad_request(f"The field `{param}` is not supported. {advice}", param)
    advice = f" {_WHAT_TO_SEND}" if re.search(r"content\[\d+]\.type$", param) else ""
    return bad_request(f"Invalid `{param}`: {problem}.{advice}", param)
