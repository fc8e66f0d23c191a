"""What both stores promise."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from eta_gateway.store.interface import LARGE_BYTES, charge
from eta_gateway.store.memory import MemoryStore
from eta_gateway.store.valkey import ValkeyStore

SMALL, LARGE = b"s" * 1000, b"L" * (LARGE_BYTES + 1)


@pytest.fixture(params=["memory", pytest.param("valkey", marks=pytest.mark.tools)])
async def open_store(request):
    url = request.param == "valkey" and request.getfixturevalue("valkey").url
    async with AsyncExitStack() as stack:

        async def opened(max_bytes=1 << 20, seconds=3600):
            store = ValkeyStore(url, max_bytes, seconds) if url else MemoryStore(max_bytes, seconds)
            await stack.enter_async_context(store.running())
            return store

        yield opened


async def kept(store, owner, keys):
    values = await store.read(owner, keys, lambda _: None)
    return {key: value for key, value in zip(keys, values, strict=True) if value}


async def flood(store, owner, value, count=60):
    keys = [f"flood{i}" for i in range(count)]
    for key in keys:
        assert await store.write(owner, {key: value}, ())
    return keys


async def test_a_value_is_its_owners_alone(open_store):
    store, sizes = await open_store(), []
    assert await store.write("a", {"x": b"\xff\0", "y": LARGE}, ())
    assert await store.read("a", ["y", "z", "x"], sizes.append) == [LARGE, None, b"\xff\0"]
    assert sizes == [len(LARGE) + 2]
    assert not await kept(store, "b", ["x", "y"])
    assert await store.delete("b", ["x"]) == 0
    assert await store.delete("a", ["x", "z"]) == 1
    assert await kept(store, "a", ["x", "y"]) == {"y": LARGE}


async def test_a_flood_drops_only_its_own_oldest_and_leaves_room(open_store):
    store = await open_store()
    await store.write("quiet", {"photo": LARGE}, ())
    await store.write("loud", {"note": SMALL}, ())
    keys = await flood(store, "loud", LARGE)
    assert list(await kept(store, "loud", keys)) == keys[-7:]
    assert await kept(store, "loud", ["note"])
    assert await store.write("quiet", {"second": LARGE}, ())
    assert await kept(store, "quiet", ["photo"])


async def test_a_value_that_cannot_fit_drops_nothing(open_store):
    store = await open_store()
    await store.write("a", {"x": LARGE}, ())
    assert not await store.write("a", {"y": LARGE * 8}, ())
    assert await kept(store, "a", ["x", "y"]) == {"x": LARGE}


async def test_a_renewed_value_is_the_last_to_go(open_store):
    store = await open_store()
    for key in "abcdefghijkl":
        await store.write("a", {key: LARGE}, ["a", "never written"])
    assert list(await kept(store, "a", list("abcdefghijkl"))) == list("aghijkl")


async def test_an_expired_value_gives_its_room_to_others(open_store):
    store = await open_store(max_bytes=200_000, seconds=0.2)
    assert await store.write("a", {"x": LARGE + SMALL * 30}, ())
    await asyncio.sleep(0.25)
    assert not await kept(store, "a", ["x"])
    assert await store.write("b", {"x": LARGE + SMALL * 30}, ())


async def test_no_order_of_writes_passes_the_bound_or_costs_another_owner_a_value(open_store):
    store, chance, held = await open_store(400_000), random.Random(0), {o: {} for o in "abcd"}
    for step in range(150):
        writer, value = chance.choice("abcd"), b"v" * chance.choice([1, 30_000, 70_000])
        await store.write(writer, {str(step): value}, ())
        held[writer] = await kept(store, writer, [*held[writer], str(step)])
        for owner, values in held.items():
            assert not values or await kept(store, owner, list(values)) == values
        assert sum(charge("", v)[1] for values in held.values() for v in values.values()) < 400_000
    assert all(held.values())
