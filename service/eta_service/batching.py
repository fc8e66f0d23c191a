"""Gathers concurrent calls into batches for one model, which runs on a thread of its own.

Nothing waits for a batch to fill: what arrives while one batch runs makes up the next. An item
that is too long for one batch takes turns with the others. All state belongs to the event loop;
the threads see only items and results.
"""

import asyncio
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, Protocol, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from eta_service.errors import ApiError

Input = TypeVar("Input")
Result = TypeVar("Result")

# A prepared item may be far larger than it came, so only the head of the queue is prepared.
PREPARE_AHEAD = 64
# Background work starts only while less than this share of the lanes is busy.
BACKGROUND_SHARE = 0.25
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Item(Protocol):
    """What a caller submits, such as a text. Equal items run once."""

    def __len__(self) -> int: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Work(Generic[Input, Result]):
    """One kind of batch. It fills until its inputs cost `budget`; a dearer input runs alone."""

    run: Callable[[list[Input]], Sequence[Result]]
    cost: Callable[[Input], int]
    budget: int
    prepare: Callable[[Any], Input | Sequence[Input]] | None = None
    """Turns an item into an input. It runs on other threads, while the model is busy."""
    combine: Callable[[list[Result]], Result] | None = None
    """With this, `prepare` cuts an item into one or more inputs, and this joins their results."""

    def inputs(self, item: Item) -> list[Input]:
        prepared: Any = self.prepare(item) if self.prepare else item
        return list(prepared) if self.combine else [prepared]


@dataclass(eq=False)
class _Job:
    work: Work[Any, Any]
    item: Item
    background: bool
    inputs: deque[Any] = field(default_factory=deque)  # Prepared, and not yet run.
    results: list[Any] = field(default_factory=list)
    callers: int = 0
    outcome: Any = None
    done: asyncio.Event = field(default_factory=asyncio.Event)
    since: float = field(default_factory=time.perf_counter)


_Batch = dict[_Job, list[Any]]


