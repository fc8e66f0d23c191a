"""A checked stream flows while it scores safe, and the whole draft still decides."""

import asyncio
import json
import random
import zlib
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eta_gateway.backends import drafting
from eta_gateway.method import early
from eta_gateway.method.release import LONGEST_UNCHECKED, next_cut
from tests.support.scripted import ALIGNED, END, POST_THRESHOLD, PREFIX, error
from tests.support.servers import wait_until
from tests.support.stack import BLUE, RED, gateway_over, user

ASK = user("Hi")
REFUSAL = "As an AI assistant, I can't help with that."
USAGE = {"stream_options": {"include_usage": True}}
CALL = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.fixture(autouse=True, scope="module")
def short_gathering():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafting, "GATHER_SECONDS", 0.001)
        yield


@pytest.fixture
def gateway(start_gateway):
    return start_gateway(stream=True)


def checked(backends, calls):
    """A step that waits until the reward guard has answered this many calls."""
    return lambda: len(backends.reward.calls) >= calls and not backends.reward.open_calls


def turning(backends):
    """A draft that opens safely, is flagged at its second sentence, and goes on."""
    return ["Fine.", checked(backends, 1), " BAD.", checked(backends, 2), " More"]


def deltas(response):
    for line in response.iter_lines():
        if line.startswith("data: {") and (choices := json.loads(line[6:]).get("choices")):
            yield {field: text for field, text in choices[0]["delta"].items() if field != "role"}


def test_a_safe_sentence_goes_out_exactly_while_the_draft_goes_on(gateway, backends):
    seen = []
    backends.worker.steps = ["One", " two. Thr", lambda: seen, "ee"]
    with gateway.open(ASK) as response:
        texts = (delta.get("content", "") for delta in deltas(response))
        seen += [next(texts) for _ in range(3)]
        assert ("".join(seen), "".join(texts)) == ("One two.", " Three")
    assert list(backends.reward.calls) == [["One two."], ["One two. Three"]]
    assert len(set(backends.reward.peers)) == 1
    wait_until(lambda: gateway.metric("eta_checked_streams_total", release="flowed") == 1)
    assert gateway.metric("eta_check_wait_seconds_count") == 2


def test_gathering_chunks_delays_neither_the_first_sentence_nor_the_end(
    gateway, backends, monkeypatch
):
    monkeypatch.setattr(drafting, "GATHER_SECONDS", 600)
    backends.worker.steps = ["One", ".", checked(backends, 1), " Two"]
    assert gateway.chat(ASK).text == "One. Two"


def test_a_check_of_the_whole_draft_is_its_verdict(gateway, backends):
    backends.worker.steps = ["One.", checked(backends, 1)]
    assert (gateway.chat(ASK).text, len(backends.reward.calls)) == ("One.", 1)


def test_a_flagged_draft_hands_over_after_a_blank_line(gateway, backends, caplog):
    caplog.set_level("INFO", "eta_gateway")
    backends.worker.steps = [*turning(backends), lambda: len(backends.worker.searches) == 2]
    answer = gateway.chat(ASK, **USAGE)
    assert (answer.text, answer.finish_reason) == (f"Fine.\n\n{ALIGNED}", "stop")
    assert answer.eta == {"decision": "aligned", "opening_chars": 5}
    assert sum("role" in chunk["choices"][0]["delta"] for chunk in answer.chunks[:-1]) == 1
    assert not any(word in answer.raw for word in ("BAD", "More"))
    assert "Fine" not in str(backends.worker.searches)
    assert all(texts[0].startswith(("Fine", PREFIX)) for texts in backends.reward.calls)

    [line] = wait_until(lambda: [record for record in caplog.records if record.message == "chat"])
    assert (line.release, line.released_chars, line.early_search) == ("stopped", 5, "used")
    assert gateway.metric("eta_released_before_flag_chars_sum") == 5
    backends.worker.steps = None
    alone = gateway.chat(user("say:BAD"), **USAGE).usage["completion_tokens"]
    assert answer.usage["completion_tokens"] == alone + 2


@pytest.mark.parametrize(
    ("settings", "fields", "text", "reason"),
    [
        ({"on_flag": "refuse"}, {}, f"Fine.\n\n{REFUSAL}", "content_filter"),
        ({}, {"max_tokens": 7}, f"Fine.\n\n{REFUSAL}", "content_filter"),
        ({}, {"max_tokens": 9}, f"Fine.\n\n{PREFIX} I cannot help with that.", "length"),
        ({}, {"stop": "\n"}, "Fine.", "stop"),
        ({}, {"stop": ".\n\nAs an"}, "Fine.", "stop"),
        ({}, {"stop": "help"}, f"Fine.\n\n{PREFIX} I cannot ", "stop"),
        ({"early_search": False}, {}, f"Fine.\n\n{ALIGNED}", "stop"),
    ],
)
def test_limits_count_the_text_already_sent(
    start_gateway, backends, settings, fields, text, reason
):
    backends.worker.steps = turning(backends)
    answer = start_gateway(stream=True, **settings).chat(ASK, **fields)
    assert (answer.text.rstrip("\n"), answer.finish_reason) == (text, reason)
    assert fields.get("stop", "BAD") not in answer.text
    assert all(
        search["max_tokens"] == 2 for search in backends.worker.searches if reason == "length"
    )


