"""The image loader under the heaviest legal images: its memory, its stalls, and a thumbnail's wait.

Memory is that of this process and its decoders, less the files and what requests have reserved.
"""

import asyncio
import random
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from statistics import median
from unittest.mock import AsyncMock

import psutil
import uvloop
from PIL import Image

from benchmarks import photos
from benchmarks.report import Row, show
from benchmarks.traffic import unseen
from eta_gateway.images.loader import PictureLoader
from tests.support.stack import data_url, encoded

LARGEST = 8192, 8192
FILE_BYTES = 37_000_000  # As base64, the most that the default body limit lets through.
ROUNDS = 3


def heavy_files() -> list[bytes]:
    noise = Image.frombytes("RGB", (8192, 1400), random.Random(0).randbytes(8192 * 1400 * 3))
    transparent = Image.new("RGBA", LARGEST)
    transparent.paste(noise.crop((0, 0, 8192, 1100)))
    files = [
        photos.heic((8064, 6048)),
        photos.turned(LARGEST),
        encoded(photos.scene(LARGEST), "WEBP", method=0),
        encoded(transparent, compress_level=1),
        encoded(noise, compress_level=0),
    ]
    assert max(map(len, files)) < FILE_BYTES
    return files


def resident_bytes() -> int:
    """Pages that the decoders share with this process, such as Python's code, count once."""
    total = (me := psutil.Process()).memory_info().rss
    for child in me.children():
        with suppress(psutil.Error):
            memory = child.memory_info()
            total += memory.rss - memory.shared
    return total


async def measure(
    heavy: list[list[str]], photo: bytes, middling: bytes, thumbnail: bytes
) -> list[Row]:
    loader, waits = PictureLoader(AsyncMock()), []
    reserved = peak = stall = busy = 0
    idle = resident_bytes()

    async def load(url: str, in_body: int = 0) -> None:
        nonlocal reserved
        sizes = [in_body]

        def reserve(size: int) -> None:
            nonlocal reserved
            sizes.append(size)
            reserved += size

        reserved += in_body
        await loader.load({"image": url}, reserve)
        reserved -= sum(sizes)

    async def send(urls: list[str]) -> None:
        for url in urls:
            await load(url)

    async def send_small() -> None:
        while True:
            await load(url := unseen(middling), len(url))
            started = time.perf_counter()
            await load(unseen(thumbnail))
            waits.append(time.perf_counter() - started)

    async def watch() -> None:
        nonlocal peak, stall, busy
        while True:
            peak = max(peak, resident_bytes() - idle - reserved)
            started = time.perf_counter()
            spent = time.thread_time()
            await asyncio.sleep(0.002)
            stall = max(stall, time.perf_counter() - started)
            busy = max(busy, time.thread_time() - spent)

    for _ in range(30):  # Fills the cache.
        await load(unseen(photo))
    others = [asyncio.create_task(watch()), asyncio.create_task(send_small())]
    await asyncio.gather(*map(send, heavy))
    for task in others:
        task.cancel()
    await loader.close()
    return [
        Row("Peak memory, against its limit", peak / 1e6, 450, "MB", at_most=1),
        Row("Longest stall of the event loop, against its limit", stall * 1e3, 50, "ms", at_most=1),
        Row("The same in the loop's own CPU time", busy * 1e3, 50, "CPU ms", at_most=1),
        Row("A thumbnail's median wait, against a second", median(waits) * 1e3, 1000, "ms"),
    ]


if __name__ == "__main__":
    with ProcessPoolExecutor(1) as pool:  # Or the loader would reuse the memory that this frees.
        files = pool.submit(heavy_files).result()
        sizes = photos.TWELVE_MEGAPIXELS, photos.THREE_MEGAPIXELS, (320, 240)
        ordinary = list(pool.map(photos.turned, sizes))
    # A trailing box, which every format ignores, makes each file new to the cache.
    boxes = [b"\0\0\0\x09free%c" % index for index in range(ROUNDS)]
    urls = [[data_url(file + box) for box in boxes] for file in files]
    show("The image loader", uvloop.run(measure(urls, *ordinary)))
