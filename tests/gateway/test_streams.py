"""A stream gives the same texts as a whole response, however its bytes are cut."""

import asyncio
import json
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.responses import StreamingResponse

from eta_gateway.method import escapes
from eta_gateway.method.draft import Choice
from tests.support.scripted import ALIGNED, deltas, envelope
from tests.support.stack import BLUE, RED, gateway_over, user

TEXT = st.lists(
    st.sampled_from(["BAD", "é", "😀", "\n\n", "data: [DONE]", "\u2028", '"', "\\", " a"])
)
TEXT = TEXT.map("".join)
CALL = st.builds(
    lambda text: {"id": "c", "function": {"arguments": json.dumps([text]), "name": "f"}}, TEXT
)
MESSAGE = st.fixed_dictionaries(
    {"content": TEXT}, optional={"reasoning": TEXT, "tool_calls": st.lists(CALL, max_size=12)}
)


@given(MESSAGE)
def test_deltas_and_the_whole_message_give_the_same_texts(message):
    whole, streamed = Choice(), Choice()
    whole.add(message)
    for delta in deltas(message):
        streamed.add(delta)
    assert streamed.texts() == whole.texts()


@given(st.text() | TEXT, st.integers(1, 20))
def test_escapes_decode_as_a_json_parser_decodes_them(text, slice_chars):
    with mock.patch.object(escapes, "SLICE_CHARS", slice_chars):
        assert escapes.decode_json_escapes(json.dumps(text)) == f'"{text}"'


def test_what_is_no_escape_stays_as_it_is():
    assert escapes.decode_json_escapes(r"\q \u00 \ud83d\n" + "\\") == "\\q \\u00 \ufffd\n\\"


@pytest.fixture(scope="module")
def streaming(running_backends):
    running_backends.reset()
    with gateway_over(running_backends, stream=True) as gateway:
        yield gateway


@settings(max_examples=60)
@given(st.lists(TEXT, min_size=1, max_size=3), st.sampled_from([RED, BLUE]), st.randoms())
def test_interleaved_choices_survive_any_cut_of_the_bytes(
    streaming, running_backends, texts, image, random
):
    queues = [
        [{"index": i, "delta": delta, "finish_reason": None} for delta in deltas({"content": text})]
        + [{"index": i, "delta": {}, "finish_reason": "stop"}]
        for i, text in enumerate(texts)
    ]
    events = []
    while waiting := [queue for queue in queues if queue]:
        choices = [
            queue.pop(0) for queue in random.sample(waiting, random.randint(1, len(waiting)))
        ]
        events.append(json.dumps(envelope("chat.completion.chunk", choices), ensure_ascii=False))
    end = random.choice(["\n\n", "\r\n\r\n", "\n\n: ping\n\n"])
    wire = "".join(f"data: {event}{end}" for event in [*events, "[DONE]"]).encode()
    cuts = [0, *sorted(random.randrange(len(wire)) for _ in range(6)), len(wire)]

    async def play():
        for start, stop in pairwise(cuts):
            yield wire[start:stop]
            await asyncio.sleep(0.001)

    class Once(StreamingResponse):
        async def __call__(self, *arguments):
            running_backends.worker.fault = None  # The search that may follow is answered as usual.
            await super().__call__(*arguments)

    running_backends.worker.fault = Once(play())
    answer = streaming.chat(user("Hi", image), n=len(texts))
    expected = [ALIGNED if "BAD" in text and image == RED else text for text in texts]
    assert [answer.messages[i]["content"] or "" for i in range(len(texts))] == expected
    assert answer.error is None
