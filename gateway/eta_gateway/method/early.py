"""Searches that start beside the rest of their draft. Their sentences wait for the verdict."""

import asyncio
from collections import deque

from eta_gateway.method.alignment import Aligner
from eta_gateway.method.events import Emit, Event
from eta_gateway.method.models import Budget
from eta_gateway.method.outcome import Rewritten
from eta_gateway.method.shares import Shares

MAX_EARLY_SEARCHES = 16  # Each may be thrown away, so together they take little of the worker.


class EarlySearch:
    def __init__(self, aligner: Aligner) -> None:
        self._waiting = deque[Event]()
        self._emit: Emit | None = None
        self.task = asyncio.create_task(aligner.align(0, self._emit_or_wait))

    async def use(self, emit: Emit) -> Rewritten:
        """Send what it has written, and from then on what it writes."""
        while self._waiting:
            await emit(self._waiting.popleft())
        self._emit = emit
        return await self.task

    async def _emit_or_wait(self, event: Event) -> None:
        if self._emit:
            await self._emit(event)
        else:
            self._waiting.append(event)


class EarlySearches:
    """Those that are running in this process."""

    def __init__(self) -> None:
        self._running = Shares(MAX_EARLY_SEARCHES)

    def has_room(self, budget: Budget) -> bool:
        return self._running.fits(budget.owner) and not budget.under_load

    def start(self, aligner: Aligner, budget: Budget) -> EarlySearch:
        search, owner = EarlySearch(aligner), budget.owner
        self._running.add(owner)
        search.task.add_done_callback(lambda _: self._running.add(owner, -1))
        return search
