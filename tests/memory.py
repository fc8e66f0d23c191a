"""The worst bodies, images, drafts and readers, alone and together, under a memory cap.

`make chaos` runs it. The gateway has its default limits, and a cap that makes an allocation fail.
"""

import asyncio
import json
import resource
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache

import aiohttp
import httpx
import psutil
from aiohttp import web

from benchmarks import photos
from benchmarks.instant import MODEL, answer, envelope, whole
from tests.support.servers import ETA, Process, wait_until
from tests.support.stack import Client, data_url, user

MIB = 1 << 20
BOUND = 1280 * MIB  # docs/operations.md
CAP = 1024 * MIB  # For the gateway's own process. Its image decoders set theirs.
TIMEOUT = 20
PATH = "/v1/chat/completions"
PACE = """
import http.client, select, sys, time
connection, longest = http.client.HTTPConnection(sys.argv[1]), 0
while not select.select([sys.stdin], [], [], 0.01)[0]:
    started = time.perf_counter()
    connection.request("GET", "/healthz")
    connection.getresponse().read()
    longest = max(longest, time.perf_counter() - started)
print(round(longest * 1e3))
"""


def body(*messages, **fields):
    return json.dumps({"model": MODEL, "messages": messages or [user("Hi")]} | fields).encode()


@cache
def padded_photo(megabytes):
    """A JPEG that needs no rewriting: its size is in the scan, where no decoder reaches."""
    photo = photos.upright((64, 48))
    return data_url(photo[:-2] + bytes(megabytes * 750_000) + photo[-2:])


@cache
def heics():
    photo = photos.heic((8064, 6048))
    return [data_url(photo + b"\0\0\0\x09free" + bytes([n])) for n in range(3)]


def loads():
    """For each name, requests to send at once: each a body, and whether its answer is read."""
    many = [{"role": "user", "content": "a"}] * 160_000
    escaped = {"function": {"name": "f", "arguments": r"a\n" * 2_600_000}}
    logprobs = {"n": 16, "logprobs": True, "user": "logprobs"}
    return {
        "52 MB drafts": [(body(**logprobs), True)] * 8,
        "52 MB streamed drafts": [(body(**logprobs, stream=True), True)] * 8,
        "22 MB answers that nobody reads": [(body(user("Hi", padded_photo(0)), user="long"), False)]
        * 30,
        "30 MB chats and 48-megapixel HEICs": [
            *[(body(user("Hi", padded_photo(30))), True)] * 8,
            *((body(user("Hi", heic)), True) for heic in heics()),
        ],
        "160,000 messages": [(json.dumps({"model": MODEL, "messages": many}).encode(), True)] * 8,
        "Escaped arguments": [(body({"role": "tool", "tool_calls": [escaped]}), True)] * 4,
        "16 searches of a 30 MB chat": [
            (body(user("Hi", padded_photo(30)), user("Hi"), n=16, user="unsafe"), True)
        ]
        * 4,
        "Wide text": [(body(user("a" * 7_900_000 + "\U0001f600")), True)] * 30,
    }


def backends_app():
    """All three back ends. A request's `user` picks the draft."""
    top = [{"token": " word", "logprob": -1.2345678, "bytes": [32, 119, 111, 114, 100]}] * 20
    entry = top[0] | {"top_logprobs": top}

    @cache
    def large(kind, streamed):
        if kind == "long":
            return whole([" word" * 4_400_000], 1).body
        if not streamed:
            return whole([" word" * 2000] * 16, 1, logprobs={"content": [entry] * 2000}).body
        deltas = ({"delta": {"content": " word"}, "logprobs": {"content": [entry]}},) * 2000
        choices = (
            {"index": i} | c
            for c in (*deltas, {"delta": {}, "finish_reason": "stop"})
            for i in range(16)
        )
        events = (json.dumps(envelope("chat.completion.chunk", [choice])) for choice in choices)
        return "".join(f"data: {event}\n\n" for event in (*events, "[DONE]")).encode()

    async def completions(request):
        end = b""
        async for piece in request.content.iter_any():
            end = (end + piece)[-1000:]
        if b"continue_final_message" in end:
            await asyncio.sleep(1)
            return whole([" No."] * 5, 5)
        for kind in ("logprobs", "long"):
            if f'"user":"{kind}"'.encode() in end:
                return web.Response(body=large(kind, b'"stream":true' in end))
        await asyncio.sleep(2)  # So that requests overlap.
        return whole(["BAD"] * 16 if b'"user":"unsafe"' in end else ["Fine."], 1)

    async def image(request):
        await request.release()
        if request.match_info["guard"] == "hanging":
            await asyncio.sleep(60)
        return answer({"score": 0.1, "threshold": 0.16, "model": "clip", "embedding": "A"})

    async def reward(request):
        texts = (await request.json())["responses"]
        scores = [0.01 if text == "BAD" else 0.1 for text in texts]
        return answer({"scores": scores, "threshold": 0.06, "model": "reward"})

    async def anything_else(_):
        return answer({"data": [{"id": MODEL}]})

    app = web.Application(client_max_size=8 * MIB)
    app.router.add_post(PATH, completions)
    app.router.add_post("/{guard}/v1/image", image)
    app.router.add_post("/v1/reward", reward)
    app.router.add_get("/{path:.*}", anything_else)
    return app


