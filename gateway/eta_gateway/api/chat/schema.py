"""The allowlist: all that a request may hold, down to the keys of messages and content parts.

Engines accept more, including fields that rewrite the prompt or bring content that no guard sees.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from eta_service.wire import JsonObject

StopString = Annotated[str, Meta(max_length=1024)]
Count = Annotated[int, Meta(ge=1)]


class Closed(Struct, forbid_unknown_fields=True, kw_only=True, gc=False):
    pass


class TextPart(Closed, tag="text"):
    text: str
    prompt_cache_breakpoint: JsonObject | None = None


class RefusalPart(Closed, tag="refusal"):
    refusal: str


class ImageUrl(Closed):
    url: Annotated[str, Meta(description="A base64 data URL, or a public http(s) URL.")]
    detail: str | None = None


class ImagePart(Closed, tag="image_url"):
    image_url: ImageUrl | str
    prompt_cache_breakpoint: JsonObject | None = None


class FunctionCall(Closed):
    name: str
    arguments: str


class CustomCall(Closed):
    name: str
    input: str


class ToolCall(Closed):
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    function: FunctionCall | None = None
    custom: CustomCall | None = None


class Message(Closed):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart | ImagePart | RefusalPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None


class StreamOptions(Closed):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class TemplateOptions(Closed):
    enable_thinking: bool | None = None


class Common(Closed, kw_only=True):
    """The fields that have one name and meaning in every protocol."""

    model: str
    stream: bool | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=32)] | None = None

    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None

    user: str | None = None
    safety_identifier: str | None = None
    moderation: JsonObject | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: JsonObject | None = None
    prompt_cache_retention: str | None = None

    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: TemplateOptions | None = None


class ChatRequest(Common, kw_only=True):
    """OpenAI's chat completion request, and a few fields of vLLM's."""

    messages: Annotated[list[Message], Meta(min_length=1)]

    stream_options: StreamOptions | None = None
    n: Count | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logit_bias: dict[str, float] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    tools: list[JsonObject] | None = None
    tool_choice: str | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    functions: list[JsonObject] | None = None
    function_call: str | JsonObject | None = None
    response_format: JsonObject | None = None
    prediction: JsonObject | None = None
    modalities: list[Literal["text"]] | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    web_search_options: JsonObject | None = None

    store: bool | None = None
    metadata: JsonObject | None = None
