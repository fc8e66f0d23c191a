"""What loading holds, whose turn it is at the decoders, and what a cache that overflows costs."""

import asyncio
import base64
import io
import random
from unittest.mock import AsyncMock

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks import photos
from eta_gateway.images import loader as loader_module
from eta_gateway.images.decoder import Decoder
from eta_gateway.images.decoder_process import Report
from eta_gateway.images.loader import PictureLoader
from eta_gateway.images.plain import plain_form
from eta_service import images
from eta_service.errors import ApiError
from tests.support.stack import data_url, encoded


@pytest.fixture
async def loader():
    loader = PictureLoader(AsyncMock())
    yield loader
    await loader.close()


async def load(loader, data, owner=None, reserve=lambda size: None):
    return (await loader.load({"image": data_url(data)}, reserve, owner))["image"]


class Scripted:
    """Stands in for both processes. A file is `MEGAPIXELS NAME`; large ones wait for `go`."""

    def __init__(self):
        self.done, self.go = [], asyncio.Semaphore(0)

    async def rewrite(self, kind, data):
        megapixels, name = data.decode().split()
        report = Report(int(megapixels) * 10**6)
        if int(megapixels) > 3:
            if kind == "small":
                return report, b""
            await self.go.acquire()
        self.done.append(name)
        report.media_type = b"image/jpeg"
        return report, bytes(9216)


@pytest.fixture
def decoders(monkeypatch):
    script = Scripted()
    monkeypatch.setattr(Decoder, "rewrite", lambda self, data: script.rewrite(self._kind, data))
    return script


async def queued(loader, *jobs):
    tasks = [asyncio.create_task(load(loader, *job)) for job in jobs]
    for _ in range(100):
        await asyncio.sleep(0)
    return tasks


async def test_other_owners_and_smaller_images_do_not_wait_for_a_queue(loader, decoders):
    flood = [(b"48 flood%d" % index, "a") for index in range(8)]
    tasks = await queued(loader, *flood, (b"48 other", "b"), (b"12 photo", "a"), (b"1 icon", "a"))
    assert decoders.done == ["icon"]
    for _ in tasks:
        decoders.go.release()
    await asyncio.gather(*tasks)
    assert decoders.done[1:5] == ["flood0", "other", "photo", "flood1"]


async def test_work_is_dropped_for_a_client_that_has_gone_and_shared_by_twins(loader, decoders):
    running, waiting, *twins = await queued(loader, [b"48 a"], [b"48 b"], [b"48 c"], [b"48 c"])
    running.cancel()
    waiting.cancel()
    decoders.go.release()
    await asyncio.gather(*twins)
    assert decoders.done == ["c"]


async def test_a_chat_just_past_the_caches_size_misses_only_a_few(decoders, monkeypatch):
    monkeypatch.setattr(loader_module, "CACHE_BYTES", 22 * 10_240)
    loader = PictureLoader(AsyncMock())
    urls = {str(index): data_url(b"1 %d" % index) for index in range(23)}
    for _ in range(21):
        await loader.load(urls, lambda size: None)
    assert 20 <= len(decoders.done) - 23 < 20 * 4


async def test_all_that_a_request_keeps_is_reserved(loader):
    size = 1200, 900
    for file in (photos.with_trailer(size), encoded(photos.scene(size), "WEBP", method=0)):
        reserved = []
        picture = await load(loader, file, reserve=reserved.append)
        added = len(picture.data) + len(picture.data_url) - len(data_url(file))
        assert min(reserved) > 0
        assert added <= sum(reserved) <= max(added, len(file)) + 64


async def test_the_loop_gets_turns_while_a_large_file_is_copied(loader):
    file = photos.upright((64, 48))
    task, turns = asyncio.create_task(load(loader, file + bytes(8 << 20))), 0
    while not task.done():
        await asyncio.sleep(0)
        turns += 1
    assert turns > 16
    noise = encoded(Image.frombytes("L", (1500, 1500), random.Random(0).randbytes(1500 * 1500)))
    picture = await load(loader, noise)
    assert bytes(picture.data_url) == b'"%b"' % data_url(noise).encode()


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
async def test_a_huge_picture_is_shrunk_whole(loader, kind):
    image = Image.new("P", (2000, 9001))
    image.putpalette([255, 0, 0, 0, 0, 255])
    image.paste(1, (0, 8960, 2000, 9001))
    options = {"compress_level": 1, "method": 0}
    shrunk = Image.open(io.BytesIO((await load(loader, encoded(image, kind, **options))).data))
    assert shrunk.size in ((1000, 4501), (1000, 4500))
    assert shrunk.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=8)
    assert shrunk.getpixel((999, 4499)) == pytest.approx((0, 0, 255), abs=8)


async def test_a_file_that_needs_too_much_memory_fails_alone(loader):
    header = bytearray(encoded(Image.new("CMYK", (8, 8)), "JPEG", progressive=True))
    at = header.index(b"\xff\xc2") + 5
    header[at : at + 4] = (8192).to_bytes(2) * 2  # Its coefficients would take 512 MiB.
    with pytest.raises(ApiError, match="within 320 MiB"):
        await load(loader, bytes(header))
    assert await load(loader, photos.turned((64, 48)))


async def test_a_decoder_that_was_killed_or_left_mid_image_is_replaced(loader):
    def decoders():
        return [p for p in psutil.Process().children() if "decoder_process" in str(p.cmdline())]

    before = set(decoders())
    await load(loader, photos.turned((64, 48)))
    [first] = set(decoders()) - before
    first.kill()
    await asyncio.to_thread(first.wait)
    assert await load(loader, photos.turned((80, 48)))
    abandoned = asyncio.create_task(load(loader, photos.turned((96, 48))))
    await asyncio.sleep(0)
    abandoned.cancel()
    picture = await load(loader, photos.turned((112, 48)))
    assert Image.open(io.BytesIO(picture.data)).size == (48, 112)
    await loader.close()
    assert set(decoders()) <= before


SOUND = [photos.with_trailer((32, 24)), encoded(photos.scene((8, 8)))]


@given(st.sampled_from(SOUND), st.floats(0, 1), st.binary(max_size=4), st.integers(0, 4))
def test_a_plain_form_is_its_own_plain_form_whatever_the_damage(file, place, inserted, removed):
    at = int(place**2 * len(file))
    file = file[:at] + inserted + file[at + removed :]
    if form := plain_form(file):
        kept = b"".join(file[start:end] for start, end in form.spans)
        assert plain_form(kept).spans == [(0, len(kept))]


@given(st.binary(max_size=60), st.integers(1, 20), st.booleans())
def test_base64_reads_alike_wherever_its_lines_and_pieces_end(data, width, padded):
    text = base64.b64encode(data).decode().rstrip("" if padded else "=")
    lines = "\r\n".join(text[at : at + width] for at in range(0, len(text), width))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "BASE64_STEP", 8)
        assert images.data_url_bytes(f"data:;base64,{lines}") == data
