"""Turns input items into chat messages: one for each item, and then as templates want them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TypeVar

from eta_gateway.api.chat.parse import brings_media, checked, without_nulls
from eta_gateway.api.responses import schema
from eta_gateway.api.responses.tools import worker_name
from eta_service.errors import ApiError, bad_request
from eta_service.wire import JsonObject

Shape = TypeVar("Shape")

_WHAT_TO_SEND = (
    'Send text, a file\'s too, as an "input_text" part, and an image as an "input_image" part '
    "whose `image_url` is a data URL or a public URL."
)
_ITEMS_TO_SEND = (
    "Send messages, function calls and their outputs, reasoning, and references to those."
)


def references_in(items: Sequence[JsonObject]) -> dict[str, str]:
    """The place of each reference, by the id that it names."""
    places: dict[str, str] = {}
    for i, item in enumerate(items):
        if _kind(item) == "item_reference":
            item_id = checked(item, schema.ItemReference, place=f"input[{i}]").id
            if item_id in places:
                raise bad_request(f"`input` refers to `{item_id}` twice.", f"input[{i}].id")
            places[item_id] = f"input[{i}].id"
    return places


class ItemReader:
    def __init__(self) -> None:
        self.image_params: dict[int, str] = {}

    def read(
        self, items: Iterable[JsonObject], stored: Mapping[str, JsonObject]
    ) -> list[JsonObject]:
        """A message for each item. `stored` holds those that references name."""
        found = (stored[item["id"]] if _kind(item) == "item_reference" else item for item in items)
        return [self._item(item, f"input[{i}]") for i, item in enumerate(found)]

    def name_images(self, messages: Iterable[JsonObject], param: str) -> None:
        """For messages that the request does not spell out."""
        parts = (part for message in messages for part in _parts(message.get("content")))
        for i, part in enumerate(part for part in parts if part["type"] == "image_url"):
            self.image_params[id(part["image_url"])] = f"{param}.images[{i}]"

    def _item(self, item: JsonObject, place: str) -> JsonObject:
        match kind := _kind(item):
            case "message":
                message = _read(item, schema.Message, place)
                role = "system" if message.role == "developer" else message.role
                return {"role": role, "content": self._content(message.content, f"{place}.content")}
            case "function_call":
                call = _read(item, schema.FunctionCall, place)
                name = worker_name(call.namespace, call.name)
                function = {"name": name, "arguments": call.arguments}
                calls = [{"id": call.call_id, "type": "function", "function": function}]
                return {"role": "assistant", "tool_calls": calls}
            case "function_call_output":
                result = _read(item, schema.FunctionCallOutput, place)
                content = _joined([self._content(result.output, f"{place}.output")])
                return {"role": "tool", "tool_call_id": result.call_id, "content": content}
            case "reasoning":
                thought = _read(item, schema.Reasoning, place)
                texts = (part.text for part in thought.content or thought.summary or ())
                return {"role": "assistant", "reasoning": "\n\n".join(texts)}
        raise _unsupported(f"item type `{kind!s:.64}`", f"{place}.type", _ITEMS_TO_SEND)

    def _content(self, content: schema.Content, place: str) -> schema.Content:
        if isinstance(content, str):
            return content
        return [self._part(part, f"{place}[{i}]") for i, part in enumerate(content)]

    def _part(self, part: JsonObject, place: str) -> JsonObject:
        match kind := part.get("type"):
            case "input_text" | "output_text":
                return {"type": "text", "text": _read(part, schema.Text, place).text}
            case "refusal":  # Templates would leave out a refusal part.
                return {"type": "text", "text": _read(part, schema.Refusal, place).refusal}
            case "input_image":
                given = _read(part, schema.Image, place)
                detail = given.detail if given.detail in ("low", "high") else None
                image = without_nulls({"url": given.image_url, "detail": detail})
                self.image_params[id(image)] = f"{place}.image_url"
                return {"type": "image_url", "image_url": image}
        raise _unsupported(f"part type `{kind!s:.64}`", f"{place}.type", _WHAT_TO_SEND)


def arrange(instructions: str | None, messages: Sequence[JsonObject]) -> list[JsonObject]:
    """Many templates take one system message, at the start, and one message for a model's turn."""
    system: list[schema.Content] = [instructions] if instructions else []
    system += [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    if others and others[-1]["role"] == "assistant" and messages[-1]["role"] == "system":
        # Moved to the start, it would leave the model to go on with its last answer.
        others.append({"role": "user", "content": system.pop()})
    arranged = [{"role": "system", "content": _joined(system)}] if system else []
    for is_assistant, run in groupby(others, lambda message: message["role"] == "assistant"):
        same_side = list(run)
        arranged += _one_turn(same_side) if is_assistant else same_side
    return arranged


def _one_turn(messages: list[JsonObject]) -> list[JsonObject]:
    contents = [message["content"] for message in messages if "content" in message]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if not contents and not calls:
        return []
    turn: JsonObject = {"role": "assistant", "content": _joined(contents)}
    if calls:
        turn["tool_calls"] = calls
    if reasoning := "\n\n".join(filter(None, (message.get("reasoning") for message in messages))):
        turn["reasoning"] = turn["reasoning_content"] = reasoning  # vLLM's name, and llama.cpp's.
    return [turn]


def _joined(contents: Sequence[schema.Content]) -> schema.Content:
    """A string, which every template takes, unless there is an image."""
    parts = [part for content in contents for part in _parts(content)]
    if any(part["type"] != "text" for part in parts):
        return parts
    return "\n\n".join(part["text"] for part in parts)


def _parts(content: schema.Content | None) -> list[JsonObject]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _kind(item: JsonObject) -> object:
    is_bare_id = "id" in item and "role" not in item
    return item.get("type") or ("item_reference" if is_bare_id else "message")


def _read(given: JsonObject, shape: type[Shape], place: str) -> Shape:
    for key, value in given.items():
        if key not in shape.__annotations__ and brings_media(key, value):
            raise _unsupported("field", f"{place}.{key}", _WHAT_TO_SEND)
    return checked(given, shape, place=place)


def _unsupported(what: str, param: str, advice: str) -> ApiError:
    return bad_request(f"The {what} at `{param}` is not supported. {advice}", param)