class Batcher:
    """A queue of at most `max_items` items, whose lengths add up to at most `max_length`.

    `lanes` batches run at once: more than one suits a model that another server runs.
    """

    def __init__(
        self,
        guard: str,
        registry: CollectorRegistry,
        *,
        max_items: int,
        max_length: int,
        preparers: int = 1,
        lanes: int = 1,
    ) -> None:
        self._max_items, self._max_length, self._preparers = max_items, max_length, preparers
        self._jobs: dict[tuple[Work[Any, Any], Item], _Job] = {}  # Queued or running.
        self._foreground: dict[_Job, None] = {}  # Dicts, as ordered sets.
        self._background: dict[_Job, None] = {}
        self._length = 0
        self._preparing: set[_Job] = set()
        self._lanes, self._running = lanes, 0
        self._model_threads = ThreadPoolExecutor(lanes, "model")
        self._prepare_threads = ThreadPoolExecutor(preparers, "prepare")
        self._metrics = _Metrics(guard, registry, lambda: self.depth)

    @property
    def depth(self) -> int:
        return len(self._foreground) + len(self._background)

    def warm_up(self, work: Work[Any, Result], items: Sequence[Item]) -> Sequence[Result]:
        """Run a batch on the threads that will serve, before there is an event loop."""
        inputs = chain.from_iterable(self._prepare_threads.map(work.inputs, items))
        return self._model_threads.submit(work.run, list(inputs)).result()

    async def submit(
        self, work: Work[Any, Result], items: Sequence[Item], *, background: bool = False
    ) -> list[Result]:
        """Each item's result, or the first item's error. Cancelling withdraws what still waits."""
        self._make_room(work, items, background)
        jobs = [self._join(work, item, background) for item in items]
        try:
            self._advance()
            for job in jobs:
                await job.done.wait()
                if isinstance(job.outcome, _Overloaded):
                    raise self._reject(background)
                if isinstance(job.outcome, Exception):
                    raise job.outcome
            return [job.outcome for job in jobs]
        finally:
            for job in jobs:
                job.callers -= 1
                if not job.callers and self._dequeue(job):
                    self._finish(job, None)
            self._advance()

    def _make_room(self, work: Work[Any, Any], items: Sequence[Item], background: bool) -> None:
        def fits() -> bool:
            new = {item for item in items if (work, item) not in self._jobs}
            length = self._length + sum(map(len, new))
            return self.depth + len(new) <= self._max_items and length <= self._max_length

        if not background and not fits():
            for job in list(self._background):
                self._finish(job, _Overloaded())
        if not fits():
            raise self._reject(background)

    def _reject(self, background: bool) -> ApiError:
        self._metrics.rejected[background].inc()
        return ApiError(429, "overloaded", "The guard's queue is full. Try again shortly.")

    def _join(self, work: Work[Any, Any], item: Item, background: bool) -> _Job:
        job = self._jobs.get((work, item))
        if job is None:
            job = self._jobs[work, item] = _Job(work, item, background)
            if not work.prepare:
                job.inputs.append(item)
            self._enqueue(job)
        elif job.background and not background:
            job.background = False
            if self._dequeue(job):
                self._enqueue(job)
        job.callers += 1
        return job

    def _enqueue(self, job: _Job) -> None:
        (self._background if job.background else self._foreground)[job] = None
        self._length += len(job.item)

    def _dequeue(self, job: _Job) -> bool:
        for queue in (self._foreground, self._background):
            if job in queue:
                del queue[job]
                self._length -= len(job.item)
                return True
        return False

    def _finish(self, job: _Job, outcome: object) -> None:
        self._dequeue(job)
        del self._jobs[job.work, job.item]
        job.inputs.clear()
        job.outcome = outcome
        job.done.set()

    def _advance(self) -> None:
        """Give work to each idle thread."""
        run_on = asyncio.get_running_loop().run_in_executor
        for job in islice(chain(self._foreground, self._background), PREPARE_AHEAD):
            if len(self._preparing) == self._preparers:
                break
            if not job.inputs and job not in self._preparing:
                self._preparing.add(job)
                preparing = run_on(self._prepare_threads, _attempt, job.work.inputs, job.item)
                preparing.add_done_callback(partial(self._prepared, job))
        while self._running < self._lanes and (batch := self._take_batch()):
            self._running += 1
            started = time.perf_counter()
            for job in batch:
                self._dequeue(job)
                self._metrics.queue_seconds.observe(started - job.since)
            self._metrics.batch_size.observe(len(batch))
            inputs = list(chain.from_iterable(batch.values()))
            running = run_on(self._model_threads, _run, next(iter(batch)).work, inputs)
            running.add_done_callback(partial(self._ran, batch, started))

    def _take_batch(self) -> _Batch:
        """The oldest ready jobs of one kind. Background jobs would slow it, so they never join."""
        if not self._foreground and self._running >= self._lanes * BACKGROUND_SHARE:
            return {}
        batch: _Batch = {}
        room = 0
        for job in self._foreground or self._background:
            if not job.inputs or (batch and job.work is not next(iter(batch)).work):
                continue
            if not batch:
                room = job.work.budget
            count = 0
            for each in job.inputs:
                room -= job.work.cost(each)
                if room < 0:
                    break
                count += 1
            if room < 0 and batch:  # Part of a long job would only delay the short ones.
                break
            batch[job] = [job.inputs.popleft() for _ in range(max(count, 1))]
        return batch

    def _prepared(self, job: _Job, preparing: asyncio.Future[Any]) -> None:
        self._preparing.remove(job)
        if not job.done.is_set():
            if isinstance(inputs := preparing.result(), Exception):
                self._finish(job, inputs)
            else:
                job.inputs.extend(inputs)
        self._advance()

    def _ran(self, batch: _Batch, started: float, running: asyncio.Future[list[Any]]) -> None:
        self._running -= 1
        now = time.perf_counter()
        self._metrics.inference_seconds.observe(now - started)
        outcomes = iter(running.result())
        for job, inputs in batch.items():
            results = list(islice(outcomes, len(inputs)))
            job.results += results
            if errors := [result for result in results if isinstance(result, Exception)]:
                self._finish(job, errors[0])
            elif not job.inputs:
                self._finish(job, job.work.combine(job.results) if job.work.combine else results[0])
            elif job.callers:
                job.since = now
                self._enqueue(job)
            else:
                self._finish(job, None)
        self._advance()


class _Overloaded:
    """The outcome of a background job that gave up its place."""


def _run(work: Work[Input, Result], inputs: list[Input]) -> list[Result | Exception]:
    """Halve a batch that fails, until its parts fit in memory or a bad input stands alone."""
    results = _attempt(work.run, inputs)
    if not isinstance(results, Exception):
        if len(results) == len(inputs):
            return list(results)
        results = ValueError("The model did not give one result for each input.")
    if len(inputs) == 1:
        return [results]
    half = len(inputs) // 2
    return _run(work, inputs[:half]) + _run(work, inputs[half:])


def _attempt(function: Callable[[Input], Result], argument: Input) -> Result | Exception:
    try:
        return function(argument)
    except Exception as error:
        cause: BaseException | None = error
        while cause:  # Their frames hold the memory that a retry needs.
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        return error


class _Metrics:
    def __init__(self, guard: str, registry: CollectorRegistry, depth: Callable[[], int]) -> None:
        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            family = Histogram(name, meaning, ["guard"], registry=registry, buckets=buckets)
            return family.labels(guard)

        self.batch_size = histogram(
            "eta_guard_batch_size", "Images or texts in a batch.", [2**n for n in range(9)]
        )
        self.queue_seconds = histogram(
            "eta_guard_queue_seconds", "An item's wait for its batch, decoding included.", SECONDS
        )
        self.inference_seconds = histogram(
            "eta_guard_inference_seconds", "The model's time for a batch.", SECONDS
        )
        waiting = Gauge("eta_guard_queue_depth", "Items waiting.", ["guard"], registry=registry)
        waiting.labels(guard).set_function(depth)
        rejected = Counter(
            "eta_guard_rejected",
            "Calls refused or dropped because the queue was full.",
            ["guard", "priority"],
            registry=registry,
        )
        self.rejected = {
            False: rejected.labels(guard, "normal"),
            True: rejected.labels(guard, "background"),
        }
