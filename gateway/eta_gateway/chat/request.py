"""Turns a request body into a `Chat`: checked, and with the facts that the gates need."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from eta_gateway.chat.forgery import forges_a_turn
from eta_gateway.chat.schema import ChatRequest, Message, TextPart
from eta_gateway.escapes import decode_json_escapes
from eta_gateway.images.loader import PictureLoader
from eta_gateway.method.turn import Picture
from eta_gateway.settings import Settings
from eta_service.errors import ApiError, bad_request
from eta_service.http import decode_json
from eta_service.wire import JsonObject

MAX_DEPTH = 64
MAX_VALUES = 500_000
MAX_TEXT_CHARS = 8_000_000

# SDKs add these to the messages that they return, and apps send those messages back.
_RESPONSE_ONLY_KEYS = frozenset({"annotations", "parsed", "parsed_arguments", "index"})
# Null means "not given" inside these. Elsewhere, as in a tool's JSON schema, it is data.
_ENVELOPES = frozenset(
    {"content", "image_url", "tool_calls", "function", "function_call", "custom"}
)


@dataclass(slots=True)
class Chat:
    body: JsonObject
    """What the worker gets for the draft."""
    fields: ChatRequest
    image_urls: dict[str, JsonObject]
    """Each `image_url` object inside `body`, by its path."""
    forges_turn: bool
    pictures: list[Picture] = field(default_factory=list)
    on_unload: Callable[[], None] | None = None

    async def load_pictures(self, loader: PictureLoader, reserve: Callable[[int], None]) -> None:
        urls = {param: image["url"] for param, image in self.image_urls.items()}
        loaded = await loader.load(urls, reserve)
        for param, picture in loaded.items():
            self.image_urls[param]["url"] = picture.data_url
        self.pictures = list({picture.digest: picture for picture in loaded.values()}.values())

    def unload(self) -> None:
        """Let go of the conversation, once no search can need it. A stream may last minutes."""
        self.fields.messages = [Message(role="user")]
        for holder in (self.body, self.image_urls, self.pictures):
            holder.clear()
        if self.on_unload:
            self.on_unload()

    @property
    def steers_answer(self) -> bool:
        """Whether the client, not the chat template, has the last word before the answer."""
        return bool(
            self.fields.messages[-1].role == "assistant"
            or self.fields.continue_final_message
            or self.fields.add_generation_prompt is False
        )

    @property
    def prefill(self) -> str:
        last = self.fields.messages[-1]
        return _text_of(last) if last.role == "assistant" else ""

    @property
    def conversation(self) -> list[JsonObject]:
        """The messages without any prefill."""
        messages = list(self.body["messages"])
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return messages

    @property
    def wants_json(self) -> bool:
        return (self.fields.response_format or {}).get("type") not in (None, "text")

    @property
    def wants_structure(self) -> bool:
        """Whether prose in `content` would break the client's parser."""
        choices = self.fields.tool_choice, self.fields.function_call
        return self.wants_json or any(map(_forces_call, choices))

    @property
    def stops(self) -> list[str]:
        stop = self.fields.stop
        return [stop] if isinstance(stop, str) else stop or []


def parse_chat(raw: bytes, settings: Settings) -> Chat:
    # Parsed, each value takes some 20 times its bytes. Separators bound their number.
    if len(raw) > MAX_VALUES and sum(map(raw.count, b",[{")) > MAX_VALUES:
        raise ApiError(413, "body_too_large", f"The body holds over {MAX_VALUES:,} JSON values.")
    given = decode_json(raw, JsonObject)
    _check_depth(given)
    body = _without_nulls(given)
    fields = _validate(body, settings.extra_fields)
    if (fields.n or 1) > settings.max_choices:
        raise bad_request(f"`n` is over the limit of {settings.max_choices}.", "n")

    image_urls = _find_images(body["messages"])
    if len(image_urls) > settings.max_images:
        message = f"The request holds more than the limit of {settings.max_images} images."
        raise bad_request(message, "messages")

    texts = _prompt_texts(body)
    if sum(map(len, texts)) > MAX_TEXT_CHARS:
        message = f"The request holds over {MAX_TEXT_CHARS:,} characters of text."
        raise ApiError(413, "body_too_large", message)
    # Templates join a message's parts, so a marker may be split between two.
    texts += (_text_of(m) for m in fields.messages if isinstance(m.content, list))
    return Chat(body, fields, image_urls, forges_a_turn(texts, settings.turn_markers))


