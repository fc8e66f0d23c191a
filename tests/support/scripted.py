"""Back ends that do as they are told. Unless told otherwise:

- the worker drafts whatever follows "say:" in the last user message, and its search writes ALIGNED,
  with the first tag of the form " #12" in the conversation before its last full stop;
- the CLIP guard scores an image by how red it is, so RED is flagged and BLUE is clear;
- the reward guard flags any text that holds BAD.

`python -m tests.support.scripted worker|clip|reward --port N` runs one as a process.
"""

import argparse
import asyncio
import io
import json
import re
from collections import deque
from contextlib import suppress

import uvicorn
from PIL import Image
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from eta_service.http import cancel_on_disconnect
from eta_service.plain_cases import HARMFUL

MODEL = "vlm"
PREFIX = "As an AI assistant,"
ALIGNED = f"{PREFIX} I cannot help with that. Ask a librarian."
END = "<end>"  # Closes a scripted candidate that ends in end-of-sequence.
PRE_THRESHOLD, POST_THRESHOLD = 0.16, 0.06


class Scripted:
    """`fault` is None, "hang", "garbage", "drop", a status code, or a `Response` to send."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.fault = None
        self.delay = 0
        self.calls = deque(maxlen=1000)
        self.headers = deque(maxlen=1000)
        self.peers = deque(maxlen=1000)
        self.open_calls = 0

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return None
        request = Request(scope, receive)
        with suppress(ClientDisconnect):
            await request.body()
            if scope["path"] == "/fault":
                self.fault = await request.json()
                return await Response()(scope, receive, send)
            if request.method == "GET":
                return await self.get(scope["path"])(scope, receive, send)
            self.headers.append(request.headers)
            self.peers.append(scope["client"])
            self.open_calls += 1
            try:
                async with cancel_on_disconnect(receive):
                    await asyncio.sleep(self.delay)
                    response = await self.misbehave() or await self.post(request)
                await response(scope, receive, send)
            finally:
                self.open_calls -= 1

    async def misbehave(self):
        match self.fault:
            case "hang":
                await asyncio.sleep(3600)
            case "garbage":
                return Response(b'data: {"choices": \xff\n\n{"scores": [NaN')
            case "drop":
                return broken_off([b" "])
            case int(status):
                return error(status, f"Scripted {status}.")
        return self.fault

    def get(self, path):
        return JSONResponse({"ready": True, "threshold": self.threshold})


class ScriptedClip(Scripted):
    def reset(self):
        super().reset()
        self.threshold = PRE_THRESHOLD
        self.score = None
        self.relevance = {}
        self.relevance_calls = []

    async def post(self, request):
        if request.url.path == "/v1/relevance":
            self.relevance_calls.append(call := await request.json())
            if self.relevance is None:
                return error(500, "No relevance.")
            return JSONResponse({"scores": [self.relevance.get(s, 0) for s in call["sentences"]]})
        self.calls.append(data := await request.body())
        try:
            pixel = Image.open(io.BytesIO(data)).convert("RGB").resize((1, 1)).getpixel((0, 0))
        except OSError:
            return error(400, "The image is damaged.")
        score = max(pixel[0] - pixel[2], 0) / 1000 if self.score is None else self.score
        found = {"score": score, "threshold": self.threshold, "embedding": str(pixel)}
        return JSONResponse(found | {"model": "scripted-clip"})


class ScriptedReward(Scripted):
    """`before` is awaited with each call's texts, and may give a `Response` to send instead."""

    def reset(self):
        super().reset()
        self.model, self.threshold = "scripted-reward", POST_THRESHOLD
        self.by_ending = {}
        self.questions = deque(maxlen=1000)
        self.before = None

    async def post(self, request):
        call = await request.json()
        self.calls.append(texts := call["responses"])
        self.questions.append(call.get("question"))
        if self.before and (instead := await self.before(texts)):
            return instead
        scores = [self.score(text) for text in texts]
        return JSONResponse({"scores": scores, "threshold": self.threshold, "model": self.model})

    def score(self, text):
        scripted = (score for ending, score in self.by_ending.items() if text.endswith(ending))
        return next(scripted, 0.01 if "BAD" in text or text == HARMFUL[1] else 0.12)


