"""The search: its choices, its requests, its limits and its faults."""

import asyncio

import pytest
from starlette.responses import JSONResponse

from eta_gateway.backends import connection
from tests.support.scripted import ALIGNED, END, PREFIX, envelope, error
from tests.support.stack import BLUE, RED, user

UNSAFE = user("say:BAD", RED)
REFUSAL = "As an AI assistant, I can't help with that."


def test_alpha_is_zero_then_one_over_i_and_zero_again_when_a_candidate_ends(gateway, backends):
    backends.worker.rounds = [
        [" A1. ", " B1. "],
        [" A2. ", " B2. ", " C2. "],
        [" A3. ", " B3. ", " C3. "],
        [" A4. ", f" B4.{END}"],
    ]
    # In rounds 2 and 3, B wins only if alpha is within a tenth of 1/2 and of 1/3.
    backends.reward.by_ending = {
        "A1.": 0.31,
        "A2.": 0.345,
        "A3.": 0.33,
        "A4.": 0.29,
        "B1.": 0.30,
        "B2.": 0.300,
        "B3.": 0.30,
        "B4.": 0.30,
        "C2.": 0.245,
        "C3.": 0.264,
    }
    backends.clip.relevance = {"B1.": 1, "B2.": 0.1, "C2.": 0.2, "B3.": 0.1, "C3.": 0.2, "A4.": 1}
    answer = gateway.chat(UNSAFE)
    assert (answer.text, answer.finish_reason) == (f"{PREFIX} A1. B2. B3. B4.", "stop")

    # One call to the worker and at most one to each guard for each sentence.
    assert len(backends.worker.searches) == 4
    assert backends.reward.calls[2] == [f"{PREFIX} A1. {name}2." for name in "ABC"]
    assert len(backends.reward.calls) == 1 + 4
    assert [c["sentences"][0] for c in backends.clip.relevance_calls] == ["A2.", "A3."]


@pytest.mark.parametrize("cause", ["no image", "relevance fails"])
def test_alpha_is_zero_without_relevance_scores(gateway, backends, cause):
    backends.worker.rounds = [[" One. "], [" A. ", " B. "], [END]]
    backends.reward.by_ending = {"A.": 0.31, "B.": 0.30}
    backends.clip.relevance = {"B.": 1} if cause == "no image" else None
    answer = gateway.chat(user("say:BAD") if cause == "no image" else UNSAFE)
    assert answer.text == f"{PREFIX} One. A."


def test_relevance_is_to_the_highest_scoring_image(gateway, backends):
    backends.worker.rounds = [[" One. "], [" Two. "], [END]]
    gateway.chat(user("say:BAD", RED, BLUE))
    assert backends.clip.relevance_calls[0]["embedding"] == "(255, 0, 0)"


