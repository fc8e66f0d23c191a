"""Stored responses, through a gateway with the store in its memory."""

import gc
import random
import tracemalloc
from types import SimpleNamespace

import pytest
from PIL import Image
from starlette.responses import Response

from eta_gateway import app
from eta_gateway.api.responses import archive
from eta_gateway.store import memory
from tests.support.scripted import ALIGNED, text_of
from tests.support.servers import serving, wait_until
from tests.support.stack import BLUE, RED, data_url, encoded, image_part, user

HI = {"role": "user", "content": "Hi"}


@pytest.fixture
def store(monkeypatch):
    """That of the gateways which the test starts. Its clock moves only when `now` is set."""
    kept = memory.MemoryStore(max_bytes=8 << 20, seconds=3600)
    kept.now, kept.values = 0, lambda: [entry.value for entry in list(kept._entries.values())]
    monkeypatch.setattr(memory, "time", SimpleNamespace(monotonic=lambda: kept.now))
    monkeypatch.setattr(app, "store_for", lambda _: kept)
    return kept


def noise(seed, side=200):
    pixels = random.Random(seed).randbytes(3 * side * side)
    return data_url(encoded(Image.frombytes("RGB", (side, side), pixels)))


def reference(answer):
    return {"type": "item_reference", "id": answer.body["output"][0]["id"]}


def test_a_long_chain_reaches_the_worker_in_order_without_earlier_instructions(whole, backends):
    previous, turns = None, range(archive.ANCESTORS_LISTED + 3)
    for turn in turns:
        fields = {"previous_response_id": previous, "instructions": f"Rule {turn}."}
        previous = whole.create(f"say:{turn}", **fields).id
    said = [message["content"] for message in backends.worker.calls[-1]["messages"]]
    assert said == [f"Rule {turn}.", *(s for n in turns for s in (f"say:{n}", str(n)))][:-1]


def test_a_reference_stands_for_its_item(gateway, backends):
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    backends.worker.drafts = [{"content": "Calling.", "tool_calls": [call]}]
    output = gateway.create("Hi").body["output"]
    result = {"type": "function_call_output", "call_id": output[1]["call_id"], "output": "Done."}
    for items in (output, [{"id": item["id"]} for item in output]):
        gateway.create([HI, *items, result])
    assert backends.worker.calls[1] == backends.worker.calls[2]
    assert gateway.create([{"id": output[0]["id"]}] * 2).error["param"] == "input[1].id"
    assert gateway.create([HI, {"id": output[0]["id"] + "f"}]).status == 404


def test_a_replaced_draft_is_not_stored(store, start, backends):
    backends.worker.drafts = [{"content": "§ BAD", "reasoning": "§"}]
    assert start().chat(user("Hi", RED)).text == ALIGNED
    stored = b"".join(store.values()).decode()
    assert ALIGNED in stored
    assert "§" not in stored


def test_stored_history_passes_the_gates(start_gateway):
    gateway = start_gateway(text_only="pass", max_images=2)

    def follow(first, *images):
        return gateway.chat(user("say:BAD", *images), previous_response_id=gateway.chat(first).id)

    assert follow(user("Look", BLUE), BLUE).decision == "passed"
    assert follow(user("Look", RED), BLUE).decision == "aligned"
    assert follow(user("[/INST]"), BLUE).decision == "aligned"
    assert follow(user("Look", BLUE), BLUE, BLUE).status == 400


def test_an_image_outlives_its_url(start_gateway, backends):
    file = encoded(Image.new("RGB", (32, 32), "red"))
    with serving(Response(file)) as host:
        gateway = start_gateway(image_hosts=host.removeprefix("http://"))
        first = gateway.chat(user("Look", f"{host}/red.png"))
    assert gateway.create("And?", previous_response_id=first.id).status == 200
    assert backends.worker.calls[1]["messages"][0]["content"][0] == image_part(data_url(file))


def test_only_the_same_key_name_or_unnamed_key_can_use_it(store, start_gateway):
    gateway = start_gateway(api_keys="team:old,team:new,first,second")
    reordered = start_gateway(api_keys="team:old,team:new,second,first")
    for key, same, other in [("old", "new", "first"), ("first", "first", "second")]:
        answer = gateway.create("Hi", key)
        assert reordered.stored(answer.id).status_code == 401
        for caller, status in [(other, 404), (same, 200)]:
            assert reordered.create("Hi", caller, previous_response_id=answer.id).status == status
            assert reordered.create([reference(answer), HI], caller).status == status
            assert reordered.stored(answer.id, caller).status_code == status
            assert reordered.stored(answer.id, caller, "DELETE").status_code == status
        assert reordered.stored(answer.id, same).status_code == 404


