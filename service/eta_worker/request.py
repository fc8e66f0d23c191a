"""The chat completion request that the worker supports. Anything else is refused by name."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from eta_service.errors import bad_request
from eta_service.http import decode_json

MAX_CHOICES = 32

Penalty = Annotated[float, Meta(ge=-2, le=2)]
TokenLimit = Annotated[int, Meta(ge=1)]
Stop = Annotated[str, Meta(min_length=1, max_length=1024)]

# These cannot change the text, wherever they stand and whatever their value.
_IGNORED = frozenset(
    {
        "annotations",
        "detail",
        "include_obfuscation",
        "metadata",
        "name",
        "parallel_tool_calls",
        "prediction",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
# These are supported only at the value that asks for nothing.
_NEUTRAL: dict[str, object] = {
    "function_call": "none",
    "functions": [],
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "tool_calls": [],
    "tool_choice": "none",
    "tools": [],
    "top_logprobs": 0,
}
_DEEPEST_OBJECT = 5  # messages[i].content[j].image_url


class Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class TextPart(Strict, frozen=True, tag="text"):
    text: str


class ImageUrl(Strict, frozen=True):
    url: str


class ImagePart(Strict, frozen=True, tag="image_url"):
    image_url: ImageUrl


class Message(Strict, frozen=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart | ImagePart] = ""

    @property
    def parts(self) -> list[TextPart | ImagePart]:
        if isinstance(self.content, str):
            return [TextPart(self.content)]
        return self.content or [TextPart("")]


class TemplateOptions(Strict, frozen=True, omit_defaults=True):
    enable_thinking: bool | None = None


class StreamOptions(Strict, frozen=True):
    include_usage: bool = False


class ChatRequest(Strict, frozen=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    model: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0

    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    stop: Stop | Annotated[list[Stop], Meta(max_length=32)] = []
    include_stop_str_in_output: bool = False

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


def parse_request(body: bytes) -> ChatRequest:
    try:
        request = msgspec.convert(_essentials(decode_json(body, dict[str, Any])), ChatRequest)
    except msgspec.ValidationError as error:
        raise bad_request(f"The embedded worker does not support this request: {error}") from None
    if request.continue_final_message and request.add_generation_prompt:
        message = "With continue_final_message, set add_generation_prompt to false."
        raise bad_request(message, "add_generation_prompt")
    if request.token_limit and request.min_tokens > request.token_limit:
        raise bad_request("min_tokens is greater than max_tokens.", "min_tokens")
    return request


def _essentials(value: object, depth: int = 0) -> object:
    """`value` without the fields that ask for nothing."""
    if depth <= _DEEPEST_OBJECT and isinstance(value, list):
        return [_essentials(item, depth + 1) for item in value]
    if depth <= _DEEPEST_OBJECT and isinstance(value, dict):
        return {
            name: _essentials(item, depth + 1)
            for name, item in value.items()
            if item not in (None, _NEUTRAL.get(name))
            and name not in _IGNORED
            and not name.startswith("prompt_cache_")
        }
    return value
