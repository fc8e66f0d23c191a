"""An answer as a response, whole or as events. Both hold only what the pipeline has let out."""

import time
from collections.abc import Callable, Sequence
from itertools import groupby

import msgspec
from msgspec import Struct

from eta_gateway.api.responses import ids
from eta_gateway.api.responses.archive import NewEntry
from eta_gateway.api.responses.output import (
    CALL,
    REASONING,
    REFUSAL,
    TEXT,
    Events,
    Item,
    Kind,
    Output,
    Status,
)
from eta_gateway.api.responses.parse import Parsed
from eta_gateway.backends.messages import BackendError
from eta_gateway.method.draft import CONTENT, Chunk, Usage
from eta_gateway.method.events import Event, Finished, Released, Replaced, Written
from eta_gateway.method.outcome import Outcome
from eta_service.errors import ApiError
from eta_service.wire import JsonObject

COPIES = 4  # So often a stream's events repeat its text, and the fields of its request.
_CUT_OFF = {"length": "max_output_tokens", "content_filter": "content_filter"}


class _Function(Struct):
    name: str | None = None
    arguments: str | JsonObject | None = None


class _Call(Struct):
    index: int | None = None
    function: _Function | None = None


class _Said(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    message: _Said | None = None
    delta: _Said | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Usage):
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Completion(Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


_decode = msgspec.json.Decoder(_Completion).decode


class ResponseRenderer:
    def __init__(
        self, response_id: str, parsed: Parsed, entry: NewEntry | None, hold: Callable[[int], None]
    ) -> None:
        """`hold` is told of the bytes that are kept for the response's last event."""
        self._id, self._entry, self._hold = response_id, entry, hold
        self._echo, self._namespaced = parsed.echo, parsed.namespaced
        self._created_at = int(time.time())
        self._events = Events() if parsed.request.stream else None
        self._output = Output(response_id, self._events)
        self._calls: dict[int, Item] = {}
        self._names: dict[int, str] = {}  # The worker's, which may come in pieces.
        self._new_text = TEXT
        self._usage = _Usage()
        self._cut_off: str | None = None
        hold(len(self._echo) * COPIES)

    def render(self, event: Event) -> bytes:
        match event:
            case Released(chunks):
                self._take(chunks)
            case Replaced():
                self._new_text = REFUSAL if event.as_refusal else TEXT
            case Written(_, text):
                self._say(self._new_text, text)
            case Finished(_, "length") if self._new_text is TEXT:
                # Otherwise an aligned or refused answer is complete, or agents would raise.
                self._cut_off = _CUT_OFF["length"]
        return self._events.take() if self._events else b""

    async def finish(self, outcome: Outcome, eta: JsonObject) -> Sequence[bytes | memoryview]:
        self._begin()
        status: Status = "incomplete" if self._cut_off else "completed"
        self._output.close(status)
        output = self._output.delivered()
        fields = {
            "output": output,
            "completed_at": None if self._cut_off else int(time.time()),
            "incomplete_details": self._cut_off and {"reason": self._cut_off},
            "usage": _usage(outcome.usage or self._usage),
            "eta": eta,
        }
        response = self._response(status, store=self._stores, **fields)
        if self._stores and self._entry and not await self._entry.keep_output(output, response):
            response = self._response(status, store=False, **fields)
        if not self._events:
            return [response]
        self._events.add(f"response.{status}", {"response": msgspec.Raw(response)})
        return [self._events.take()]

    def fail(self, error: ApiError) -> bytes:
        """Some clients read only the one event, and some only the other."""
        assert self._events
        self._begin()
        self._output.break_off()
        problem = error.body()["error"]
        self._events.add("error", problem | {"type": "error", "error": problem})
        # The SDK's type has few codes, and clients try again after any but `invalid_prompt`.
        fault = "invalid_prompt" if error.status < 500 else "server_error"
        code = "rate_limit_exceeded" if error.status == 429 else fault
        said = {"code": code, "message": error.message}
        failed = self._response("failed", store=False, output=self._output.delivered(), error=said)
        self._events.add("response.failed", {"response": msgspec.Raw(failed)})
        return self._events.take()

    @property
    def _stores(self) -> bool:
        return bool(self._entry and self._entry.has_input)

    def _begin(self) -> None:
        """Not before the first output, so that an early fault keeps its status code."""
        if self._events and not self._events.count:
            started = {"response": msgspec.Raw(self._response("in_progress", store=self._stores))}
            self._events.add("response.created", started)
            self._events.add("response.in_progress", started)

    def _response(self, status: str, **fields: object) -> bytes:
        response = {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        return b"%b,%b}" % (msgspec.json.encode(response | fields)[:-1], self._echo)

    def _take(self, chunks: Sequence[Chunk]) -> None:
        """Prose that is released together goes out as one delta, and is not decoded again."""
        for field, run in groupby(chunks, _only_field):
            if field:
                text = "".join([chunk.prose[field] for chunk in run])
                self._say(TEXT if field == CONTENT else REASONING, text)
            else:
                for chunk in run:
                    self._read(chunk.data)

    def _read(self, data: bytes) -> None:
        try:
            completion = _decode(data)
        except msgspec.ValidationError:
            raise BackendError("worker", "garbled") from None
        self._usage = completion.usage or self._usage
        for choice in completion.choices[:1]:
            said = choice.delta or choice.message or _Said()
            self._say(REASONING, said.reasoning or said.reasoning_content)
            self._say(TEXT, said.content)
            self._say(REFUSAL, said.refusal)
            for position, call in enumerate(said.tool_calls or ()):
                index = position if call.index is None else call.index
                self._call(index, call.function or _Function())
            self._cut_off = _CUT_OFF.get(choice.finish_reason or "", self._cut_off)

    def _say(self, kind: Kind, text: str | None) -> None:
        if text:
            self._expect(text)
            self._output.say(kind, text)

    def _call(self, index: int, function: _Function) -> None:
        """A call is announced with its first arguments, since its name is whole by then."""
        if index not in self._calls:
            self._calls[index] = self._output.add(CALL)
            self._calls[index].call["call_id"] = ids.new_call_id()
        item = self._calls[index]
        if not item.text.tell():
            self._names[index] = name = self._names.get(index, "") + (function.name or "")
            item.call |= self._namespaced.get(name) or {"name": name}
        if arguments := function.arguments:
            if not isinstance(arguments, str):
                arguments = msgspec.json.encode(arguments).decode()
            self._expect(arguments)
            self._output.write(item, arguments)

    def _expect(self, text: str) -> None:
        self._begin()
        self._hold(len(text) * COPIES)


def _only_field(chunk: Chunk) -> str | None:
    return next(iter(chunk.prose)) if chunk.only_prose and len(chunk.prose) == 1 else None


def _usage(usage: Usage) -> JsonObject:
    prompt = completion = _Details()
    if isinstance(usage, _Usage):
        prompt = usage.prompt_tokens_details or prompt
        completion = usage.completion_tokens_details or completion
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": prompt.cached_tokens or 0,
            "cache_write_tokens": 0,
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens or 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
