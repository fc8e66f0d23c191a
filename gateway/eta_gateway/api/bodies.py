"""A request's JSON, within limits. Work on a large one leaves the event loop free."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from eta_service.errors import ApiError, bad_request
from eta_service.http import decode_json
from eta_service.wire import JsonObject

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

MAX_DEPTH = 64
MAX_VALUES = 500_000
CONTAINER_BYTES = 300  # A parsed object takes some ten times its JSON.
WIDE_CHAR_BYTES = 4  # One emoji makes Python store all of its string at this width.
FEW_CONTAINERS = 64  # So many are part of what any request costs.
# Up to either of these, a body takes less time than handing it to a thread would save.
SHORT_BYTES = 16 << 10
SPARSE_BYTES, SPARSE_VALUES = 512 << 10, 1000

# One thread, since parsing holds the interpreter's lock, and several copies of its body.
_parser = ThreadPoolExecutor(1, "parse")
# Each name has one job at a time in the thread's queue, so the names take turns.
_turns = WeakValueDictionary[object, asyncio.Lock]()
parsing_for = ContextVar[str | None]("parsing_for", default=None)


class Body(NamedTuple):
    json: JsonObject
    large: bool
    overhead: int
    """The bytes that it takes beyond those that came."""


async def work_on(large: bool, step: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    if not large:
        return step(*arguments)
    loop = asyncio.get_running_loop()
    async with _turns.setdefault((loop, parsing_for.get()), asyncio.Lock()):
        return await loop.run_in_executor(_parser, step, *arguments)


async def decode_body(raw: bytes) -> Body:
    sparse = len(raw) <= SPARSE_BYTES
    large = len(raw) > SHORT_BYTES and not (sparse and _has_at_most(raw, SPARSE_VALUES))
    return await work_on(large, _decode, raw, large)


def _decode(raw: bytes, large: bool) -> Body:
    if len(raw) > MAX_VALUES and not _has_at_most(raw, MAX_VALUES):
        raise ApiError(413, "body_too_large", f"The body holds over {MAX_VALUES:,} JSON values.")
    body = decode_json(raw, JsonObject)
    containers = _containers(body)
    overhead = max(len(containers) - FEW_CONTAINERS, 0) * CONTAINER_BYTES
    if len(raw) > SHORT_BYTES:
        overhead += _wide_chars(containers) * WIDE_CHAR_BYTES
    return Body(body, large, overhead)


def _has_at_most(raw: bytes, values: int) -> bool:
    """Separators bound the number of values. `find` passes over base64 far faster than `count`."""
    for separator in b",[{":
        at = -1
        while (at := raw.find(separator, at + 1)) >= 0:
            if (values := values - 1) < 0:
                return False
    return True


def _containers(body: JsonObject) -> list[Any]:
    found: list[Any] = [body]
    level = found.copy()
    for _ in range(MAX_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return found
        found += level
    raise bad_request(f"Invalid request body: JSON is nested over {MAX_DEPTH} levels deep.")


def _wide_chars(containers: list[Any]) -> int:
    return sum(
        len(child)
        for node in containers
        for child in ((*node, *node.values()) if isinstance(node, dict) else node)
        if isinstance(child, str) and not child.isascii()
    )