async def send(gateway, requests, rounds):
    """The statuses, and the peak of the resident memory of the gateway and its decoders."""
    process, peak, statuses = psutil.Process(gateway.popen.pid), 0, Counter()

    async def watch():
        nonlocal peak
        while True:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
            await asyncio.sleep(0.02)

    async def client(session, data, reads):
        for _ in range(rounds if reads else 1):
            try:
                async with session.post(gateway.url + PATH, data=aiohttp.BytesPayload(data)) as got:
                    if not reads and got.status == 200:
                        await asyncio.sleep(TIMEOUT + 3)
                    async for _ in got.content.iter_any():
                        pass
                    statuses[got.status if reads or got.status != 200 else "left open"] += 1
            except aiohttp.ClientError:
                statuses["closed"] += 1

    watching = asyncio.create_task(watch())
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session, *request) for request in requests))
    watching.cancel()
    return statuses, peak


def fill_store(gateway):
    def store(_):
        image = {"type": "input_image", "image_url": padded_photo(4)}
        request = {"model": MODEL, "input": [{"role": "user", "content": [image]}]}
        return httpx.post(f"{gateway.url}/v1/responses", json=request, timeout=60, verify=False)

    with ThreadPoolExecutor(16) as pool:
        assert sum(response.json()["store"] for response in pool.map(store, range(32))) > 16


def measure(backends, requests, rounds=1, stored=False, clip="working", **settings):
    env = {f"ETA_{name.upper()}": str(value) for name, value in settings.items()} | {
        "ETA_WORKER_URL": f"{backends}/v1",
        "ETA_CLIP_URL": f"{backends}/{clip}",
        "ETA_REWARD_URL": backends,
        "ETA_WORKER_PROBE": "false",
        "ETA_REQUEST_TIMEOUT": str(TIMEOUT),
    }
    with ExitStack() as stack:
        gateway = stack.enter_context(Process(ETA, "gateway", env=env)).wait_ready()
        psutil.Process(gateway.popen.pid).rlimit(resource.RLIMIT_DATA, (CAP, CAP))
        if stored:
            fill_store(gateway)
        command = [sys.executable, "-c", PACE, gateway.url.removeprefix("http://")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        pacer = stack.enter_context(subprocess.Popen(command, **pipes))
        statuses, peak = asyncio.run(send(gateway, requests, rounds))
        longest_wait = int(pacer.communicate(b"\n")[0])

        wait_until(lambda: Client(gateway.url).metric("eta_requests_in_flight") == 0)
        found = {"answers": statuses, "peak MiB": peak // MIB, "longest /healthz ms": longest_wait}
        assert peak <= BOUND, found
        assert statuses.keys() <= {200, 429, 504, "closed"}, found
        assert statuses[200] or not any(reads for _, reads in requests), found
        assert '"level":"ERROR"' not in gateway.output, gateway.output[-3000:]
        return found


def run(only=""):
    each = loads()
    everything = [request for requests in each.values() for request in requests]
    shadowed = [(body(user("Hi", padded_photo(24))), True)] * 4
    shadow = {"shadow": True, "clip": "hanging", "guard_timeout": 60}
    cases = {name: (requests, {}) for name, requests in each.items()} | {
        "Shadow mode, 24 MB bodies and a hanging guard": (shadowed, shadow | {"rounds": 8}),
        "All at once, with a full store": (everything, {"rounds": 2, "stored": True}),
        "All at once in shadow mode": (everything + shadowed, shadow | {"rounds": 2}),
    }
    with Process(sys.executable, "-m", "tests.memory") as backends:
        for name, (requests, options) in cases.items():
            if only in name:
                found = measure(backends.wait_ready().url, requests, **options)
                print(f"{name}: {json.dumps(found)}", flush=True)


if __name__ == "__main__":
    if "--port" in sys.argv:
        web.run_app(
            backends_app(),
            host="127.0.0.1",
            port=int(sys.argv[-1]),
            access_log=None,
            shutdown_timeout=1,
        )
    else:
        run(*sys.argv[1:])
