import asyncio
import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import ClientDisconnect, Request

from eta_service import http
from eta_service.errors import ApiError
from eta_service.http import cancel_on_disconnect, decode_json, read_body

MIB = 1 << 20


def request(body, encoding=None, piece=1 << 16):
    starts = iter(range(0, len(body) + 1, piece))

    async def receive():
        end = next(starts) + piece
        part = body[end - piece : end]
        return {"type": "http.request", "body": part, "more_body": end <= len(body)}

    headers = [(b"content-encoding", encoding.encode())] if encoding else []
    return Request({"type": "http", "headers": headers}, receive)


async def refusal(*arguments):
    with pytest.raises(ApiError) as caught:
        await read_body(*arguments)
    return caught.value.status, caught.value.message


@given(st.lists(st.binary(), min_size=1, max_size=3), st.integers(1, 5000), st.integers(1, 200))
def test_gzip_is_decoded_however_it_arrives(members, repeats, piece):
    members, sizes = [member * repeats for member in members], []
    sent = request(b"".join(map(gzip.compress, members)), "GZip", piece)
    assert asyncio.run(read_body(sent, 64 * MIB, sizes.append)) == b"".join(members)
    assert sum(sizes) == sum(map(len, members))


async def test_a_gzip_bomb_is_refused_at_the_limit_while_other_tasks_run():
    sizes, turns = [], 0
    bomb = request(gzip.compress(bytes(32 * MIB)), "gzip")
    reading = asyncio.create_task(refusal(bomb, 4 * MIB, sizes.append))
    while not reading.done():
        turns += 1
        await asyncio.sleep(0)
    assert reading.result()[0] == 413
    assert sum(sizes) == 4 * MIB
    assert turns >= 4 * MIB / http.GUNZIP_STEP_BYTES


@pytest.mark.parametrize(
    ("body", "encoding", "status", "named"),
    [
        (b"{}", "gzip", 400, "not the gzip"),
        (gzip.compress(b"{}")[:-1], "gzip", 400, "ends early"),
        (gzip.compress(b"{}") + b"junk", "gzip", 400, "not the gzip"),
        (gzip.compress(b"") * 2000, "gzip", 400, "members"),
        (gzip.compress(b"")[:10] + b"\0\0\0\xff\xff" * MIB, "gzip", 413, "limit"),
        (b"{}", "br", 415, "'br'"),
        (b"{}", "gzip, zstd", 415, "zstd"),
    ],
    ids=range(7),
)
async def test_a_body_that_cannot_be_decoded_is_refused_by_cause(body, encoding, status, named):
    got, message = await refusal(request(body, encoding), MIB)
    assert got == status
    assert named in message


async def test_a_body_is_held_once():
    sent = request(bytes(16 * MIB))
    tracemalloc.start()
    body = await read_body(sent, 16 * MIB)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.25 * len(body)


texts = st.lists(st.sampled_from(["\ud83d", "\ude00", "\udbff", "\\", "ud83d", '"', "\n", "é"]))


@given(texts.map("".join), st.booleans())
def test_half_an_emoji_becomes_the_replacement_character(text, capitals):
    body = json.dumps({text: [text]})
    body = body.replace(r"\ude00", r"\uDE00") if capitals else body
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert decode_json(body.encode(), dict) == {mended: [mended]}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (rb'["\ud83d", 1]', "Expected `str`"),
        (rb'["\ud83d", ]', "trailing comma"),
        (b'["\\', "truncated"),
        (b'["%b"]' % (rb"\ud83d" * (http.MAX_ESCAPES_TO_MEND + 2)), "surrogate"),
    ],
    ids=range(4),
)
def test_what_mending_leaves_wrong_is_named(body, named):
    with pytest.raises(ApiError, match=named):
        decode_json(body, list[str])


@pytest.mark.parametrize(
    ("events", "ending"),
    [
        ({"disconnect"}, ClientDisconnect),
        ({"timeout"}, TimeoutError),
        ({"disconnect", "timeout"}, ClientDisconnect),
        ({"cancel"}, asyncio.CancelledError),
        ({"disconnect", "cancel"}, asyncio.CancelledError),
    ],
)
async def test_a_block_ends_by_its_cause(events, ending):
    async def receive():
        await asyncio.sleep(0 if "disconnect" in events else 60)
        return {"type": "http.disconnect"}

    async def block():
        async with cancel_on_disconnect(receive, 0 if "timeout" in events else None):
            try:
                await asyncio.sleep(60)
            finally:
                for _ in range(3):  # Cleaning up takes long enough for a second cause to arrive.
                    await asyncio.sleep(0)

    task = asyncio.create_task(block())
    await asyncio.sleep(0)
    if "cancel" in events:
        task.cancel()
    with pytest.raises(ending):
        await task
    assert task.cancelling() == ("cancel" in events)
