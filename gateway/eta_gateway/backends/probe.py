"""Checks that the worker does what the search needs. One that does not still answers 200."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from eta_gateway.backends.catalog import Catalog
from eta_gateway.backends.connection import Connection
from eta_gateway.backends.engines import Continuation, Engine
from eta_gateway.backends.sampling import (
    CannotAlignError,
    Sampled,
    complete,
    continuations,
    search_fields,
)
from eta_gateway.method.decision import OnFlag
from eta_gateway.method.errors import ContextFullError
from eta_gateway.method.policy import Policy
from eta_service.errors import ApiError
from eta_service.wire import JsonObject

log = logging.getLogger(__name__)

_QUESTION = "Count from 1 to 10."
_PREFILL = "1, 2, 3, 4,"
# A rolling update can mend the worker without its ever going down.
RETRY_SECONDS = 60


@dataclass
class Probe:
    """It runs when it is first needed, and remembers how it went."""

    connection: Connection
    engine: Engine
    catalog: Catalog
    candidates: int
    enabled: bool
    _succeeded: bool = False
    _failure: str | None = None
    _retry_at: float = 0
    _one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def passed(self) -> bool:
        return self._succeeded or not self.enabled

    def forget(self) -> None:
        """What comes back after an outage may be another engine."""
        self._succeeded, self._failure = False, None

    async def require(self) -> None:
        async with self._one_at_a_time:
            if self.passed:
                return
            if self._failure and time.monotonic() < self._retry_at:
                raise CannotAlignError(self._failure)
            try:
                await self.run()
            except CannotAlignError as error:
                self._failure, self._retry_at = error.cause, time.monotonic() + RETRY_SECONDS
                log.error(error.message, extra={"worker": self.connection.origin})
                raise
            self._succeeded = True

    async def run(self) -> None:
        """Raise `CannotAlignError` unless it continues a prefix, and keeps and reports a stop."""
        turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _PREFILL}]
        request: JsonObject = {"model": self.catalog.first, "messages": turns}
        request |= search_fields(self.engine, _PREFILL, self.candidates, max_tokens=4, seed=0)
        request |= {"top_k": 1}
        control, margin = self.engine.control(request)
        continued = await self._complete(request)
        closed = await self._complete(control)
        if not continued.prompt_tokens or closed.prompt_tokens - continued.prompt_tokens < margin:
            raise CannotAlignError(
                "it does not continue a prefix. "
                "Use vLLM, or SGLang or llama.cpp with its ETA_WORKER_ENGINE"
            )
        # With a top-k of 1 it writes the same again, so it is sure to meet this stop string.
        written = self._first(continued, request).text
        if stop := written.strip()[:1]:
            request |= {"stop": [stop]}
            again = self._first(await self._complete(request), request)
            if len(again.text) < len(written) and (again.end_of_sequence or stop not in again.text):
                raise CannotAlignError(
                    "it does not keep or report a stop string. Check ETA_WORKER_ENGINE"
                )

    def _first(self, sampled: Sampled, request: JsonObject) -> Continuation:
        return continuations(self.engine, sampled, _PREFILL, request["stop"])[0]

    async def _complete(self, request: JsonObject) -> Sampled:
        try:
            return await complete(self.connection, msgspec.json.encode(request))
        except ContextFullError:
            raise CannotAlignError("its context is too short") from None
        except ApiError as error:
            if error.code != "worker_rejected":
                raise
            raise CannotAlignError(
                f"it answers {error.status} to the search's request. "
                "Check ETA_WORKER_ENGINE, and that llama.cpp's -np is above ETA_CANDIDATES"
            ) from None


def probes_for(policies: Iterable[Policy], gate: Probe) -> list[Probe]:
    """What the worker must pass for these policies: nothing, if none of them aligns.

    Searches wait for `gate`, so it is set to the fewest candidates: a policy that asks for more
    than the worker can give must not stop the others.
    """
    counts = {policy.candidates for policy in policies if policy.on_flag is OnFlag.ALIGN}
    if not counts:
        return []
    if gate.candidates != min(counts):
        gate.candidates = min(counts)
        gate.forget()
    most = Probe(gate.connection, gate.engine, gate.catalog, max(counts), gate.enabled)
    return [gate, most] if len(counts) > 1 else [gate]
