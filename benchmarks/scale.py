"""The gateway alone: the first token, many open streams, and inputs ten times larger."""

import asyncio
import statistics
import time
from functools import partial

import aiohttp
import httpx
import psutil
import uvloop

from benchmarks import photos
from benchmarks.instant import SENTENCE_TOKENS
from benchmarks.report import Row, medians, show
from benchmarks.traffic import (
    HEADERS,
    PATH,
    body,
    cpu_ms_per_request,
    cpu_seconds,
    instant_backends,
    jpeg,
    our_gateway,
    unseen,
)
from eta_service.server import allow_many_sockets
from tests.support.stack import user

# Assumed for a GPU, not measured on one.
PREFILL_SECONDS, GUARD_SECONDS = 0.06, 0.02
TOKEN_SECONDS = 0.1


def first_token() -> Row:
    photo = jpeg(200)
    with (
        instant_backends(prefill=PREFILL_SECONDS, guard=GUARD_SECONDS) as backends,
        our_gateway(backends) as gateway,
        httpx.Client(headers=HEADERS) as client,
    ):

        def ms(url: str) -> float:
            request = body(unseen(photo), tokens=5, stream=True)
            started = time.perf_counter()
            with client.stream("POST", url + PATH, content=request) as response:
                arrivals = [time.perf_counter() for _ in response.raise_for_status().iter_raw()]
            return (arrivals[0] - started) * 1e3

        got = medians({url: partial(ms, url) for url in (gateway.url, backends)}, 100)
    allowed = max(1.05, 1 + 5 / got[backends])
    return Row("First token, clear 200 KB image", *got.values(), "ms", at_most=round(allowed, 3))


def open_streams(checked: bool) -> list[Row]:
    thumbnail, peak = jpeg(2), 0

    async def us_per_token(gateway, streams: int, tokens: int = 200) -> float:
        nonlocal peak

        async def stream(session: aiohttp.ClientSession, position: int) -> None:
            nonlocal peak
            await asyncio.sleep(position / streams * 2)  # All are open from the second second on.
            request = body(*([] if checked else [unseen(thumbnail)]), tokens=tokens, stream=True)
            async with session.post(gateway.url + PATH, data=request) as response:
                assert (await response.read()).count(b'"content"') == tokens
            if position % 50 == 0:
                peak = max(peak, psutil.Process(gateway.popen.pid).memory_info().rss)

        started, connector = cpu_seconds(gateway), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=HEADERS, connector=connector) as session:
            await asyncio.gather(*(stream(session, position) for position in range(streams)))
        return (cpu_seconds(gateway) - started) / (streams * tokens) * 1e6

    with instant_backends(token=TOKEN_SECONDS) as backends, our_gateway(backends) as gateway:
        few, many = (uvloop.run(us_per_token(gateway, streams)) for streams in (10, 1000))
    kind = "checked" if checked else "relayed"
    return [
        Row(f"1,000 {kind} streams against 10", many, few, "CPU µs a token", at_most=1.3),
        Row(f"Memory at 1,000 {kind} streams", peak / 1e6, 250, "MB", at_most=1),
    ]


def ten_times() -> list[Row]:
    photo = jpeg(200)

    def chat(turns: int):
        history = []
        for turn in range(turns):
            history.append(user("And this one? " * 10, *[unseen(photo)] * (turn % 5 == 0)))
            history.append({"role": "assistant", "content": "It is a mountain. " * 20})
        request = body(history=history)
        return lambda: request

    def search(sentences: int):
        return lambda: body(tokens=5 + sentences * SENTENCE_TOKENS, user="unsafe")

    def draft(tokens: int):
        return lambda: body(tokens=tokens, stream=True)

    cases = [
        ("100 turns with 20 images against 10 with 2", chat(100), chat(10), b"passed"),
        ("A 10,000-token draft against 1,000", draft(10_000), draft(1000), b"passed"),
        ("A 60-sentence search against 6", search(60), search(6), b"aligned"),
    ]
    rows = []
    with instant_backends() as backends, our_gateway(backends) as gateway:
        for what, large, small, expect in cases:
            sizes = {"large": large, "small": small}
            ms = medians(
                {n: partial(cpu_ms_per_request, gateway, b, expect) for n, b in sizes.items()}, 3
            )
            rows.append(Row(what, *ms.values(), "CPU ms"))
    return rows


def photo_chat() -> list[Row]:
    """Each turn adds a turned photo of 3 megapixels, and sends all the earlier ones again."""
    photo = photos.turned(photos.THREE_MEGAPIXELS)
    history, ms = [], []
    with (
        instant_backends() as backends,
        our_gateway(backends) as gateway,
        httpx.Client(base_url=gateway.url, headers=HEADERS, timeout=120) as client,
    ):
        for _ in range(30):
            url, started = unseen(photo), cpu_seconds(gateway)
            client.post(PATH, content=body(url, history=history)).raise_for_status()
            ms.append((cpu_seconds(gateway) - started) * 1e3)
            history += [user("And this one?", url), {"role": "assistant", "content": "A lake."}]
    late, early = statistics.mean(ms[25:]), statistics.mean(ms[5:10])
    return [
        Row("Turns 26 to 30 of a photo chat against 6 to 10", late, early, "CPU ms", at_most=3.5)
    ]


if __name__ == "__main__":
    allow_many_sockets()
    rows = [
        first_token(),
        *open_streams(checked=False),
        *open_streams(checked=True),
        *ten_times(),
        *photo_chat(),
    ]
    show("The gateway over instant back ends", rows)