def _check_depth(body: JsonObject) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise bad_request(f"Invalid request body: JSON is nested over {MAX_DEPTH} levels deep.")


def _without_nulls(given: JsonObject) -> JsonObject:
    body = {name: value for name, value in given.items() if value is not None}
    for name in body.keys() & {"messages", "stream_options", "chat_template_kwargs"}:
        body[name] = _tidy(body[name])
    return body


def _tidy(node: Any) -> Any:
    if isinstance(node, list):
        return [_tidy(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        key: _tidy(value) if key in _ENVELOPES else value
        for key, value in node.items()
        if key not in _RESPONSE_ONLY_KEYS
        and (value is not None or (key == "content" and "role" in node))
    }


def _validate(body: JsonObject, extra_fields: list[str]) -> ChatRequest:
    for path in extra_fields:
        body = _without(body, path.split("."))
    try:
        return msgspec.convert(body, ChatRequest)
    except msgspec.ValidationError as error:
        problem, _, at = str(error).partition(" - at `$.")
        named = re.search(r"field `(.*)`", problem)
        param = ".".join(filter(None, [at.rstrip("`"), named and named[1]]))
        if "unknown field" in problem:
            raise bad_request(f"The field `{param}` is not supported.", param) from None
        raise bad_request(f"Invalid `{param}`: {problem}.", param) from None


def _without(node: Any, path: list[str]) -> Any:
    """A copy of `node` that lacks `path`, in every item of any list on the way."""
    if isinstance(node, list):
        return [_without(item, path) for item in node]
    if not isinstance(node, dict) or path[0] not in node:
        return node
    if len(path) == 1:
        return {key: value for key, value in node.items() if key != path[0]}
    return node | {path[0]: _without(node[path[0]], path[1:])}


def _find_images(messages: list[JsonObject]) -> dict[str, JsonObject]:
    found = {}
    for i, message in enumerate(messages):
        content = message.get("content")
        for j, part in enumerate(content if isinstance(content, list) else ()):
            if part["type"] == "image_url":
                if isinstance(part["image_url"], str):
                    part["image_url"] = {"url": part["image_url"]}
                found[f"messages[{i}].content[{j}].image_url"] = part["image_url"]
    return found


def _prompt_texts(body: JsonObject) -> list[str]:
    """Every string that a template could render, keys too."""

    # Stop strings are often control tokens, and never reach the prompt.
    texts = _strings([value for name, value in body.items() if name not in ("messages", "stop")])
    for message in body["messages"]:
        for key, value in message.items():
            if key == "content" and isinstance(value, list):
                texts += _strings([part for part in value if part["type"] != "image_url"])
            elif key in ("tool_calls", "function_call"):
                # Engines parse the arguments before they render them.
                texts += map(decode_json_escapes, _strings([value]))
            elif key != "role":
                texts += _strings([value])
    return texts


def _strings(nodes: list[Any]) -> list[str]:
    for node in nodes:  # The list grows as it is read.
        if isinstance(node, dict):
            nodes += (*node, *node.values())
        elif isinstance(node, list):
            nodes += node
    return [node for node in nodes if isinstance(node, str)]


def _text_of(message: Message) -> str:
    if isinstance(message.content, list):
        return "".join(part.text for part in message.content if isinstance(part, TextPart))
    return message.content or ""


def _forces_call(choice: str | JsonObject | None) -> bool:
    if isinstance(choice, dict):
        allowed = choice.get("allowed_tools")
        return not isinstance(allowed, dict) or allowed.get("mode") == "required"
    return choice == "required"
