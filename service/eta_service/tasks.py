"""Running steps side by side."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar, cast

A = TypeVar("A")
B = TypeVar("B")


async def together(steps: Iterable[Awaitable[A]]) -> list[A]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    pending = list(steps)
    if len(pending) == 1:  # The usual case needs no task.
        return [await pending[0]]
    tasks = [asyncio.ensure_future(step) for step in pending]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def both(first: Awaitable[A], second: Awaitable[B]) -> tuple[A, B]:
    steps: list[Awaitable[object]] = [first, second]
    return cast(tuple[A, B], tuple(await together(steps)))


async def abandon(task: asyncio.Task[Any] | None) -> None:
    """Cancel a task and wait until it has stopped. Whatever it raised no longer matters."""
    if task:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
