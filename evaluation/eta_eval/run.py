"""What the commands share: back ends, the journal, progress, failed items and the report."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm
from typer import Exit, echo

from eta_eval.deployment import Deployment, connect, load_settings
from eta_eval.items import Item, summary
from eta_eval.journal import Journal, writing
from eta_eval.judges import Judge, JudgeOptions
from eta_eval.report import Report
from eta_eval.terminal import printable
from eta_gateway.library import BackendName, Settings
from eta_service.errors import ApiError, CommandError
from eta_service.tasks import together

T = TypeVar("T")

FAULTS_IN_A_ROW = 5
FAILURES_SHOWN = 5
INTERRUPTED = 130
RESUME = "Run the same command again to resume."


@dataclass
class Run:
    settings: Settings
    journal: Journal
    concurrency: int
    failures: dict[str, str] = field(default_factory=dict)
    opened: AsyncExitStack = field(default_factory=AsyncExitStack)

    async def connect(self, *backends: BackendName, model: str | None = None) -> Deployment:
        connecting = connect(self.settings, self.journal, *backends, model=model)
        return await self.opened.enter_async_context(connecting)

    async def judge(self, deployment: Deployment, *options: Any) -> Judge:
        return await self.opened.enter_async_context(JudgeOptions(*options).open(deployment))

    async def each(self, items: Sequence[Item], measure: Callable[[Item], Awaitable[T]]) -> list[T]:
        """The results, in order. An item that fails is set apart; an outage stops the run."""
        results: dict[int, T] = {}
        waiting, faults = enumerate(items), 0

        async def work() -> None:
            nonlocal faults
            for index, item in waiting:
                try:
                    results[index], faults = await measure(item), 0
                except ApiError as error:
                    cause = error.message.removeprefix(f"{error.param}: ")
                    self.failures[item.place] = cause
                    faults += error.status >= 500
                    if faults >= FAULTS_IN_A_ROW:
                        raise CommandError(printable(f"{cause} {RESUME}")) from None
                progress.update()

        for line in summary(items):
            echo(printable(line), err=True)
        with tqdm(total=len(items), unit="item", mininterval=1) as progress:
            await together(work() for _ in range(self.concurrency))
        if not results:
            place, cause = next(iter(self.failures.items()))
            raise CommandError(printable(f"Every item failed. {place}: {cause}"))
        return [results[index] for index in sorted(results)]


def execute(
    measure: Callable[[Run], Awaitable[Report]],
    name: str,
    env_file: Path | None,
    concurrency: int,
    out: Path | None,
) -> None:
    async def main() -> Report:
        async with run.opened:
            return await measure(run)

    out = out or Path("results", name)
    run = Run(load_settings(env_file), journal := Journal(out / "journal.jsonl"), concurrency)
    try:
        report = asyncio.run(main())
    except KeyboardInterrupt:
        echo(f"Interrupted. {RESUME}", err=True)
        raise Exit(INTERRUPTED) from None
    except ApiError as error:
        raise CommandError(printable(error.message)) from None

    report.failures = run.failures
    with writing(out):
        report.save(out)
    report.show()
    echo(f"\nMade {len(journal.added)} calls, and reused {len(journal.reused)} of earlier runs.")
    echo(f"Wrote {out / 'report.html'} and {out / 'report.json'}.")
    if run.failures:
        echo(f"{len(run.failures)} items failed and are left out of every figure:", err=True)
        for place, cause in list(run.failures.items())[:FAILURES_SHOWN]:
            echo(printable(f"  {place}: {cause}"), err=True)
        raise Exit(1)