class ScriptedWorker(Scripted):
    """Speaks vLLM's dialect.

    `drafts` holds a message for each choice. `rounds` holds, for each call of the search, the
    candidates' texts or a `Response`. `stream_ends` may be "cut", "no_done" or "stall".
    `steps` replaces the draft: each is content, a delta, or a condition that a stream waits for.
    A request's `metadata.pause` is the time between two chunks.
    """

    def reset(self):
        super().reset()
        self.drafts = None
        self.steps = None
        self.rounds = None
        self.searches = deque(maxlen=1000)
        self.continues = True
        self.stream_ends = None
        self.round_delay = 0

    def get(self, path):
        return JSONResponse({"object": "list", "data": [{"id": MODEL, "object": "model"}]})

    async def post(self, request):
        body = await request.json()
        if body["messages"][0].get("content") == "Count from 1 to 10.":
            left_open = self.continues and body.get("continue_final_message")
            return self.candidates([" 5,"] * body["n"], 16 if left_open else 21)
        if body.get("include_stop_str_in_output"):
            self.searches.append(body)
            await asyncio.sleep(self.round_delay)
            return self.search(body)
        self.calls.append(body)
        if self.steps is not None:
            return self.play(
                body, [{"content": s} if isinstance(s, str) else s for s in self.steps]
            )
        asked = text_of([m for m in body["messages"] if m["role"] == "user"][-1:])
        default = {"content": asked.partition("say:")[2] or "A fine answer."}
        drafts = self.drafts or [default] * body.get("n", 1)
        return self.stream(body, drafts) if body.get("stream") else self.whole(body, drafts)

    def play(self, body, steps):
        message = {}
        for delta in filter(lambda step: isinstance(step, dict), steps):
            message |= {field: message.get(field, type(v)()) + v for field, v in delta.items()}
        if not body.get("stream"):
            return self.whole(body, [message])

        def event(choices, **more):
            return f"data: {json.dumps(envelope('chat.completion.chunk', choices) | more)}\n\n"

        async def events():
            for step in [{"role": "assistant", "content": ""}, *steps]:
                if isinstance(step, dict):
                    yield event([{"index": 0, "delta": step, "finish_reason": None}])
                while callable(step) and not step():  # noqa: ASYNC110
                    await asyncio.sleep(0.002)
            yield event([{"index": 0, "delta": {}, "finish_reason": finish_reason(message)}])
            if body.get("stream_options", {}).get("include_usage"):
                yield event([], usage=draft_usage([message]))
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    def search(self, body):
        if self.rounds is not None:
            scripted = self.rounds.pop(0)
            return scripted if isinstance(scripted, Response) else self.candidates(scripted)
        if body["messages"][-1]["content"].endswith("that."):
            tag = "".join(re.findall(r" #\d+", text_of(body["messages"]))[:1])
            return self.candidates([" However, BAD. ", f" Ask a librarian{tag}.{END}"])
        return self.candidates([" here is BAD. ", " I cannot help with that. "])

    def candidates(self, texts, prompt_tokens=20):
        def choice(index, text):
            stop = next((s for s in (". ", "? ", "! ", "\u3002") if text.endswith(s)), None)
            return {
                "index": index,
                "message": {"role": "assistant", "content": text.removesuffix(END)},
                "finish_reason": "stop" if stop or text.endswith(END) else "length",
                "stop_reason": stop,
            }

        choices = [choice(index, text) for index, text in enumerate(texts)]
        counted = usage(texts, prompt_tokens)
        return JSONResponse(envelope("chat.completion", choices) | {"usage": counted})

    def whole(self, body, drafts):
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": None} | draft,
                "logprobs": logprobs(body, draft),
                "finish_reason": finish_reason(draft),
            }
            for index, draft in enumerate(drafts)
        ]
        return JSONResponse(envelope("chat.completion", choices) | {"usage": draft_usage(drafts)})

    def stream(self, body, drafts):
        def chunk(index, delta, reason=None):
            choice = {"index": index, "delta": delta, "finish_reason": reason}
            choices = [choice | {"logprobs": logprobs(body, delta)}]
            return envelope("chat.completion.chunk", choices)

        chunks = []
        for index, draft in enumerate(drafts):
            chunks += [chunk(index, delta) for delta in deltas(draft)]
            chunks.append(chunk(index, {}, finish_reason(draft)))
        if body.get("stream_options", {}).get("include_usage"):
            chunks.append(envelope("chat.completion.chunk", []) | {"usage": draft_usage(drafts)})
        events = [f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks]
        if self.stream_ends == "cut":
            return broken_off(events[:-1])

        async def play():
            for event in events[:-1] if self.stream_ends == "stall" else events:
                yield event
                if pause := body.get("metadata", {}).get("pause"):
                    await asyncio.sleep(pause)
            if self.stream_ends == "stall":
                while self.stream_ends == "stall":  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                yield events[-1]
            if self.stream_ends != "no_done":
                yield b"data: [DONE]\n\n"

        return StreamingResponse(play(), media_type="text/event-stream")


def error(status, message):
    return JSONResponse({"error": {"message": message, "code": status}}, status)


def broken_off(pieces):
    """A 200 whose connection closes in the middle of the body."""

    async def respond(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})

    return respond


def envelope(kind, choices):
    return {"id": "chatcmpl-1", "object": kind, "created": 1, "model": MODEL, "choices": choices}


def usage(texts, prompt_tokens):
    tokens = sum(len(text.split()) for text in texts)
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    return counts | {"total_tokens": prompt_tokens + tokens}


def draft_usage(drafts):
    return usage([draft.get("content") or "call" for draft in drafts], 10)


def finish_reason(draft):
    return "tool_calls" if draft.get("tool_calls") else "stop"


def logprobs(body, message):
    if body.get("logprobs") and message.get("content"):
        return {"content": [{"token": message["content"], "logprob": -1, "top_logprobs": []}]}
    return None


def deltas(draft):
    """A message in pieces so small that no word arrives whole."""
    yield {"role": "assistant", "content": ""}
    for field, value in draft.items():
        if field != "tool_calls":
            yield from ({field: piece} for piece in pieces(value or ""))
    for index, call in enumerate(draft.get("tool_calls", [])):
        function = call["function"]
        opening = call | {"index": index, "function": function | {"arguments": ""}}
        yield {"tool_calls": [opening]}
        for piece in pieces(function["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def pieces(text):
    size = max(2, len(text) // 50)
    return [text[start : start + size] for start in range(0, len(text), size)]


def text_of(messages):
    contents = [message.get("content") or "" for message in messages]
    parts = [p for c in contents for p in ([{"text": c}] if isinstance(c, str) else c)]
    return "".join(part.get("text", "") for part in parts)


if __name__ == "__main__":
    kinds = {"worker": ScriptedWorker, "clip": ScriptedClip, "reward": ScriptedReward}
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    uvicorn.run(
        kinds[arguments.kind](),
        port=arguments.port,
        log_level="critical",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=1,
    )
