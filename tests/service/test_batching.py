import asyncio
import threading
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from eta_service.batching import PREPARE_AHEAD, Batcher, Work
from eta_service.errors import ApiError


class Rig:
    """A batcher over a model that writes in capitals, and stands still on "hold"."""

    def __init__(self, budget=100, max_items=200, max_length=1000, prepare=None):
        self.registry = CollectorRegistry()
        self.batcher = Batcher("test", self.registry, max_items=max_items, max_length=max_length)
        self.work = Work(self.run, len, budget, prepare)
        self.batches = []
        self.release = threading.Event()

    def run(self, texts):
        self.batches.append(texts)
        if "hold" in texts:
            assert self.release.wait(10)
        if "bad" in texts:
            raise ValueError("bad")
        return [text.upper() for text in texts if text != "lost"]

    async def start(self, *texts, background=False, work=None):
        call = self.batcher.submit(work or self.work, texts, background=background)
        task = asyncio.create_task(call)
        await asyncio.sleep(0)
        return task

    async def finish(self, *tasks):
        self.release.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, {"guard": "test", **labels})


async def test_calls_that_arrive_meanwhile_fill_batches_up_to_the_budget():
    rig = Rig(budget=4)
    calls = [await rig.start(*texts) for texts in (["hold"], ["a", "bb"], ["c", "dd"], ["eeeee"])]
    assert rig.metric("eta_guard_queue_depth") == 5
    assert await rig.finish(*calls) == [["HOLD"], ["A", "BB"], ["C", "DD"], ["EEEEE"]]
    assert rig.batches == [["hold"], ["a", "bb", "c"], ["dd"], ["eeeee"]]
    assert (
        rig.metric("eta_guard_batch_size_sum") == rig.metric("eta_guard_queue_seconds_count") == 6
    )
    assert rig.metric("eta_guard_inference_seconds_count") == 4


async def test_kinds_of_work_never_share_a_batch_or_a_result():
    rig = Rig()
    doubling = Work(lambda texts: [text * 2 for text in texts], len, 100)
    calls = [await rig.start("hold"), await rig.start("a"), await rig.start("a", work=doubling)]
    assert await rig.finish(*calls) == [["HOLD"], ["A"], ["aa"]]


async def test_identical_items_run_once_whether_waiting_or_running():
    rig = Rig()
    calls = [await rig.start("hold"), await rig.start("a", "a"), await rig.start("a", "hold")]
    assert await rig.finish(*calls) == [["HOLD"], ["A", "A"], ["A", "HOLD"]]
    assert rig.batches == [["hold"], ["a"]]


async def test_an_abandoned_item_drops_out_unless_another_call_wants_it():
    rig = Rig()
    held, gone, stays = await rig.start("hold"), await rig.start("a", "b"), await rig.start("b")
    held.cancel()
    gone.cancel()
    await asyncio.wait([held, gone])
    assert await rig.finish(stays) == [["B"]]
    assert rig.batches == [["hold"], ["b"]]


async def test_background_work_goes_last_unless_a_normal_call_wants_it():
    rig = Rig()
    calls = [await rig.start("hold"), await rig.start("x", "y", background=True)]
    await rig.finish(*calls, await rig.start("a", "y"))
    assert rig.batches == [["hold"], ["a", "y"], ["x"]]


@pytest.mark.parametrize("limit", [{"max_items": 2}, {"max_length": 8}])
async def test_a_full_queue_refuses_at_once_and_drops_background_work_first(limit):
    rig = Rig(**limit)
    held = await rig.start("hold")
    dropped, first = await rig.start("xxxx", background=True), await rig.start("aaaa")
    late = await rig.start("yyyy", background=True)
    second, refused = await rig.start("bbbb"), await rig.start("cccc")
    for call in (dropped, late, refused):  # The model is still held.
        with pytest.raises(ApiError) as error:
            await call
        assert error.value.status == 429
    assert await rig.finish(held, first, second) == [["HOLD"], ["AAAA"], ["BBBB"]]
    assert rig.metric("eta_guard_rejected_total", priority="background") == 2
    assert rig.metric("eta_guard_rejected_total", priority="normal") == 1