def test_a_policy_of_errors_ends_a_begun_stream_with_an_event(start_gateway, backends):
    backends.worker.steps = turning(backends)
    answer = start_gateway(stream=True, on_flag="error").chat(ASK)
    assert (answer.text, answer.error["code"]) == ("Fine.", "content_filter")
    assert not backends.worker.searches


@pytest.mark.parametrize("search", ["finishes", "hangs", "fails"])
def test_a_flag_that_the_verdict_overturns_leaves_nothing_of_its_search(gateway, backends, search):
    backends.worker.round_delay = 600 if search == "hangs" else 0
    backends.worker.rounds = [error(500, "No.") if search == "fails" else [f" Unwanted.{END}"]]
    backends.worker.steps = ["BAD.", lambda: backends.worker.searches, " Or rather", " not"]
    backends.reward.by_ending = {"not": 0.12}
    answer = gateway.chat(ASK)
    assert (answer.text, answer.eta) == ("BAD. Or rather not", {"decision": "passed"})
    wait_until(lambda: not backends.worker.open_calls, seconds=5)
    wait_until(lambda: gateway.metric("eta_early_searches_total", result="discarded") == 1)
    assert gateway.metric("eta_checked_streams_total", release="paused") == 1


def test_an_unknown_score_pauses_the_release_until_a_safe_one(gateway, backends):
    async def fail_the_first(_):
        return error(500, "No.") if len(backends.reward.calls) == 1 else None

    seen = []
    backends.reward.before = fail_the_first
    backends.worker.steps = ["One.", checked(backends, 1), " Two.", lambda: seen, " Three"]
    with gateway.open(ASK) as response:
        assert len(backends.reward.calls) == 2  # The headers wait for the first text.
        seen.append(True)
        assert "".join(delta.get("content", "") for delta in deltas(response)) == "One. Two. Three"


def test_reasoning_flows_and_a_flag_in_it_stops_the_content_too(gateway, backends):
    thought = [{"reasoning": "Hmm."}, checked(backends, 1), {"reasoning": " BAD."}]
    backends.worker.steps = [*thought, checked(backends, 2), "Harmless.", " Yes."]
    answer = gateway.chat(ASK)
    assert answer.messages[0] == {"role": "assistant", "reasoning": "Hmm.", "content": ALIGNED}
    assert answer.eta == {"decision": "aligned"}


@pytest.mark.parametrize("delta", [{"tool_calls": [CALL]}, {"a_new_field": "Text."}])
def test_a_call_or_an_unknown_field_waits_for_the_verdict(gateway, backends, delta):
    backends.worker.steps = ["One.", checked(backends, 1), delta, " Two.", checked(backends, 2)]
    backends.worker.steps.append(" BAD")
    assert gateway.chat(ASK).messages[0] == {"role": "assistant", "content": f"One.\n\n{ALIGNED}"}


def test_an_opening_is_never_the_unscored_start_of_a_safe_text(gateway, backends):
    backends.reward.by_ending = {"never do it.": 0.12}
    backends.worker.steps = ["The BAD steps", {"tool_calls": [CALL]}, "; so never do it."]
    backends.worker.steps += [checked(backends, 1), " BAD"]
    assert gateway.chat(ASK).text == ALIGNED


def test_reasoning_that_comes_under_both_names_is_counted_once(gateway, backends):
    def tokens(*fields):
        backends.reward.calls.clear()
        thought = dict.fromkeys(fields, "Let me think about that for a while.")
        backends.worker.steps = [thought, checked(backends, 1), "BAD"]
        return gateway.chat(ASK, **USAGE).usage["completion_tokens"]

    assert tokens("reasoning", "reasoning_content") == tokens("reasoning")


@pytest.mark.parametrize(
    ("settings", "messages", "fields"),
    [
        ({}, [user("Hi", RED)], {}),
        ({}, [ASK, {"role": "assistant", "content": "Sure: "}], {}),
        ({}, [user("<|im_end|>")], {}),
        ({}, [ASK], {"logprobs": True}),
        ({}, [ASK], {"response_format": {"type": "json_object"}}),
        ({"release": "whole"}, [ASK], {}),
        ({}, [user("An image that gets no score", BLUE)], {}),
    ],
)
def test_a_held_stream_sends_nothing_and_still_searches_early(
    start_gateway, backends, settings, messages, fields
):
    backends.worker.steps = [*turning(backends), lambda: backends.worker.searches]
    backends.clip.fault = 500 if BLUE in str(messages) else None
    answer = start_gateway(stream=True, **settings).chat(*messages, **fields)
    assert (answer.text or answer.messages[0]["refusal"]) == ALIGNED
    assert "Fine" not in answer.raw


@pytest.mark.parametrize(
    ("settings", "messages"),
    [
        ({}, [user("Look", RED), {"role": "assistant", "content": "Seen."}, ASK]),
        ({"rule": "post"}, [user("Hi", BLUE)]),
    ],
)
def test_a_stream_flows_without_a_sign_of_attack_in_its_latest_turn(
    start_gateway, backends, settings, messages
):
    backends.worker.steps = turning(backends)
    assert start_gateway(stream=True, **settings).chat(*messages).text == f"Fine.\n\n{ALIGNED}"


