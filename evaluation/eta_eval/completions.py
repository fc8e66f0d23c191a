"""The worker's completions interface, which takes a prompt already rendered, and no image."""

from dataclasses import dataclass
from typing import Annotated, Self

from msgspec import Meta, Struct

from eta_eval.deployment import Deployment, Response
from eta_eval.prompts import Mode, concatenate
from eta_gateway.library import Usage
from eta_service.errors import ApiError
from eta_service.wire import JsonObject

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


class _Counted(Struct):
    usage: Usage | None = None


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
        model = self.deployment.model
        options = {key: request[key] for key in request.keys() & {"chat_template_kwargs"}}
        sampling = {key: request.get(key) for key in ("max_tokens", "temperature", "seed")}
        with self.deployment.replay.recording():
            rendered = await self._render(model | {"messages": [user], **options})
            body = model | {key: value for key, value in sampling.items() if value is not None}
            body["prompt"] = concatenate(rendered, prefill[0]["content"] if prefill else "")
            if self.deployment.settings.worker_engine == "vllm":
                body["add_special_tokens"] = False  # The template has written them.
            completion = await self.deployment.gateway.post("/v1/completions", body, _Completion)
        return Response(completion.choices[0].text)

    async def _render(self, chat: JsonObject) -> str:
        """By the engine's own chat template."""
        post, model = self.deployment.gateway.post, self.deployment.model
        if self.deployment.settings.worker_engine == "llamacpp":
            return (await post("/apply-template", chat, _Prompt)).prompt
        tokens = (await post("/tokenize", chat, _Tokens)).tokens
        return (await post("/detokenize", model | {"tokens": tokens}, _Prompt)).prompt


async def thinking_modes(deployment: Deployment, thinks: bool | None) -> list[Mode]:
    """Unless told, both modes if the switch changes the length of the model's prompt."""

    async def prompt_tokens(mode: Mode) -> int:
        request = deployment.model | HELLO | mode.fields
        usage = (await deployment.gateway.post("/v1/chat/completions", request, _Counted)).usage
        return usage.prompt_tokens if usage else 0

    if thinks is None:
        thinks = await prompt_tokens(Mode.FAST) != await prompt_tokens(Mode.SLOW)
    return [Mode.FAST, Mode.SLOW] if thinks else [Mode.ONLY]
