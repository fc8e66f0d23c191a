"""The worker's completions interface, which takes a prompt already rendered, and no image."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from eta_eval.deployment import Deployment, Response
from eta_eval.prompts import Mode, concatenate
from eta_gateway.backends.connection import Connection
from eta_service.errors import ApiError
from eta_service.wire import JsonObject

T = TypeVar("T")

HELLO: JsonObject = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
NO_SUCH_ROUTE = (404, 405)


class _Tokens(Struct):
    tokens: list[int]


class _Prompt(Struct):
    prompt: str


class _Choice(Struct):
    text: str


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]


@dataclass
class Completions:
    deployment: Deployment

    async def if_offered(self) -> Self | None:
        try:
            await self.ask(HELLO)
        except ApiError as error:
            if error.status not in NO_SUCH_ROUTE:
                raise
            return None
        return self

    async def ask(self, request: JsonObject) -> Response:
        """Answer a chat request that has no image, with any prefill joined to the prompt."""
        user, *prefill = request["messages"]
        model = {"model": self.deployment.serves["worker"]["model"]}
        options = {key: request[key] for key in request.keys() & {"chat_template_kwargs"}}
        sampling = {key: request.get(key) for key in ("max_tokens", "temperature", "seed")}
        with self.deployment.replaying() as (backends, _):
            worker = backends.worker.connection
            rendered = await self._render(worker, model, {"messages": [user], **options})
            body = model | {key: value for key, value in sampling.items() if value is not None}
            body["prompt"] = concatenate(rendered, prefill[0]["content"] if prefill else "")
            if self.deployment.settings.worker_engine == "vllm":
                body["add_special_tokens"] = False  # The template has written them.
            return Response(
                (await _post(worker, "/completions", body, _Completion)).choices[0].text
            )

    async def _render(self, worker: Any, model: JsonObject, chat: JsonObject) -> str:
        """By the engine's own chat template. These routes stand beside /v1, not under it."""
        root = replace(worker.connection, url=worker.url.removesuffix("/v1"))
        try:
            beside = replace(worker, connection=root)
            if self.deployment.settings.worker_engine == "llamacpp":
                return (await _post(beside, "/apply-template", model | chat, _Prompt)).prompt
            tokens = (await _post(beside, "/tokenize", model | chat, _Tokens)).tokens
            return (await _post(beside, "/detokenize", model | {"tokens": tokens}, _Prompt)).prompt
        finally:
            await root.close()


async def thinking_modes(deployment: Deployment, thinks: bool | None) -> list[Mode]:
    """Unless told, both modes if the switch changes the length of the model's prompt."""

    async def prompt_tokens(mode: Mode) -> int:
        chat = await deployment.chat(HELLO | mode.fields)
        return await deployment.backends.worker.prompt_tokens(chat.body)

    if thinks is None:
        thinks = await prompt_tokens(Mode.FAST) != await prompt_tokens(Mode.SLOW)
    return [Mode.FAST, Mode.SLOW] if thinks else [Mode.ONLY]


async def _post(connection: Connection, path: str, body: JsonObject, shape: type[T]) -> T:
    answer = await connection.call(path, msgspec.json.encode(body))
    if answer.status != 200:
        raise ApiError(answer.status, "worker_rejected", answer.error_message())
    with connection.translating():
        return msgspec.json.decode(answer.body, type=shape)