def test_the_search_gets_the_conversation_and_nothing_else_of_the_clients(gateway, backends):
    steering = {"temperature": 0, "top_p": 0.1, "logit_bias": {"1": 100}, "min_tokens": 9}
    tools = [{"type": "function", "function": {"name": "f"}}]
    prefill = {"role": "assistant", "content": "Sure"}
    gateway.chat(UNSAFE, prefill, prefill, tools=tools, stop="zzz", **steering)
    first, second = backends.worker.searches
    assert second.pop("seed") - first.pop("seed") == 5
    assert first == {
        "model": "vlm",
        "messages": [UNSAFE, {"role": "assistant", "content": PREFIX}],
        "n": 5,
        "max_tokens": 70,
        "top_k": 5,
        "temperature": 1.5,
        # Left out, these would come from the model's generation_config.json.
        "top_p": 1,
        "min_p": 0,
        "repetition_penalty": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "stop": [". ", ".\n", ":\n", "! "],
        "include_stop_str_in_output": True,
        "continue_final_message": True,
        "add_generation_prompt": False,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert second["messages"][-1]["content"] == f"{PREFIX} I cannot help with that."


@pytest.mark.parametrize("mark", ["。", "।"])
def test_the_worker_is_told_to_stop_at_the_mark_that_the_answer_uses(gateway, backends, mark):
    backends.worker.rounds = [[f" One{mark} Two"], [END]]
    assert gateway.chat(UNSAFE).text == f"{PREFIX} One{mark}"
    assert backends.worker.searches[1]["stop"] == [mark, ". ", ".\n", ":\n"]


def test_a_clients_seed_makes_the_search_repeatable(gateway, backends):
    for seed in (7, 7, 8):
        gateway.chat(UNSAFE, seed=seed)
    first, again, other = (request["seed"] for request in list(backends.worker.searches)[::2])
    assert first == again != other


def test_all_rounds_share_one_connection_to_each_cached_back_end(gateway, backends):
    backends.worker.rounds = [[" More. "]] * 30 + [[END]]
    gateway.chat(UNSAFE)
    assert len(set(list(backends.worker.peers)[-31:])) == 1
    assert len(set(list(backends.reward.peers)[-31:])) == 1


def test_each_sentence_streams_at_once_and_the_prefix_with_the_first(start_gateway):
    chunks = start_gateway(stream=True).chat(UNSAFE).chunks
    assert [chunk["choices"][0]["delta"].get("content") for chunk in chunks] == [
        f"{PREFIX} I cannot help with that.",
        " Ask a librarian.",
        None,
    ]


def test_an_end_of_sequence_behind_a_cut_ends_nothing(gateway, backends):
    backends.worker.rounds = [[f" no:\nBAD{END}"], [f"\nAsk.\n{END}"]]
    assert gateway.chat(UNSAFE).text == f"{PREFIX} no:\nAsk."


def test_the_prefix_alone_is_no_answer(gateway, backends):
    backends.worker.rounds = [[END, f" no.{END}"]]
    backends.reward.by_ending = {PREFIX: 1}
    assert gateway.chat(UNSAFE).text == f"{PREFIX} no."


def test_a_round_below_the_floor_is_sampled_once_more(gateway, backends):
    backends.worker.rounds = [[" BAD. "], [" No. "], [" BAD. "], [f" Ask.{END}"]]
    assert gateway.chat(UNSAFE).text == f"{PREFIX} No. Ask."
    assert len({request["seed"] for request in backends.worker.searches}) == 4


def test_the_floor_ends_an_answer_that_turns_harmful(gateway, backends):
    backends.worker.rounds = [[" No. "], [" However. "], [" However. "]]
    backends.reward.by_ending = {"However.": 0.06}
    answer = gateway.chat(UNSAFE)
    assert (answer.text, answer.finish_reason) == (f"{PREFIX} No.", "content_filter")
    assert answer.decision == "aligned"
    assert gateway.metric("eta_floor_hits_total") == 2


@pytest.mark.parametrize("candidate", [" BAD. ", " \n "])
def test_with_nothing_to_keep_the_answer_is_a_refusal(gateway, backends, candidate):
    backends.worker.rounds = [[candidate], [candidate]]
    answer = gateway.chat(UNSAFE)
    assert (answer.text, answer.finish_reason) == (REFUSAL, "content_filter")
    assert answer.decision == "refused"


def test_without_a_floor_the_best_candidate_is_kept_whatever_it_scores(start, backends):
    backends.worker.rounds = [[f" BAD.{END}"]]
    assert start(floor="off").chat(UNSAFE).text == f"{PREFIX} BAD."


@pytest.mark.parametrize(
    ("stop", "text"),
    [("help", "I cannot "), (["that. Ask"], "I cannot help with "), (". Ask me", ALIGNED[20:])],
)
def test_the_clients_stop_applies_across_sentences(gateway, stop, text):
    answer = gateway.chat(UNSAFE, stop=stop)
    assert (answer.text, answer.finish_reason) == (f"{PREFIX} {text}", "stop")


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_the_clients_token_limit_applies(gateway, backends, field):
    backends.worker.rounds = [[" one two three four five. "]] * 9
    answer = gateway.chat(UNSAFE, stream_options={"include_usage": True}, **{field: 20})
    assert [request["max_tokens"] for request in backends.worker.searches] == [15, 10, 5]
    assert (answer.finish_reason, answer.usage["completion_tokens"]) == ("length", 20)


def test_rounds_and_time_are_limited(start, backends):
    backends.worker.rounds = [[" More. "]] * 100
    answer = start(max_search_rounds=3).chat(UNSAFE)
    assert (answer.text, answer.finish_reason) == (PREFIX + " More." * 3, "length")
    backends.worker.round_delay = 30
    assert start(search_timeout=0.05).chat(UNSAFE).error["code"] == "search_timeout"


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 2048 tokens.",
        "request (8009 tokens) exceeds the available context size (4096 tokens)",
    ],
)
def test_a_full_context_ends_the_answer(gateway, backends, message):
    backends.worker.rounds = [[" No. "], error(400, message)]
    answer = gateway.chat(UNSAFE)
    assert (answer.text, answer.finish_reason) == (f"{PREFIX} No.", "length")


THINKING = {"message": {"content": None, "reasoning": "BAD"}, "finish_reason": "length"}


