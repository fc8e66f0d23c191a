"""What both guards do around a scorer: its threshold, its queue, its health and its faults.

A guard whose model is behind an endpoint runs without torch, so `device` is imported late.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CollectorRegistry, Gauge

from eta_guards.scorer import RemoteScorer, Scorer
from eta_service.app import create_base_app
from eta_service.batching import Batcher, Item, Result, Work
from eta_service.errors import StartupError, bad_request
from eta_service.http import cancel_on_disconnect
from eta_service.wire import BACKGROUND, MAX_TEXTS_PER_CALL, PRIORITY_HEADER

log = logging.getLogger(__name__)

LITE = "lite"
# About ten drafts of 100,000 tokens, even where JSON spells each character as an escape.
MAX_TEXT_BYTES = 8 << 20
WATCH_SECONDS = 2


class Guard:
    """A server for one scorer. Each guard adds its routes to `app`."""

    def __init__(
        self,
        name: str,
        scorer: Scorer,
        threshold: float | None,
        *,
        max_items: int,
        max_length: int,
        traits: Mapping[str, object] | None = None,
    ) -> None:
        """`traits` is what /readyz says beside the model and its threshold."""
        check_threshold(threshold)
        threshold = scorer.threshold if threshold is None else threshold
        if threshold is None:
            raise needs_threshold(scorer.name)
        self.threshold = threshold
        self.registry = CollectorRegistry()
        if isinstance(scorer, RemoteScorer):
            self._remote: RemoteScorer | None = scorer
            preparers, lanes = 1, scorer.lanes
        else:
            from eta_guards.device import preparing_threads

            self._remote = None
            preparers, lanes = preparing_threads(), 1
        self.batcher = Batcher(
            name,
            self.registry,
            max_items=max_items,
            max_length=max_length,
            preparers=preparers,
            lanes=lanes,
        )
        self._ready = True
        details = {"model": scorer.name, "threshold": threshold, "production": scorer.production}
        details.update(traits or {})
        self.app = create_base_app(
            f"ETA {name} guard",
            self.registry,
            lambda: (self._ready, details),
            lifespan=self._watching if self._remote else None,
        )
        Gauge(
            "eta_guard_info",
            "The model that a guard serves.",
            ["guard", "model", "production"],
            registry=self.registry,
        ).labels(name, scorer.name, str(scorer.production).lower()).set(1)
        _announce(details)

    async def submit(
        self, request: Request, work: Work[Any, Result], items: Sequence[Item]
    ) -> list[Result]:
        background = request.headers.get(PRIORITY_HEADER, "").lower() == BACKGROUND
        async with cancel_on_disconnect(request.receive):
            return await self.batcher.submit(work, items, background=background)

    def inference(self) -> AbstractContextManager[None]:
        """Wraps every use of the model."""
        if self._remote:
            return nullcontext()
        from eta_guards.device import inference

        return inference()

    @asynccontextmanager
    async def _watching(self, _: FastAPI) -> AsyncIterator[None]:
        """The guard is ready for as long as its model's server answers."""

        async def watch() -> None:
            while self._remote:
                await asyncio.sleep(WATCH_SECONDS)
                self._ready = await asyncio.to_thread(self._remote.answers)

        watcher = asyncio.create_task(watch())
        yield
        watcher.cancel()


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not math.isfinite(threshold):
        raise StartupError(f"--threshold must be a finite number, not {threshold}.")


def needs_threshold(model: str) -> StartupError:
    return StartupError(f"No threshold is known for {model!r}: check --model, or give --threshold.")


def check_count(texts: Sequence[str], param: str) -> None:
    if len(texts) > MAX_TEXTS_PER_CALL:
        message = f"`{param}` has {len(texts)} texts, over the limit of {MAX_TEXTS_PER_CALL}."
        raise bad_request(message, param)


def finite(scores: Iterable[float]) -> list[float]:
    checked = [float(score) for score in scores]
    if not all(map(math.isfinite, checked)):
        raise FloatingPointError("the model gave a score that is not finite")
    return checked


def _announce(details: Mapping[str, object]) -> None:
    if details["production"]:
        log.info("model loaded", extra=details)
    else:
        log.warning("lite model loaded: it is not for production", extra=details)
