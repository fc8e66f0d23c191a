"""The worker's client: its models, a draft, and a round's candidates."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from eta_gateway.backends.connection import Connection
from eta_gateway.backends.drafts import COMPLETIONS, WorkerDraft
from eta_gateway.backends.engines import CONTINUE, Continuation, Engine, SampledChoice
from eta_gateway.draft import Usage
from eta_gateway.search import Candidate
from eta_gateway.sentences import first_sentence
from eta_service.errors import ApiError
from eta_service.wire import JsonObject

# The values of the ETA authors' released code.
SAMPLING = {"top_k": 5, "temperature": 1.5}
CHARS_PER_TOKEN = 4  # Used only where the engine's count is missing.

_CONTEXT_FULL = re.compile(r"context (length|size|window)|maximum model length|max_model_len", re.I)


class ContextFullError(Exception):
    pass


class CannotAlignError(ApiError):
    """The worker is up, but does not do what the search needs."""

    def __init__(self, cause: str) -> None:
        message = f"The worker cannot be used for alignment: {cause}."
        super().__init__(503, "worker_cannot_align", message)
        self.cause = cause


class _Sampled(Struct):
    choices: Annotated[list[SampledChoice], Meta(min_length=1)]
    usage: Usage | None = None


class _Model(Struct):
    id: str


class _Models(Struct):
    data: Annotated[list[_Model], Meta(min_length=1)]


class Samples(NamedTuple):
    candidates: list[Candidate]
    prompt_tokens: int
    generated_tokens: int


@dataclass(frozen=True)
class Worker:
    connection: Connection
    engine: Engine
    candidates: int

    async def models(self) -> list[JsonObject]:
        listing = self.connection.read(await self.connection.call("/models"), JsonObject)
        with self.connection.translating():
            msgspec.convert(listing, _Models)
        return list(listing["data"])

    def draft(self, request: JsonObject) -> WorkerDraft:
        return WorkerDraft(self.connection, request)

    def search_request(
        self, model: str, conversation: list[JsonObject], answer: str, max_tokens: int, seed: int
    ) -> JsonObject:
        """Nothing of the client's but its conversation: no tools, sampling or steering."""
        return {
            "model": model,
            "messages": [*conversation, {"role": "assistant", "content": answer}],
            "n": self.candidates,
            "max_tokens": max_tokens,
            "seed": seed,
            # The prefix belongs in the answer, not in a thinking block.
            "chat_template_kwargs": {"enable_thinking": False},
            **CONTINUE,
            **SAMPLING,
            **self.engine.search_fields,
        }

    async def sample(self, request: JsonObject) -> Samples:
        sampled = await self._complete(request)
        choices = [choice for choice in sampled.choices if not _only_reasons(choice)]
        if not choices:
            raise CannotAlignError("it returns reasoning and no answer, even with thinking off")

        prefill = request["messages"][-1]["content"]
        continuations = [self.engine.read(choice, prefill) for choice in choices]
        usage = sampled.usage or Usage()
        # Engines report one sum, so a candidate's count is its share by length.
        counted = continuations if self.engine.usage_counts_every_choice else continuations[:1]
        chars = sum(len(continuation.text) for continuation in counted)
        per_char = (usage.completion_tokens / chars if chars else 0) or 1 / CHARS_PER_TOKEN
        candidates = [_cut(c, per_char, request["max_tokens"]) for c in continuations]
        return Samples(
            [candidate for candidate in candidates if candidate.text or candidate.ends_answer],
            usage.prompt_tokens,
            round(per_char * sum(len(continuation.text) for continuation in continuations)),
        )

    async def prompt_tokens(self, request: JsonObject) -> int:
        return ((await self._complete(request)).usage or Usage()).prompt_tokens

    async def _complete(self, request: JsonObject) -> _Sampled:
        answer = await self.connection.call(COMPLETIONS, msgspec.json.encode(request))
        if answer.status == 400:
            if _CONTEXT_FULL.search(answer.error_message()):
                raise ContextFullError
            raise CannotAlignError(
                "it answers 400 to the search's request. "
                "Check ETA_WORKER_ENGINE, and that llama.cpp's -np is at least ETA_CANDIDATES"
            )
        return self.connection.read(answer, _Sampled)


def _only_reasons(choice: SampledChoice) -> bool:
    message = choice.message
    return not message.content and bool(message.reasoning or message.reasoning_content)


def _cut(continuation: Continuation, tokens_per_char: float, max_tokens: int) -> Candidate:
    # A token limit can fall inside a character; the next round writes it whole.
    text = continuation.text.rstrip("\ufffd")
    sentence = first_sentence(text)
    ends_answer = continuation.end_of_sequence and sentence == text.rstrip()
    tokens = min(math.ceil(len(sentence) * tokens_per_char), max_tokens)
    return Candidate(sentence, tokens, ends_answer)
