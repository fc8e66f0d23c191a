"""Requests for the gateway's benchmarks, and the CPU that a server spends on them."""

import io
import itertools
import random
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx
import msgspec
import psutil
from PIL import Image

from benchmarks.instant import MODEL
from tests.support.servers import ETA, Process
from tests.support.stack import data_url, user

PATH = "/v1/chat/completions"
KEY = f"sk-{secrets.token_hex(32)}"
HEADERS = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}

_serial = itertools.count()


def jpeg(kilobytes: int) -> bytes:
    """Noise, which takes about 0.6 bytes a pixel."""
    side = round((kilobytes * 1000 / 0.6) ** 0.5)
    noise = Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side))
    noise.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def unseen(photo: bytes) -> str:
    """The photo with a comment of its own, so that no cache has met it."""
    if not photo.startswith(b"\xff\xd8"):  # A HEIC, which may end in a box of free space.
        return data_url(photo + b"\0\0\0\x10free" + next(_serial).to_bytes(8))
    comment = b"\xff\xfe\x00\x0a" + next(_serial).to_bytes(8)
    return data_url(photo[:2] + comment + photo[2:], "data:image/jpeg;base64,")


def body(*images: str, tokens: int = 50, history: list[dict] | None = None, **fields) -> bytes:
    question = "What is the tallest mountain, and how was it measured?"
    last = user(question, *images) if images else {"role": "user", "content": question}
    request = {"model": MODEL, "messages": [*(history or []), last], "max_tokens": tokens}
    return msgspec.json.encode(request | fields)


@contextmanager
def instant_backends(**seconds: float) -> Iterator[str]:
    options = [f"--{stage}-seconds={value}" for stage, value in seconds.items()]
    with Process(sys.executable, "-m", "benchmarks.instant", *options) as process:
        yield process.wait_ready().url


@contextmanager
def our_gateway(backends: str) -> Iterator[Process]:
    """Default settings, with a key, its log and its background scoring on."""
    urls = {
        "ETA_CLIP_URL": backends,
        "ETA_REWARD_URL": backends,
        "ETA_WORKER_URL": f"{backends}/v1",
    }
    with Process(
        ETA, "gateway", env=urls | {"ETA_WORKER_PROBE": "false", "ETA_API_KEYS": KEY}
    ) as process:
        yield process.wait_ready()


def cpu_seconds(server: Process) -> float:
    """With the processes that decode its images, ended ones too."""
    process = psutil.Process(server.popen.pid)
    times = [each.cpu_times() for each in (process, *process.children())]
    return sum(t.user + t.system + t.children_user + t.children_system for t in times)


def cpu_ms_per_request(
    server: Process, make_body: Callable[[], bytes], expect: bytes, path: str = PATH
) -> float:
    """One request at a time, until the kernel's 10 ms ticks no longer matter."""
    with httpx.Client(base_url=server.url, headers=HEADERS, timeout=120) as client:
        started, requests = cpu_seconds(server), 0
        while (spent := cpu_seconds(server) - started) < 0.5:
            response = client.post(path, content=make_body())
            assert response.is_success and expect in response.content, response.text[:1000]
            requests += 1
    return spent / requests * 1e3
