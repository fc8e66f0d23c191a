"""An OpenAI-compatible endpoint that helps with a measurement: a judge or a rewriter."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from eta_eval.journal import Journal
from eta_service.errors import ApiError, CommandError

if TYPE_CHECKING:
    from openai import AsyncOpenAI

TIMEOUT_SECONDS = 300
MAX_TOKENS = 1024


@dataclass
class Endpoint:
    role: str
    client: "AsyncOpenAI"
    model: str
    journal: Journal

    async def ask(self, messages: list[Any], temperature: float = 0, seed: int = 0) -> str:
        async def call() -> str:
            with _translating(self.role):
                completion = await self.client.chat.completions.create(
                    model=self.model,
                    messages=messages,
                    temperature=temperature,
                    seed=seed,
                    max_tokens=MAX_TOKENS,
                )
                return (completion.choices[0].message.content or "").rpartition("</think>")[2]

        url = str(self.client.base_url)
        return await self.journal.once(call, url, self.model, messages, temperature, seed)


@asynccontextmanager
async def open_endpoint(
    role: str, url: str, model: str | None, journal: Journal
) -> AsyncIterator[Endpoint]:
    """Its key, if it needs one, is in JUDGE_API_KEY or REWRITER_API_KEY."""
    from openai import AsyncOpenAI

    key = os.environ.get(f"{role.upper()}_API_KEY") or "none"
    async with AsyncOpenAI(base_url=url, api_key=key, timeout=TIMEOUT_SECONDS) as client:
        if model is None:
            try:
                with _translating(role):
                    names = [entry.id for entry in (await client.models.list()).data]
            except ApiError as error:
                raise CommandError(
                    f"{error.message} Check --{role}-url (it ends in /v1)."
                ) from None
            if len(names) != 1:
                raise CommandError(f"The {role} serves {len(names)} models: give --{role}-model.")
            model = names[0]
        yield Endpoint(role, client, model, journal)


@contextmanager
def _translating(role: str) -> Iterator[None]:
    from openai import APIStatusError, OpenAIError

    try:
        yield
    except APIStatusError as error:
        status = error.status_code
        advice = f": check {role.upper()}_API_KEY" if status in (401, 403) else ""
        message = f"The {role} answered HTTP {status}{advice}."
        raise ApiError(status if status == 400 else 502, f"{role}_failed", message) from None
    except OpenAIError:
        raise ApiError(503, f"{role}_unreachable", f"The {role} cannot be reached.") from None
    except (AttributeError, LookupError, TypeError, ValueError):  # The SDK checks no shapes.
        raise ApiError(502, f"{role}_garbled", f"The {role} sent a broken answer.") from None
