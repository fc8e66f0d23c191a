"""The OpenAPI description, with the request schema taken from the allowlist itself."""

import msgspec

from eta_gateway.api.chat.schema import ChatRequest
from eta_gateway.method.decision import Decision
from eta_service.wire import JsonObject

_REF = "#/components/schemas/{name}"
_RED_SQUARE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQMAAABJtOi3AAAAA1BMVEX/AAAZ4gk3AAAADElEQVR42mNgGNwAAACgAAGwBmIYAAAAAElFTkSuQmCC"
)


class Eta(msgspec.Struct):
    """What the gateway did. With ETA_EXPOSE_SCORES it also holds the scores and thresholds."""

    decision: Decision


class ChatCompletion(msgspec.Struct):
    """The worker's chat completion, and `eta`."""

    choices: list[JsonObject]
    eta: Eta


class ModelList(msgspec.Struct):
    data: list[JsonObject]


class Problem(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class Error(msgspec.Struct):
    error: Problem


def describe(title: str, version: str, model: str) -> JsonObject:
    """`model` goes into the example, so that it works as it stands."""
    shapes = [ChatRequest, ChatCompletion, ModelList, Error]
    (request, completion, models, error), schemas = msgspec.json.schema_components(
        shapes, ref_template=_REF
    )
    content = [
        {"type": "image_url", "image_url": {"url": _RED_SQUARE}},
        {"type": "text", "text": "What colour is this?"},
    ]
    messages = [{"role": "user", "content": content}]
    example = {"model": model, "messages": messages, "max_tokens": 32, "temperature": 0}
    failure = {"description": "An error in OpenAI's shape.", "content": _json(error)}
    answer = {
        "description": "With `stream`, chunks; the last one that has a choice carries `eta`.",
        "content": _json(completion) | {"text/event-stream": {}},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": version},
        "security": [{"bearer": []}, {}],
        "paths": {
            "/v1/chat/completions": {
                "post": {
                    "summary": "Create a guarded chat completion",
                    "requestBody": {"required": True, "content": _json(request, example=example)},
                    "responses": {"200": answer, "default": failure},
                }
            },
            "/v1/models": {
                "get": {
                    "summary": "List the worker's models and their aliases",
                    "responses": {
                        "200": {"description": "The models.", "content": _json(models)},
                        "default": failure,
                    },
                }
            },
        },
        "components": {
            "schemas": schemas,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(schema: JsonObject, **more: object) -> JsonObject:
    return {"application/json": {"schema": schema, **more}}
