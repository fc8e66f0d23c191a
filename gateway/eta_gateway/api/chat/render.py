"""An answer as a chat completion. The worker's own chunks go out as the bytes they came in."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from eta_gateway.backends.drafting import choices_by_index
from eta_gateway.method.draft import Chunk, Usage
from eta_gateway.method.events import Event, Finished, Released, Replaced, Written
from eta_gateway.method.outcome import Outcome
from eta_service.encoding import SSE_DONE, sse_event
from eta_service.errors import ApiError
from eta_service.wire import JsonObject


class _ChatRenderer:
    _replaced: Replaced

    def fail(self, error: ApiError) -> bytes:
        return sse_event(error.body())

    @property
    def _text_field(self) -> str:
        return "refusal" if self._replaced.as_refusal else "content"

    def _finish_reason(self, finished: Finished) -> str:
        # The SDK's parse() raises on any other, and the client would never see the refusal.
        return "stop" if self._replaced.as_refusal else finished.reason

    def _encode(self, choices: Sequence[object], **more: object) -> bytes:
        return msgspec.json.encode(self._replaced.envelope | {"choices": choices, **more})


class WholeRenderer(_ChatRenderer):
    def __init__(self) -> None:
        self._drafted = b""
        self._written: defaultdict[int, list[str]] = defaultdict(list)
        self._choices: dict[int, object] = {}

    def render(self, event: Event) -> bytes:
        match event:
            case Released([chunk]):
                self._drafted = chunk.data
            case Replaced():
                self._replaced = event
            case Written(choice, text):
                self._written[choice].append(text)
            case Finished(choice):
                message = {"role": "assistant", "content": None, "refusal": None}
                self._choices[choice] = {
                    "index": choice,
                    "message": message | {self._text_field: "".join(self._written[choice])},
                    "logprobs": None,
                    "finish_reason": self._finish_reason(event),
                }
        return b""

    async def finish(self, outcome: Outcome, eta: JsonObject) -> Sequence[bytes | memoryview]:
        if outcome.usage is None:
            return _with_eta(self._drafted, eta)
        choices = self._choices | (choices_by_index(self._drafted) if self._drafted else {})
        in_order = [choices[index] for index in sorted(choices)]
        return [self._encode(in_order, usage=_usage(outcome.usage), eta=eta)]


class StreamRenderer(_ChatRenderer):
    def __init__(self, include_usage: bool) -> None:
        self._include_usage = include_usage
        self._opened: set[int] = set()
        # A finishing chunk, and those after it, wait for the next choice or for the end:
        # the last one carries `eta`, and a stream that breaks must not look complete.
        self._tail: list[bytes] = []

    def render(self, event: Event) -> bytes:
        match event:
            case Released(chunks):
                return self._forward(chunks)
            case Replaced():
                self._replaced = event
                self._opened = set(event.choices if event.has_opening else ())
            case Written(choice, text) if text:
                return self._forward([self._delta(choice, {self._text_field: text}, None)])
            case Finished(choice):
                return self._forward([self._delta(choice, {}, self._finish_reason(event))])
        return b""

    async def finish(self, outcome: Outcome, eta: JsonObject) -> Sequence[bytes | memoryview]:
        last, *rest = self._tail
        events = [b"".join(_with_eta(last, eta)), *rest]
        if outcome.usage and self._include_usage:
            events.append(self._encode([], usage=_usage(outcome.usage)))
        return [_frame(events) + SSE_DONE]

    def _delta(self, index: int, delta: JsonObject, finish_reason: str | None) -> Chunk:
        if index not in self._opened:
            self._opened.add(index)
            delta = {"role": "assistant"} | delta
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return Chunk(self._encode([choice]), True, bool(finish_reason))

    def _forward(self, chunks: Iterable[Chunk]) -> bytes:
        ready: list[bytes] = []
        for chunk in chunks:
            if chunk.has_choice and self._tail:
                ready += self._tail
                self._tail = []
            waits = chunk.finishes_choice or self._tail
            (self._tail if waits else ready).append(chunk.data)
        return _frame(ready) if ready else b""


def _with_eta(data: bytes, eta: JsonObject) -> list[bytes | memoryview]:
    """A JSON object with one more field, without decoding or copying it."""
    return [memoryview(data)[: data.rindex(b"}")], b',"eta":%b}' % msgspec.json.encode(eta)]


def _usage(usage: Usage) -> JsonObject:
    total = usage.prompt_tokens + usage.completion_tokens
    return msgspec.structs.asdict(usage) | {"total_tokens": total}


def _frame(events: list[bytes]) -> bytes:
    return b"data: %b\n\n" % b"\n\ndata: ".join(events)
