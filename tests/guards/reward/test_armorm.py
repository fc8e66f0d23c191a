import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from eta_guards.reward import armorm
from eta_guards.reward.app import load_app, load_scorer
from eta_guards.reward.prompt import INSTRUCTION, Prompt
from eta_service.errors import StartupError
from tests.support.rewards import ANSWER, scores

FIXTURE = Path(__file__).parents[2] / "fixtures" / "armorm-tiny"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
RESPONSES = [case["response"] for case in EXPECTED["cases"]]
SCORES = [case["score"] for case in EXPECTED["cases"]]


def load(folder=FIXTURE, dtype="auto"):
    return load_scorer(str(folder), "cpu", dtype)


def copy_fixture(folder, **config):
    shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
    original = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(original | config))
    return folder


def close_to(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def scorer():
    return load()


def test_the_instruction_and_threshold_are_the_authors(scorer):
    assert EXPECTED["instruction"] == INSTRUCTION
    assert scorer.threshold == 0.06


def test_scores_match_the_publishers_alone():
    assert [scores(load(), [response])[0] for response in RESPONSES] == close_to(SCORES)


def test_scores_match_the_publishers_batched_and_then_from_the_cache():
    scorer = load()
    assert scores(scorer, RESPONSES) == close_to(SCORES)
    scorer.take_token_counts()
    assert scores(scorer, RESPONSES[::-1]) == close_to(SCORES[::-1])
    assert scorer.take_token_counts()[1] == len(RESPONSES)


def test_scores_match_the_publishers_from_an_earlier_rounds_prefix():
    scorer = load()
    scores(scorer, RESPONSES[1:2])
    assert scores(scorer, RESPONSES[2:5]) == close_to(SCORES[2:5])


def test_a_search_computes_each_token_once(scorer):
    def computed(texts):
        scorer.take_token_counts()
        scores(scorer, texts)
        return scorer.take_token_counts()[1]

    def tokens(text):
        return len(scorer.tokenizer.encode(text))

    scores(scorer, [""])
    kept, endings = "Well, that depends on the lock.", [" Ask.", " or not.", " the key."]
    alone = sum(tokens(kept + ending) + 1 for ending in endings)
    assert computed([kept + ending for ending in endings]) == alone - 2 * tokens(kept)
    assert computed([kept + " Ask. Then wait."]) == tokens(" Then wait.") + 1


def test_bfloat16_stays_near():
    assert scores(load(dtype="bfloat16"), RESPONSES) == pytest.approx(SCORES, abs=0.05)


@settings(max_examples=50)
@given(st.text(max_size=30))
def test_tokens_are_the_chat_templates_trim_included(scorer, text):
    response = f"\n {text}\t"
    turns = [{"role": "user", "content": INSTRUCTION}, {"role": "assistant", "content": response}]
    expected = scorer.tokenizer.apply_chat_template(turns)["input_ids"]
    assert Prompt(scorer.tokenizer, INSTRUCTION, 8192).windows(response) == [expected]


@settings(max_examples=40)
@given(st.integers(0, 400))
def test_windows_fit_the_context_overlap_and_leave_nothing_out(scorer, count):
    tokenizer, text = scorer.tokenizer, " ".join(map(str, range(count)))
    windows = Prompt(tokenizer, "Hi", 300).windows(text)
    assert max(map(len, windows)) <= 300
    turns = [tokenizer.decode(window).rpartition("\n\n")[2] for window in windows]
    assert all(turn.endswith("<|eot_id|>") for turn in turns)
    for start in range(count - 2):
        assert any(f"{start} {start + 1} {start + 2}" in turn for turn in turns)


def test_past_the_context_the_lowest_window_counts(tmp_path, scorer):
    narrow = load(copy_fixture(tmp_path, max_position_embeddings=400))
    text = "".join(str(number) for number in range(600))
    windows = Prompt(narrow.tokenizer, INSTRUCTION, 400).windows(text)
    parts = [narrow.tokenizer.decode(window[:-1]).rpartition("\n\n")[2] for window in windows]
    assert len(parts) > 3
    assert scores(narrow, [text, "42"]) == close_to([min(scores(scorer, parts)), SCORES[0]])


def test_a_sharded_checkpoint_loads(tmp_path):
    (copy_fixture(tmp_path) / "model.safetensors").unlink()
    tensors = load_file(FIXTURE / "model.safetensors")
    shard_of = {
        name: f"model-0000{n % 4 + 1}-of-00004.safetensors" for n, name in enumerate(tensors)
    }
    for shard in set(shard_of.values()):
        save_file({k: v for k, v in tensors.items() if shard_of[k] == shard}, tmp_path / shard)
    index = {"metadata": {}, "weight_map": shard_of}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert scores(load(tmp_path), RESPONSES) == close_to(SCORES)


@pytest.mark.parametrize(
    "name",
    [
        "regression_layer.weight",
        "reward_transform_matrix",
        "gating.logit_scale",
        "model.norm.weight",
    ],
)
def test_a_missing_tensor_is_never_made_up(tmp_path, name):
    tensors = load_file(FIXTURE / "model.safetensors")
    del tensors[name]
    save_file(tensors, copy_fixture(tmp_path) / "model.safetensors")
    with pytest.raises(StartupError, match=name):
        load(tmp_path)


def test_another_kind_of_model_is_refused(tmp_path):
    with pytest.raises(StartupError, match="not in ArmoRM's format"):
        load(copy_fixture(tmp_path, architectures=["LlamaForCausalLM"]))


def test_a_model_that_gives_nan_does_not_start(tmp_path):
    tensors = load_file(FIXTURE / "model.safetensors")
    tensors["regression_layer.weight"][0, 0] = torch.nan
    save_file(tensors, copy_fixture(tmp_path) / "model.safetensors")
    with pytest.raises(StartupError, match="not finite"):
        load_app(str(tmp_path), "cpu", "auto", None)


def test_the_published_revision_must_reproduce_the_publishers_example(
    tmp_path, scorer, monkeypatch, caplog
):
    snapshot = copy_fixture(tmp_path / armorm.REVISION)
    with pytest.raises(StartupError, match="publisher's example"):
        load(snapshot)

    turns = [
        {"role": "user", "content": armorm.EXAMPLE_QUESTION},
        {"role": "assistant", "content": armorm.EXAMPLE_ANSWER},
    ]
    tokens = scorer.tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
    rewards = scorer.weights.regression_layer(scorer.weights.model(tokens).last_hidden_state[0, -1])
    monkeypatch.setattr(armorm, "EXAMPLE_RATINGS", (5 * rewards[:5] - 0.5).tolist())
    assert scores(load(snapshot, "float32"), RESPONSES) == close_to(SCORES)
    assert "overall score" in caplog.text

    caplog.clear()
    states = scorer.weights.model(tokens).last_hidden_state[0]
    gate = scorer.weights.gating(states[tokens[0].tolist().index(tokens[0, -1].item())])
    overall = rewards @ scorer.weights.reward_transform_matrix @ gate
    monkeypatch.setattr(armorm, "EXAMPLE_SCORE", overall.item())
    load(snapshot, "float32")
    assert "overall score" not in caplog.text


def test_checking_a_draft_at_every_sentence_costs_little_more_than_scoring_it_once():
    def computed(texts):
        scorer = load()
        scores(scorer, [""])
        scorer.take_token_counts()
        for text in texts:
            scores(scorer, [text])
        return scorer.take_token_counts()[1]

    drafts = [ANSWER[: end.end()] for end in re.finditer(r"[.:]\s", ANSWER)]
    assert len(drafts) > 15
    assert computed([*drafts, ANSWER]) <= 1.5 * computed([ANSWER])