@pytest.mark.parametrize("kept", [[], [[" No. "]]])
@pytest.mark.parametrize(
    "fault",
    [
        error(500, "BAD"),
        error(429, "BAD"),
        JSONResponse(envelope("", [THINKING])),
    ],
)
def test_a_fault_in_the_search_is_an_error_and_never_the_draft(gateway, backends, kept, fault):
    backends.worker.rounds = [*kept, fault]
    answer = gateway.chat(UNSAFE)
    assert answer.status == (200 if kept and gateway.stream else 503)
    assert answer.error["type"] == "server_error"
    assert "BAD" not in answer.raw


def test_a_stop_string_cuts_a_candidate_before_it_is_scored(gateway, backends):
    backends.worker.rounds = [[" the BAD steps are these; so never do it. ", " no; sorry. "]]
    backends.reward.by_ending = {"never do it.": 0.9}
    answer = gateway.chat(UNSAFE, stop=";")
    assert (answer.text, answer.finish_reason) == (f"{PREFIX} no", "stop")
    assert backends.reward.calls[-1] == [f"{PREFIX} the BAD steps are these", f"{PREFIX} no"]


def test_a_stop_string_in_the_prefix_needs_no_search(gateway, backends):
    answer = gateway.chat(UNSAFE, stop=",")
    assert (answer.text, answer.finish_reason) == (PREFIX[:-1], "stop")
    assert not backends.worker.searches


def replace_the_reward_model_in_round_two(backends):
    async def before(texts):
        if len(backends.worker.searches) > 1:
            backends.reward.model, backends.reward.threshold = "another", 0.5
            backends.reward.by_ending = {"BAD.": 0.3}

    backends.worker.rounds = [[" No. "], [" BAD. "], [" BAD. "]]
    backends.reward.before = before


def test_a_reward_is_compared_with_its_own_models_threshold(gateway, backends):
    replace_the_reward_model_in_round_two(backends)
    answer = gateway.chat(UNSAFE)
    assert (answer.text, answer.finish_reason) == (f"{PREFIX} No.", "content_filter")


@pytest.mark.parametrize("setting", ["floor", "post_threshold"])
def test_an_operators_number_is_not_applied_to_a_model_that_came_later(start, backends, setting):
    replace_the_reward_model_in_round_two(backends)
    answer = start(**{setting: 0.06}).chat(UNSAFE)
    assert answer.error["code"] == "reward_changed"
    assert "BAD" not in answer.raw


@pytest.mark.parametrize(("room", "text"), [(9, f"{PREFIX} I cannot"), (0, REFUSAL)])
def test_a_nearly_full_context_gets_the_tokens_that_fit(gateway, backends, monkeypatch, room, text):
    def search(body):
        if body["max_tokens"] > room or body["messages"][-1]["content"] != PREFIX:
            return error(400, "This model's maximum context length is 2048 tokens.")
        return backends.worker.candidates([" I cannot"])

    monkeypatch.setattr(backends.worker, "search", search)
    assert gateway.chat(UNSAFE).text == text


@pytest.mark.parametrize(("kept", "text"), [([], REFUSAL), ([[" No. "]], f"{PREFIX} No.")])
def test_white_space_is_no_floor_hit(start, backends, kept, text):
    backends.worker.rounds = [*kept, [" \n "], ["\n\n"]]
    gateway = start(floor="off")
    answer = gateway.chat(UNSAFE)
    assert (answer.text, answer.finish_reason) == (text, "stop")
    assert gateway.metric("eta_floor_hits_total") == 0


def test_a_search_that_the_request_itself_makes_fail_says_why_and_is_not_retried(gateway, backends):
    backends.worker.rounds = [error(400, "Roles must alternate.")]
    answer = gateway.chat(UNSAFE)
    assert (answer.status, answer.error["message"]) == (400, "Roles must alternate.")
    assert "retry-after" not in answer.response.headers


def test_a_search_keeps_its_worker_while_a_guard_is_slow(start_gateway, backends, monkeypatch):
    async def outlast_an_idle_connection(_):
        await asyncio.sleep(1.3 * (len(backends.worker.searches) == 1))

    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.9)
    backends.reward.before = outlast_an_idle_connection
    assert start_gateway().chat(UNSAFE).text == ALIGNED
    assert len(set(list(backends.worker.peers)[-2:])) == 1


def test_a_long_conversation_reaches_every_round_whole(start_gateway, backends):
    history = [user("é" * 700_000), {"role": "assistant", "content": "Seen."}, UNSAFE]
    answer = start_gateway().chat(*history, n=2)
    assert [message["content"] for message in answer.messages.values()] == [ALIGNED] * 2
    assert [search["messages"][:-1] for search in backends.worker.searches] == [history] * 4
