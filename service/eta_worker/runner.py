"""Runs a loaded model on a thread of its own. Requests join and leave between its steps."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge

from eta_service.errors import ApiError
from eta_worker.generation import Delta, Generation
from eta_worker.generic import GenericDecoder
from eta_worker.prompt import ChatTemplate
from eta_worker.request import ChatRequest
from eta_worker.text import Detokenizer
from eta_worker.tree import TreeDecoder

MAX_REQUESTS = 32


class ModelRunner:
    def __init__(self, model: Any, processor: Any) -> None:
        self.reuses_prefixes = TreeDecoder.supports(model.config)
        self._decoder = (TreeDecoder if self.reuses_prefixes else GenericDecoder)(model, processor)
        self.context = self._decoder.context
        self._template = ChatTemplate(processor, self.context)
        self._detokenize = Detokenizer(processor.tokenizer)
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), processor.tokenizer.eos_token_id]
        self._end_tokens = [token for token in ends if token is not None]
        self._arrivals: deque[tuple[Generation, Future[None]]] = deque()
        self._thread = ThreadPoolExecutor(1, "runner")
        self._requests = 0

        self.registry = CollectorRegistry()
        Gauge(
            "eta_worker_queue_depth", "Requests waiting or running.", registry=self.registry
        ).set_function(lambda: self._requests)
        cache_tokens = Counter(
            "eta_worker_cache_tokens",
            "Prompt tokens, by whether their keys and values were in the cache.",
            ["result"],
            registry=self.registry,
        )
        self._hits, self._misses = cache_tokens.labels("hit"), cache_tokens.labels("miss")
        self._generated = Counter(
            "eta_worker_generated_tokens", "Tokens of all choices.", registry=self.registry
        )

    def warm_up(self, request: ChatRequest) -> None:
        generation = Generation(request, self._detokenize, self._end_tokens, lambda _: None)
        self._enqueue(generation).result()

    @contextmanager
    def submit(
        self, request: ChatRequest
    ) -> Iterator[tuple[Generation, AsyncIterator[list[Delta]]]]:
        """Queue a request, for its deltas step by step. Leaving the block aborts it."""
        if self._requests >= MAX_REQUESTS:
            message = f"The worker already has {MAX_REQUESTS} requests. Try again shortly."
            raise ApiError(429, "queue_full", message)
        loop = asyncio.get_running_loop()
        steps: asyncio.Queue[list[Delta] | None] = asyncio.Queue()
        generation = Generation(
            request,
            self._detokenize,
            self._end_tokens,
            lambda deltas: loop.call_soon_threadsafe(steps.put_nowait, deltas),
        )
        job = asyncio.wrap_future(self._enqueue(generation))
        job.add_done_callback(lambda _: steps.put_nowait(None))

        async def results() -> AsyncIterator[list[Delta]]:
            while (deltas := await steps.get()) is not None:
                yield deltas
            await job

        self._requests += 1
        try:
            yield generation, results()
        finally:
            self._requests -= 1
            job.cancel()
            generation.aborted.set()

    def _enqueue(self, generation: Generation) -> Future[None]:
        self._arrivals.append((generation, ended := Future[None]()))
        self._thread.submit(self._run_until_idle)
        return ended

    @torch.inference_mode()
    def _run_until_idle(self) -> None:
        running: dict[Generation, Future[None]] = {}
        while running or self._arrivals:
            if self._arrivals:  # One at a time, since its pictures hold up the others.
                generation, ended = self._arrivals.popleft()
                if ended.set_running_or_notify_cancel():
                    running[generation] = ended
                    with generation.failing_alone():
                        self._decoder.start(self._template.render(generation.request), generation)
            try:
                if unfinished := [each for each in running if not each.has_ended]:
                    self._decoder.step(unfinished)
            except Exception as error:
                for each in unfinished:
                    each.error = error
            for each in [each for each in running if each.has_ended]:
                self._finish(each, running.pop(each))

    def _finish(self, generation: Generation, ended: Future[None]) -> None:
        self._hits.inc(generation.cached_tokens)
        self._misses.inc(len(generation.prompt_tokens) - generation.cached_tokens)
        self._generated.inc(sum(len(branch.tokens) for branch in generation.branches))
        if generation.error:
            ended.set_exception(generation.error)
        else:
            ended.set_result(None)
