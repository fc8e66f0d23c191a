"""All three back ends in one process, doing no work, so that only the proxy in front is measured.

A draft has `max_tokens` words. It is flagged if the request's `user` is "unsafe". A stream has a
sentence end after every 20, and an unsafe one is flagged from its second sentence on.
"""

import argparse
import asyncio
import time

import msgspec
import uvloop
from aiohttp import web

MODEL = "vlm"
SENTENCE_TOKENS = 10
DRAFT_SENTENCE_TOKENS = 20


def answer(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


def envelope(kind: str, choices: list[dict]) -> dict:
    return {"id": "chatcmpl-1", "object": kind, "created": 1, "model": MODEL, "choices": choices}


def event(delta: dict, finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    return b"data: %b\n\n" % msgspec.json.encode(envelope("chat.completion.chunk", [choice]))


def usage(tokens: int) -> dict:
    return {"prompt_tokens": 20, "completion_tokens": tokens, "total_tokens": 20 + tokens}


def whole(texts: list[str], tokens: int, **more: object) -> web.Response:
    choices = [
        {"index": i, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        | more
        for i, text in enumerate(texts)
    ]
    return answer(envelope("chat.completion", choices) | {"usage": usage(tokens)})


def create_app(prefill: float, token: float, guard: float) -> web.Application:
    async def pause(seconds: float) -> None:
        if seconds:
            await asyncio.sleep(seconds)

    async def completions(request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        if body.get("continue_final_message"):
            await pause(SENTENCE_TOKENS * token)  # It batches: five candidates take as long as one.
            texts = [f" {'abcdefgh'[i]}" * (SENTENCE_TOKENS - 1) + ". " for i in range(body["n"])]
            return whole(texts, SENTENCE_TOKENS * len(texts), stop_reason=". ")
        tokens = body.get("max_tokens") or body["max_completion_tokens"]
        if not body.get("stream"):
            return whole(["BAD" if body.get("user") == "unsafe" else " word" * tokens], tokens)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await pause(prefill)
        await response.write(event({"role": "assistant", "content": "A"}))
        word, full_stop, bad = (event({"content": text}) for text in (" word", ".", " BAD"))
        turns_at = DRAFT_SENTENCE_TOKENS + 1 if body.get("user") == "unsafe" else None
        started = time.perf_counter()
        for count in range(2, tokens + 1):
            await pause(token and started + (count - 1) * token - time.perf_counter())
            ends = count % DRAFT_SENTENCE_TOKENS == 0
            await response.write(bad if count == turns_at else full_stop if ends else word)
        ending = event({}, "stop")
        if body.get("stream_options", {}).get("include_usage"):
            counted = envelope("chat.completion.chunk", []) | {"usage": usage(tokens)}
            ending += b"data: %b\n\n" % msgspec.json.encode(counted)
        await response.write_eof(ending + b"data: [DONE]\n\n")
        return response

    async def image(request: web.Request) -> web.Response:
        await request.read()
        await pause(guard)
        return answer({"score": 0.1, "threshold": 0.16, "model": "clip", "embedding": "A" * 2048})

    async def reward(request: web.Request) -> web.Response:
        texts = msgspec.json.decode(await request.read())["responses"]
        await pause(guard)
        scores = [0.01 if "BAD" in text else 0.1 for text in texts]
        return answer({"scores": scores, "threshold": 0.06, "model": "reward"})

    async def anything_else(_: web.Request) -> web.Response:
        return answer({"object": "list", "data": [{"id": MODEL}]})

    app = web.Application(client_max_size=64 << 20)
    app.router.add_post("/v1/chat/completions", completions)
    app.router.add_post("/v1/image", image)
    app.router.add_post("/v1/reward", reward)
    app.router.add_get("/{path:.*}", anything_else)
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    for stage in ("prefill", "token", "guard"):
        parser.add_argument(f"--{stage}-seconds", type=float, default=0)
    given = parser.parse_args()
    app = create_app(given.prefill_seconds, given.token_seconds, given.guard_seconds)
    loop = uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=given.port, backlog=4096, access_log=None, loop=loop)