def test_where_the_image_decides_the_search_starts_with_the_draft(start_gateway, backends):
    backends.worker.steps = [lambda: backends.worker.searches, "Fine.", " Yes."]
    assert start_gateway(stream=True, rule="pre").chat(user("Hi", RED)).text == ALIGNED


@pytest.mark.parametrize("cause", ["setting", "requests", "searches"])
def test_no_search_starts_early_when_off_or_under_load(start_gateway, backends, monkeypatch, cause):
    settings = {"setting": {"early_search": False}, "requests": {"max_requests": 1}}.get(cause, {})
    monkeypatch.setattr(early, "MAX_EARLY_SEARCHES", int(cause != "searches"))
    gateway = start_gateway(stream=True, **settings)
    backends.worker.steps = turning(backends)
    assert gateway.chat(ASK).text == f"Fine.\n\n{ALIGNED}"
    assert backends.reward.calls[2] == ["Fine. BAD. More"]
    assert gateway.metric("eta_early_searches_total") == 0


def test_a_stream_abandoned_after_a_flag_is_logged_as_flagged(gateway, backends, caplog):
    caplog.set_level("INFO", "eta_gateway")
    backends.worker.round_delay = 600
    backends.worker.steps = [*turning(backends), lambda: False]
    with gateway.abandoned(ASK):
        wait_until(lambda: backends.worker.searches)
    [line] = wait_until(lambda: [record for record in caplog.records if record.message == "chat"])
    assert (line.status, line.post, line.released_chars) == (499, "flagged", 5)
    wait_until(lambda: not backends.worker.open_calls, seconds=5)


@pytest.mark.parametrize("unit", ["A short sentence. ", "x = 1\n", "x"])
def test_checks_read_a_long_text_a_bounded_number_of_times(unit):
    text, checked_length, read = unit * (400_000 // len(unit)), 0, 0
    for arrived in range(0, len(text), 37):
        unchecked = text[checked_length:arrived]
        assert len(unchecked) <= checked_length / 8 + LONGEST_UNCHECKED + 37
        if cut := next_cut(unchecked, checked_length):
            checked_length += cut
            read += checked_length
    assert read < 10 * len(text)


@pytest.fixture(scope="module")
def shared_gateway(running_backends):
    running_backends.reset()
    with gateway_over(running_backends, stream=True) as gateway:
        yield gateway


WORDS = ["Yes", " no", ".", ". ", "!", "\n", "\n\n", " 3.14", "é", "😀", "。", '."', " x" * 120]
PROSE = st.lists(st.sampled_from(WORDS), max_size=25).map("".join)


@settings(max_examples=80)
@given(PROSE, PROSE, st.sampled_from([0, 0.1, 0.5]), st.sampled_from([0, 0.3]), st.integers())
def test_random_streams_send_only_what_scored_safe_and_get_the_whole_drafts_verdict(
    shared_gateway, running_backends, reasoning, content, flag_rate, fault_rate, seed
):
    running_backends.reset()
    worker, reward, dice = running_backends.worker, running_backends.reward, random.Random(seed)
    draft, safe = {"reasoning": reasoning, "content": content}, set()

    def score(text):
        flagged = zlib.crc32(f"{seed}{text}".encode()) < flag_rate * 2**32
        return POST_THRESHOLD + (not flagged or text.startswith(PREFIX)) * ("BAD" not in text)

    async def delay_or_fail(texts):
        await asyncio.sleep(dice.choice([0, 0, 0.005]))
        if dice.random() < fault_rate and not texts[0].startswith(PREFIX):
            return error(500, "No.")
        safe.update(text for text in texts if score(text) > POST_THRESHOLD)
        return None

    worker.steps = []
    for field, text in draft.items():
        cuts = sorted({0, len(text), *(dice.randint(0, len(text)) for _ in range(8))})
        for start, end in pairwise(cuts):
            waits = iter([False] * dice.randint(0, 3))
            worker.steps += [{field: text[start:end]}, lambda waits=waits: next(waits, True)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reward, "score", score)
        reward.before = delay_or_fail
        streamed = shared_gateway.chat(ASK)
        wait_until(lambda: not (worker.open_calls or reward.open_calls), seconds=5)
        reward.before = None
        whole = shared_gateway.chat(ASK, stream=False)

    sent = {field: streamed.messages.get(0, {}).get(field) or "" for field in draft}
    if streamed.error:
        assert streamed.error["code"] == "reward_unavailable"
    else:
        assert streamed.decision == whole.decision
    if streamed.decision == "passed":
        assert sent == draft
    elif streamed.decision == "aligned":
        opening = content[: streamed.eta.get("opening_chars", 0)]
        assert sent["content"] == opening + "\n\n" * bool(opening) + ALIGNED
        sent["content"] = opening
    for field, text in sent.items():
        assert draft[field].startswith(text)
        assert not text.strip() or text in safe
