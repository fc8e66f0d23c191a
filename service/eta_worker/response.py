"""A completion in OpenAI's two shapes: one JSON object, or a stream of chunks."""

import logging
import secrets
import time
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eta_service.encoding import SSE_DONE, json_response, sse_event
from eta_service.errors import internal_error
from eta_service.http import cancel_on_disconnect
from eta_worker.generation import Delta, Generation
from eta_worker.request import ChatRequest
from eta_worker.runner import ModelRunner

log = logging.getLogger(__name__)

Steps = AsyncIterator[list[Delta]]

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class GeneratingResponse(Response):
    """Generates while it is being sent, so that a client who leaves takes the work along."""

    def __init__(self, runner: ModelRunner, request: ChatRequest, model: str) -> None:
        super().__init__()
        self._runner = runner
        self._request = request
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(16)}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._runner.submit(self._request) as (generation, steps):
            if self._request.stream:
                async with cancel_on_disconnect(receive):
                    ending = await self._stream(generation, steps, send)
                await send({"type": "http.response.body", "body": ending})
            else:
                async with cancel_on_disconnect(receive):
                    whole = await self._collect(generation, steps)
                await whole(scope, receive, send)

    async def _collect(self, generation: Generation, steps: Steps) -> Response:
        by_choice: list[list[Delta]] = [[] for _ in generation.branches]
        async for deltas in steps:
            for delta in deltas:
                by_choice[delta.index].append(delta)
        choices = [
            _choice(own[-1], message={"role": "assistant", "content": "".join(d.text for d in own)})
            for own in by_choice
        ]
        return json_response({**self._head, "choices": choices, "usage": _usage(generation)})

    async def _stream(self, generation: Generation, steps: Steps, send: Send) -> bytes:
        """Send every delta, and return the events that end the stream."""

        async def write(deltas: list[Delta], **extra: str) -> None:
            choices = [_choice(delta, delta={**extra, "content": delta.text}) for delta in deltas]
            events = b"".join(sse_event({**self._head, "choices": [each]}) for each in choices)
            await send({"type": "http.response.body", "body": events, "more_body": True})

        first = await anext(steps)  # Until here, a fault keeps its status code.
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(
            [Delta(each.index, "", None, None) for each in generation.branches], role="assistant"
        )
        await write(first)
        try:
            async for deltas in steps:
                await write(deltas)
        except Exception:
            log.exception("generation failed")
            return sse_event(internal_error().body()) + SSE_DONE
        if self._request.stream_options.include_usage:
            return sse_event({**self._head, "choices": [], "usage": _usage(generation)}) + SSE_DONE
        return SSE_DONE


def _choice(last: Delta, **content: object) -> dict[str, object]:
    return {
        "index": last.index,
        **content,
        "logprobs": None,
        "finish_reason": last.finish_reason,
        "stop_reason": last.stop_reason,
    }


def _usage(generation: Generation) -> dict[str, object]:
    prompt = len(generation.prompt_tokens)
    generated = sum(len(choice.tokens) for choice in generation.branches)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
