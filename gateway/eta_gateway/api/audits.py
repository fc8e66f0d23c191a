"""Scores, in the background, what an answer did not wait for. Requests always come first."""

import asyncio
import random
import sys
from contextlib import suppress
from functools import partial

from eta_gateway.api.admission import Admission, Loan
from eta_gateway.method.pipeline import Pipeline
from eta_gateway.method.shares import Shares
from eta_gateway.telemetry.record import Record
from eta_gateway.telemetry.reporting import Reporter
from eta_service.errors import ApiError

MAX_AUDITS = 128
SHUTDOWN_SECONDS = 2


class Audits:
    def __init__(
        self, pipeline: Pipeline, admission: Admission, reporter: Reporter, rate: float
    ) -> None:
        self._pipeline = pipeline
        self._admission = admission
        self._reporter = reporter
        self._rate = rate
        self._waiting: set[asyncio.Task[None]] = set()
        self._places = Shares(MAX_AUDITS)

    async def score(self, record: Record) -> None:
        with suppress(ApiError):  # The answer has gone out, whatever a guard refuses to read.
            await self._pipeline.audit(record.outcome, record.policy)

    def report_after_scoring(self, record: Record) -> None:
        wanted = record.outcome.needs_audit and not (record.error or record.audited)
        if not wanted or random.random() >= self._rate:
            return self._reporter.report(record)
        drafts = (text for texts in record.outcome.drafts.values() for text in texts)
        size = record.request_bytes + sum(map(sys.getsizeof, drafts))
        loan = Loan(record.owner, size, lambda: task.cancel())
        if not (self._places.fits(loan.owner) and self._admission.lend(loan)):
            return self._reporter.report(record, dropped="overload")
        self._places.add(loan.owner)
        self._waiting.add(task := asyncio.create_task(self.score(record)))
        return task.add_done_callback(partial(self._scored, record, loan))

    async def close(self) -> None:
        if self._waiting:
            _, late = await asyncio.wait(self._waiting, timeout=SHUTDOWN_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    def _scored(self, record: Record, loan: Loan, task: asyncio.Task[None]) -> None:
        self._waiting.discard(task)
        self._places.add(loan.owner, -1)
        self._admission.repay(loan)
        if task.cancelled():
            self._reporter.report(record, dropped="overload")
        else:
            self._reporter.report(record, dropped=None if record.outcome.post else "guard_error")
            task.result()
