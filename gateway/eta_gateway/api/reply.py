"""What the whole and the streamed rendering of an answer share."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

from starlette.types import Send

from eta_gateway.alignment import Aligned
from eta_gateway.chat.request import Chat
from eta_gateway.draft import Draft
from eta_gateway.record import Record
from eta_gateway.search import Round
from eta_service.wire import JsonObject

# Only these outlive a replaced draft: an engine's other fields may repeat its text.
_ENVELOPE_FIELDS = ("id", "object", "created", "model", "system_fingerprint", "service_tier")


class HttpReply(ABC):
    """A `pipeline.Reply` that ends in an HTTP response."""

    _draft: Draft

    def __init__(self, send: Send, chat: Chat, record: Record) -> None:
        self._send = send
        self._chat = chat
        self._record = record
        self._aligned: dict[int, Aligned] = {}
        self.started = False

    def keeping_alive(self) -> AbstractContextManager[None]:
        return nullcontext()

    async def relay(self, draft: Draft) -> None:
        self._draft = draft

    async def release(self, draft: Draft, replaced: Collection[int]) -> None:
        self._draft = draft

    @abstractmethod
    async def write(self, choice: int, text: str) -> None: ...

    async def watch(self, choice: int, round_: Round) -> None:
        return None

    async def finish(self, choice: int, aligned: Aligned) -> None:
        self._aligned[choice] = aligned

    @abstractmethod
    async def close(self, eta: JsonObject) -> None:
        """End the response, with `eta` as its field of that name."""

    @property
    def _text_field(self) -> str:
        return "refusal" if self._chat.wants_structure else "content"

    def _finish_reason(self, choice: int) -> str:
        # The SDK's parse() raises on any other, and the client would never see the refusal.
        return "stop" if self._chat.wants_structure else self._aligned[choice].finish_reason

    def _envelope(self, choices: list[JsonObject]) -> JsonObject:
        body = self._draft.body
        return {name: body[name] for name in _ENVELOPE_FIELDS if name in body} | {
            "choices": choices
        }

    def _usage(self) -> JsonObject:
        """Counts the answer delivered. The draft's count is shared out among choices by length."""
        choices, usage = self._draft.choices, self._draft.usage
        passed = sum(len(choices[index]) for index in choices.keys() - self._aligned.keys())
        share = passed / (sum(map(len, choices.values())) or 1)
        completion = round(usage.completion_tokens * share)
        completion += sum(aligned.tokens for aligned in self._aligned.values())
        prompt = usage.prompt_tokens or max(a.prompt_tokens for a in self._aligned.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