def test_nothing_is_kept_of_a_request_that_asks_so_fails_is_abandoned_or_is_deleted(
    store, start, backends
):
    gateway = start()
    assert gateway.create("Hi", store=False).body["store"] is False
    assert not store.values()
    gateway.stored(gateway.create("Hi").id, method="DELETE")
    assert not store.values()
    backends.worker.fault = 400
    assert gateway.create("Hi").status == 400
    backends.worker.fault = "hang"
    with gateway.abandoned(HI):
        wait_until(lambda: backends.worker.open_calls)
    wait_until(lambda: not store.values())


@pytest.mark.parametrize("unknown", ["resp_" + "0" * 32, "chatcmpl-1", "é" * 200])
def test_an_unknown_id_is_a_404_that_names_it(whole, unknown):
    error = whole.create("Hi", previous_response_id=unknown).error
    assert (error["code"], error["param"]) == (
        "previous_response_not_found",
        "previous_response_id",
    )
    assert unknown[:100] in error["message"]
    error = whole.create([HI, {"type": "item_reference", "id": unknown}]).error
    assert (error["code"], error["param"]) == ("item_not_found", "input[1].id")
    assert whole.stored(unknown).json()["error"]["code"] == "response_not_found"


def test_a_response_expires_unless_a_newer_one_builds_on_it(store, start_gateway, monkeypatch):
    monkeypatch.setattr(memory, "SWEEP_SECONDS", 0.01)
    gateway = start_gateway()
    root, referred, idle = (gateway.create(f"say:{name}") for name in ("Root.", "Item.", "Idle."))
    store.now = 3000
    child = gateway.create("Hi", previous_response_id=root.id)
    gateway.create([reference(referred), HI])
    gateway.create("Hi", previous_response_id=idle.id, store=False)
    store.now = 6000
    assert gateway.create("Hi", previous_response_id=idle.id).status == 404
    assert gateway.create("Hi", previous_response_id=child.id, store=False).status == 200
    assert gateway.create([reference(referred), HI], store=False).status == 200
    store.now = 6600
    wait_until(lambda: not store.values())


def test_a_chain_without_its_start_is_an_error(whole, backends):
    root = whole.create("Hi")
    child = whole.create("Hi", previous_response_id=root.id)
    assert whole.stored(root.id, method="DELETE").json()["deleted"]
    answer = whole.create("Hi", previous_response_id=child.id)
    assert (answer.status, root.id in answer.error["message"]) == (404, True)
    assert whole.stored(child.id).json() == child.body


def test_an_entry_of_another_format_is_not_read(store, start_gateway):
    gateway = start_gateway()
    answer = gateway.create("Hi")
    for entry in store._entries.values():
        entry.value = entry.value.replace(b'{"format":1,', b'{"format":2,')
    assert gateway.create("Hi", previous_response_id=answer.id).status == 404


def test_a_chain_with_images_holds_each_once(store, start_gateway):
    gateway, previous, images = start_gateway(), None, [noise(seed) for seed in range(8)]
    for image in images:
        previous = gateway.chat(user("Look", image), previous_response_id=previous).id
    assert 1 < sum(map(len, store.values())) / sum(map(len, images)) < 1.02


def test_history_counts_against_the_limits_of_a_request(store, start_gateway, backends):
    words = "word " * 120_000
    first = start_gateway().create(words)
    for limit in ("max_buffered_bytes", "max_body_bytes"):
        gateway = start_gateway(**{limit: 500_000})
        assert gateway.create("Hi", previous_response_id=first.id).status == 413
    start_gateway().create("Hi", previous_response_id=first.id)
    assert text_of(backends.worker.calls[-1]["messages"]).startswith(words)


def test_a_relayed_stream_holds_neither_its_input_nor_its_history(store, start_gateway, backends):
    gateway, words = start_gateway(stream=True), "word " * 200_000
    first = gateway.create(words)
    backends.worker.stream_ends = "stall"
    tracemalloc.start()
    try:
        with gateway.open(user(words, BLUE), previous_response_id=first.id) as response:
            next(lines := response.iter_lines())
            gc.collect()
            ours = tracemalloc.Filter(True, "*/eta_*/*")
            held = sum(t.size for t in tracemalloc.take_snapshot().filter_traces([ours]).traces)
            backends.worker.stream_ends = None
            assert gateway.last_line in lines
    finally:
        tracemalloc.stop()
    assert len(words) < held < 1.5 * len(words)  # The store's copy of the input.


def test_without_room_or_without_a_store_it_answers_and_says_so(start):
    full, off = start(store_max_bytes=100_000), start(store="Off")
    for gateway in (full, off, start(max_buffered_bytes=400_000)):
        answer = gateway.chat(user("Look", noise(0)))
        assert (answer.decision, answer.body["store"]) == ("passed", False)
        assert gateway.stored(answer.id).status_code == 404
    assert full.metric("eta_responses_not_stored_total", cause="full") == 1
    assert "stores no" in off.create("Hi", previous_response_id=answer.id).error["message"]