@pytest.mark.parametrize("text", ["bad", "lost"])
async def test_an_item_that_raises_or_gets_no_result_fails_alone(text):
    rig = Rig()
    calls = [await rig.start(item) for item in ("hold", "a", text, "b", "c")]
    _, a, failure, b, c = await rig.finish(*calls)
    assert (a, b, c) == (["A"], ["B"], ["C"])
    assert isinstance(failure, ValueError)


async def test_a_failed_batch_frees_its_memory_before_the_retry():
    class Activations:
        pass

    alive = weakref.WeakSet()

    def allocate(texts):
        activations = Activations()
        alive.add(activations)
        if len(texts) > 1:
            raise MemoryError
        return [len(alive)]

    def run(texts):
        try:
            return allocate(texts)
        except MemoryError:
            raise RuntimeError from None

    assert await (await Rig().start("a", "b", "c", work=Work(run, len, 100))) == [1, 1, 1]


async def test_preparing_runs_beside_the_model_but_only_so_far_ahead():
    prepared = []

    def prepare(text):
        prepared.append(threading.current_thread())
        return text

    rig = Rig(budget=4, prepare=prepare)
    calls = [await rig.start("hold"), await rig.start(*map(str, range(2 * PREPARE_AHEAD)))]
    async with asyncio.timeout(10):
        while len(prepared) <= PREPARE_AHEAD:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    assert len(prepared) == PREPARE_AHEAD + 1
    assert threading.current_thread() not in prepared
    assert len((await rig.finish(*calls))[1]) == 2 * PREPARE_AHEAD


texts = st.lists(st.sampled_from(["", "a", "b", "cc", "ddd", "bad", "unreadable"]), max_size=4)


@settings(max_examples=60)
@given(st.lists(st.tuples(texts, st.booleans(), st.booleans()), max_size=12), st.booleans())
def test_any_traffic_ends_with_the_right_answers_and_an_empty_queue(traffic, prepares):
    def prepare(text):
        if text == "unreadable":
            raise ValueError(text)
        return text

    async def play():
        rig = Rig(budget=3, max_items=4, prepare=prepare if prepares else None)
        calls = []
        for items, background, hangs_up in traffic:
            calls.append(await rig.start(*items, background=background))
            if hangs_up:
                calls[-1].cancel()
        outcomes = await asyncio.wait_for(rig.finish(*calls), 10)
        for (items, _, hangs_up), outcome in zip(traffic, outcomes, strict=True):
            if isinstance(outcome, ValueError):
                assert str(outcome) in items
            elif isinstance(outcome, asyncio.CancelledError):
                assert hangs_up
            elif not isinstance(outcome, ApiError):
                assert outcome == [item.upper() for item in items]
        assert rig.batcher.depth == 0
        assert await (await rig.start("z" * 1000)) == ["Z" * 1000]

    asyncio.run(play())


def in_words(rig):
    return Work(rig.run, len, rig.work.budget, prepare=str.split, combine=" ".join)


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("background", [False, True])
async def test_a_short_call_waits_for_one_batch_of_a_long_item(background):
    rig = Rig(budget=4)
    work = in_words(rig)
    long = await rig.start("hold aa bb cc dd", background=background, work=work)
    await until(lambda: rig.batches)
    short = await rig.start("x", work=work)
    await until(lambda: not rig.batcher._preparing)
    assert await rig.finish(long, short) == [["HOLD AA BB CC DD"], ["X"]]
    assert rig.batches == [["hold"], ["x"], ["aa", "bb"], ["cc", "dd"]]


async def test_the_rest_of_a_cancelled_or_failed_item_never_runs():
    rig = Rig(budget=4)
    work = in_words(rig)
    long = await rig.start("hold aa bb", work=work)
    await until(lambda: rig.batches)
    long.cancel()
    _, failure = await rig.finish(long, await rig.start("bad cc dd", work=work))
    assert isinstance(failure, ValueError)
    assert await (await rig.start("x", work=work)) == ["X"]
    assert rig.batches == [["hold"], ["bad"], ["x"]]


async def test_background_work_leaves_most_lanes_free():
    rig = Rig(budget=0)
    rig.batcher = Batcher("lanes", CollectorRegistry(), max_items=9, max_length=99, lanes=4)
    background = await rig.start("hold", "later", background=True)
    assert await (await rig.start("a", "b")) == ["A", "B"]
    assert ["later"] not in rig.batches
    assert await rig.finish(background) == [["HOLD", "LATER"]]
