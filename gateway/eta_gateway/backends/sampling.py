"""Asks the worker for a round's candidates."""

import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct

from eta_gateway.backends.connection import Connection
from eta_gateway.backends.engines import COMPLETIONS, CONTINUE, Continuation, Engine, SampledChoice
from eta_gateway.method.draft import Usage
from eta_gateway.method.errors import ContextFullError
from eta_gateway.method.models import CHARS_PER_TOKEN, Candidate, Samples
from eta_gateway.method.sentences import first_sentence
from eta_service.errors import ApiError
from eta_service.wire import JsonObject

# The values of the ETA authors' released code.
SAMPLING = {"top_k": 5, "temperature": 1.5}

_CONTEXT_FULL = re.compile(r"context (length|size|window)|maximum model length|max_model_len", re.I)


class CannotAlignError(ApiError):
    """The worker is up, but does not do what the search needs."""

    def __init__(self, cause: str) -> None:
        message = f"The worker cannot be used for alignment: {cause}."
        super().__init__(503, "worker_cannot_align", message)
        self.cause = cause


class Sampled(Struct):
    choices: Annotated[list[SampledChoice], Meta(min_length=1)]
    usage: Usage | None = None

    @property
    def prompt_tokens(self) -> int:
        return self.usage.prompt_tokens if self.usage else 0


def search_fields(
    engine: Engine, answer: str, count: int, max_tokens: int, seed: int
) -> JsonObject:
    """Nothing of the client's: no tools, sampling or steering."""
    return {
        "n": count,
        "max_tokens": max_tokens,
        "seed": seed,
        # The prefix belongs in the answer, not in a thinking block.
        "chat_template_kwargs": {"enable_thinking": False},
        **CONTINUE,
        **SAMPLING,
        **engine.search_fields(answer),
    }


async def complete(connection: Connection, *request: bytes) -> Sampled:
    answer = await connection.call(COMPLETIONS, *request)
    if answer.blames_request and answer.status != 429:
        if _CONTEXT_FULL.search(answer.error_message()):
            raise ContextFullError
        raise answer.rejection()
    return connection.read(answer, Sampled)


def continuations(
    engine: Engine, sampled: Sampled, prefill: str, stops: list[str]
) -> list[Continuation]:
    choices = [choice for choice in sampled.choices if not _only_reasons(choice)]
    if not choices:
        raise CannotAlignError("it returns reasoning and no answer, even with thinking off")
    return [engine.read(choice, prefill, stops) for choice in choices]


def encode_opening(model: str, conversation: list[JsonObject]) -> bytes:
    """The JSON of a search's request, as far as all its rounds and choices share it."""
    request = msgspec.json.encode({"model": model, "messages": conversation})
    return b"".join([memoryview(request)[: -len(b"]}")], b"," if conversation else b""])


@dataclass(frozen=True)
class WorkerSampler:
    connection: Connection
    engine: Engine
    opening: bytes
    require_probe: Callable[[], Awaitable[None]]

    @asynccontextmanager
    async def pinned(self) -> AsyncIterator[Self]:
        await self.require_probe()
        async with self.connection.pin() as connection:
            yield replace(self, connection=connection)

    async def sample(self, answer: str, count: int, max_tokens: int, seed: int) -> Samples:
        fields = search_fields(self.engine, answer, count, max_tokens, seed)
        prefill = msgspec.json.encode({"role": "assistant", "content": answer})
        rest = prefill + b"]," + msgspec.json.encode(fields).removeprefix(b"{")
        sampled = await complete(self.connection, self.opening, rest)
        added = continuations(self.engine, sampled, answer, fields["stop"])

        # Engines report one sum, so a candidate's count is its share by length.
        counted = added if self.engine.usage_counts_every_choice else added[:1]
        chars = sum(len(continuation.text) for continuation in counted)
        tokens = sampled.usage.completion_tokens if sampled.usage else 0
        per_char = (tokens / chars if chars else 0) or 1 / CHARS_PER_TOKEN
        candidates = [_cut(continuation, per_char, max_tokens) for continuation in added]
        return Samples(
            [candidate for candidate in candidates if candidate.text or candidate.ends_answer],
            sampled.prompt_tokens,
            round(per_char * sum(len(continuation.text) for continuation in added)),
        )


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
