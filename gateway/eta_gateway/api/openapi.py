"""The OpenAPI description, with the request schema taken from the allowlist itself."""

from typing import Literal

import msgspec

from eta_gateway.api.chat.schema import ChatRequest
from eta_gateway.api.responses import routes
from eta_gateway.api.responses.schema import ResponsesRequest
from eta_gateway.method.decision import Decision
from eta_service.wire import JsonObject

_REF = "#/components/schemas/{name}"
_RED_SQUARE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQMAAABJtOi3AAAAA1BMVEX/AAAZ4gk3AAAADElEQVR42mNgGNwAAACgAAGwBmIYAAAAAElFTkSuQmCC"
)
_QUESTION = "What colour is this?"
_CHAT_PARTS: list[JsonObject] = [
    {"type": "image_url", "image_url": {"url": _RED_SQUARE}},
    {"type": "text", "text": _QUESTION},
]
_INPUT_PARTS: list[JsonObject] = [
    {"type": "input_image", "image_url": _RED_SQUARE},
    {"type": "input_text", "text": _QUESTION},
]
_EVENTS: JsonObject = {"text/event-stream": {}}


class Eta(msgspec.Struct):
    """What the gateway did. With ETA_EXPOSE_SCORES it also holds the scores and thresholds."""

    decision: Decision


class ChatCompletion(msgspec.Struct):
    """The worker's chat completion, and `eta`."""

    choices: list[JsonObject]
    eta: Eta


class Response(msgspec.Struct):
    """A response in OpenAI's shape, and `eta`."""

    id: str
    status: Literal["completed", "incomplete"]
    output: list[JsonObject]
    store: bool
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
    shapes = [ChatRequest, ChatCompletion, ResponsesRequest, Response, ModelList, Error]
    references, schemas = msgspec.json.schema_components(shapes, ref_template=_REF)
    chat, completion, ask, response, models, error = references

    def operation(summary: str, answer: str, content: JsonObject, **more: object) -> JsonObject:
        failure = {"description": "An error in OpenAI's shape.", "content": _json(error)}
        answers = {"200": {"description": answer, "content": content}, "default": failure}
        return {"summary": summary, "responses": answers, **more}

    def body(schema: JsonObject, **example: object) -> JsonObject:
        return {
            "required": True,
            "content": _json(schema, example={"model": model, "temperature": 0, **example}),
        }

    paths = {
        "/v1/chat/completions": {
            "post": operation(
                "Create a guarded chat completion",
                "With `stream`, chunks; the last one that has a choice carries `eta`.",
                _json(completion) | _EVENTS,
                requestBody=body(chat, messages=[_user(_CHAT_PARTS)], max_tokens=32),
            )
        },
        "/v1/responses": {
            "post": operation(
                "Create a guarded response",
                "With `stream`, events; the last one holds the response.",
                _json(response) | _EVENTS,
                requestBody=body(ask, input=[_user(_INPUT_PARTS)], max_output_tokens=32),
            )
        },
        routes.PATH: {
            "parameters": [
                {
                    "name": "response_id",
                    "in": "path",
                    "required": True,
                    "schema": {"type": "string"},
                }
            ],
            "get": operation("Read a stored response", "As it was delivered.", _json(response)),
            "delete": operation("Delete a stored response", "It is gone.", _json({})),
        },
        "/v1/models": {
            "get": operation(
                "List the worker's models and their aliases", "The models.", _json(models)
            )
        },
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": version},
        "security": [{"bearer": []}, {}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(schema: JsonObject, **more: object) -> JsonObject:
    return {"application/json": {"schema": schema, **more}}


def _user(content: list[JsonObject]) -> JsonObject:
    return {"role": "user", "content": content}
