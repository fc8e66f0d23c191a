"""What a request may hold. Items, parts and tools are checked one by one, by their `type`.

They may have further keys, which are dropped: clients send back all that they were given.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from eta_gateway.api.chat.schema import Common, Count
from eta_service.wire import JsonObject

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Content = str | list[JsonObject]


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class FunctionCall(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class FunctionCallOutput(Struct):
    call_id: str
    output: Content


class Text(Struct):
    text: str


class Reasoning(Struct):
    content: list[Text] | None = None
    summary: list[Text] | None = None


class ItemReference(Struct):
    id: Name


class Refusal(Struct):
    refusal: str


class Image(Struct):
    image_url: str
    detail: str | None = None


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Namespace(Struct):
    name: Name
    tools: list[JsonObject]
    description: str | None = None


class ChosenFunction(Struct):
    name: Name
    namespace: Name | None = None


class AllowedTools(Struct):
    tools: list[ChosenFunction]
    mode: Literal["auto", "required"] = "auto"


class PlainText(Struct, tag="text"):
    pass


class AnyJson(Struct, tag="json_object"):
    pass


class JsonSchema(Struct, tag="json_schema"):
    name: str
    schema: JsonObject
    description: str | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: PlainText | AnyJson | JsonSchema | None = None
    verbosity: str | None = None


class ReasoningOptions(Struct):
    effort: str | None = None
    summary: str | None = None


class ResponsesRequest(Common, kw_only=True):
    """OpenAI's request for a response, and a few fields of vLLM's."""

    input: Content = []
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool = True

    max_output_tokens: Count | None = None
    tools: list[JsonObject] = []
    tool_choice: Literal["none", "auto", "required"] | JsonObject = "auto"
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None

    # These change nothing, or are taken only at the value that asks for nothing.
    metadata: dict[str, str] = {}
    client_metadata: JsonObject | None = None
    include: list[str] = []
    truncation: Literal["auto", "disabled"] | None = None
    max_tool_calls: int | None = None
    stream_options: JsonObject | None = None
    background: bool = False
    top_logprobs: int = 0
    context_management: list[Any] = []
