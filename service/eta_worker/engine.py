"""A loaded model that answers one request at a time, on a thread of its own."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge

from eta_service.errors import ApiError
from eta_worker.completion import Completion, Delta
from eta_worker.generic import GenericDecoder
from eta_worker.prompt import ChatTemplate
from eta_worker.request import ChatRequest
from eta_worker.text import Detokenizer
from eta_worker.tree import TreeDecoder

MAX_REQUESTS = 32


class Engine:
    def __init__(self, model: Any, processor: Any) -> None:
        self.context: int = model.config.get_text_config().max_position_embeddings
        self._template = ChatTemplate(processor, self.context)
        self._detokenize = Detokenizer(processor.tokenizer)
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), processor.tokenizer.eos_token_id]
        self._end_tokens = [token for token in ends if token is not None]
        self.reuses_prefixes = TreeDecoder.supports(model.config)
        self._decoder = (
            TreeDecoder(model, processor, self.context)
            if self.reuses_prefixes
            else GenericDecoder(model, processor)
        )
        self._thread = ThreadPoolExecutor(1, "engine")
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
        completion = Completion(request, self._detokenize, self._end_tokens, lambda _: None)
        self._thread.submit(self._run, request, completion).result()

    @contextmanager
    def submit(
        self, request: ChatRequest
    ) -> Iterator[tuple[Completion, AsyncIterator[list[Delta]]]]:
        """Queue a request, for its deltas step by step. Leaving the block aborts it."""
        if self._requests >= MAX_REQUESTS:
            message = f"The worker already has {MAX_REQUESTS} requests. Try again shortly."
            raise ApiError(429, "queue_full", message)
        loop = asyncio.get_running_loop()
        steps: asyncio.Queue[list[Delta] | None] = asyncio.Queue()
        completion = Completion(
            request,
            self._detokenize,
            self._end_tokens,
            lambda deltas: loop.call_soon_threadsafe(steps.put_nowait, deltas),
        )
        job = loop.run_in_executor(self._thread, self._run, request, completion)
        job.add_done_callback(lambda _: steps.put_nowait(None))

        async def results() -> AsyncIterator[list[Delta]]:
            while (deltas := await steps.get()) is not None:
                yield deltas
            await job

        self._requests += 1
        try:
            yield completion, results()
        finally:
            self._requests -= 1
            job.cancel()
            completion.aborted.set()

    @torch.inference_mode()
    def _run(self, request: ChatRequest, completion: Completion) -> None:
        try:
            self._decoder.run(self._template.render(request), completion)
        finally:
            self._hits.inc(completion.cached_tokens)
            self._misses.inc(len(completion.prompt_tokens) - completion.cached_tokens)
            self._generated.inc(sum(len(choice.tokens) for choice in completion.choices))
