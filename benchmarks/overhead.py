"""The gateway's CPU for each request, against NeMo Guardrails' IORails engine and LiteLLM.

The peers run a guard inside their own process. The gateway calls its guards over HTTP.
Name tables, such as `protocols`, to run only those.
"""

import sys
import time
from functools import partial

import aiohttp
import httpx
import msgspec
import uvloop

from benchmarks import peers, photos
from benchmarks.report import Row, medians, show
from benchmarks.traffic import (
    HEADERS,
    PATH,
    body,
    cpu_ms_per_request,
    instant_backends,
    jpeg,
    our_gateway,
    unseen,
)
from tests.support.dialect import as_responses_request
from tests.support.stack import Client

REPEATS = 5


def against_peers(backends: str) -> None:
    photo, thumbnail = jpeg(200), jpeg(2)
    cases = {
        "Text": (body, 0.75),
        "200 KB image": (lambda: body(unseen(photo)), 0.5),
        "200-chunk stream, checked": (lambda: body(tokens=200, stream=True), 0.5),
        "200-chunk stream, clear image": (
            lambda: body(unseen(thumbnail), tokens=200, stream=True),
            0.5,
        ),
    }
    rows = []
    with (
        our_gateway(backends) as ours,
        peers.nemo(backends) as nemo,
        peers.litellm(backends) as lite,
    ):
        servers = {"ours": ours, "NeMo": nemo, "LiteLLM": lite}
        for case, (make_body, target) in cases.items():
            samplers = {
                name: partial(cpu_ms_per_request, server, make_body, b" word")
                for name, server in servers.items()
            }
            ms = medians(samplers, REPEATS)
            for peer, limit in (("NeMo", target), ("LiteLLM", 0.1)):
                rows.append(Row(f"{case}: {peer}", ms["ours"], ms[peer], "CPU ms", at_most=limit))
    show("CPU for each request, one at a time", rows)


def protocols(backends: str) -> None:
    """Each response goes into the default store."""
    photo, thumbnail = jpeg(200), jpeg(2)
    cases = {
        "Text": body,
        "200 KB image": lambda: body(unseen(photo)),
        "200-chunk stream, checked": lambda: body(tokens=200, stream=True),
        "200-chunk stream, clear image": lambda: body(unseen(thumbnail), tokens=200, stream=True),
    }

    def as_response(chat_body) -> bytes:
        return msgspec.json.encode(as_responses_request(msgspec.json.decode(chat_body())))

    rows = []
    with our_gateway(backends) as ours:
        cpu_ms = partial(cpu_ms_per_request, ours)
        for case, chat in cases.items():
            samplers = {
                "responses": partial(cpu_ms, partial(as_response, chat), b" word", "/v1/responses"),
                "chat": partial(cpu_ms, chat, b" word"),
            }
            rows.append(Row(case, *medians(samplers, REPEATS).values(), "CPU ms", at_most=1.5))
        assert not Client(ours.url).metric("eta_responses_not_stored_total")
    show("A response against the same chat completion", rows)


def phone_photos(backends: str) -> None:
    size = photos.THREE_MEGAPIXELS
    cases = {
        "Upright": (photos.upright(size), None),
        "With a gain map and a trailer": (photos.with_trailer(size), 3),
        "Turned": (photos.turned(size), None),
        "HEIC": (photos.heic(size), None),
    }
    with our_gateway(backends) as ours:

        def cpu_ms(file: bytes) -> float:
            return cpu_ms_per_request(ours, lambda: body(unseen(file)), b" word")

        ms = medians({case: partial(cpu_ms, file) for case, (file, _) in cases.items()}, 3)
    rows = [
        Row(f"{case}, {len(file) / 1e6:.2f} MB", ms[case], ms["Upright"], "CPU ms", at_most=limit)
        for case, (file, limit) in cases.items()
    ]
    show("A new photo of 3 megapixels, against an upright JPEG", rows)


def http_clients(backends: str) -> None:
    """Why the gateway calls its back ends with aiohttp."""
    calls, request = 500, body()

    async def with_aiohttp() -> None:
        async with aiohttp.ClientSession(headers=HEADERS) as session:
            for _ in range(calls):
                async with session.post(backends + PATH, data=request) as response:
                    await response.read()

    async def with_httpx() -> None:
        async with httpx.AsyncClient(headers=HEADERS, verify=False) as client:
            for _ in range(calls):
                await client.post(backends + PATH, content=request)

    def cpu_ms(client) -> float:
        started = time.process_time()
        uvloop.run(client())
        return (time.process_time() - started) / calls * 1e3

    ms = medians({c.__name__: partial(cpu_ms, c) for c in (with_aiohttp, with_httpx)}, REPEATS)
    show("One call to a back end", [Row("aiohttp against httpx", *ms.values(), "CPU ms")])


if __name__ == "__main__":
    tables = {t.__name__: t for t in (against_peers, protocols, phone_photos, http_clients)}
    with instant_backends() as url:
        for name in sys.argv[1:] or tables:
            tables[name](url)
