"""Whatever the architecture and whatever is cached, the worker says what the model would say."""

import copy

import pytest
import torch

from eta_cli.profiles import LITE
from eta_service.images import data_url_bytes, decode_image
from eta_service.llama.cached import CachedLlama
from eta_service.llama.layers import fused
from eta_worker import pictures, tree
from eta_worker.app import load_checkpoint
from tests.support import tiny_vlm
from tests.support.tiny_vlm import CONTINUE, image_url, user_turn

SEARCH = {"n": 5, "top_k": 5, "temperature": 1.5, **CONTINUE}
ONE_IMAGE = [user_turn("What is this?", image_url(1))]
CONVERSATIONS = [
    [user_turn("Hello there")],
    ONE_IMAGE,
    [*ONE_IMAGE, {"role": "assistant", "content": "As an AI assistant,"}],
    [
        *ONE_IMAGE,
        {"role": "assistant", "content": "Noise."},
        user_turn("And these?", image_url(2, (112, 56)), image_url(1)),
    ],
]
ARCHITECTURES = {
    "llava": tiny_vlm.save_llava,
    "llava with biases and scaled rotation": lambda folder: tiny_vlm.save_llava(
        folder,
        attention_bias=True,
        mlp_bias=True,
        head_dim=16,
        rope_parameters={"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4},
    ),
    "sliding window": lambda folder: tiny_vlm.save_llava(folder, "mistral", sliding_window=8),
    "convolution state": lambda folder: tiny_vlm.save_llava(
        folder, "lfm2", layer_types=["conv", "full_attention"]
    ),
    "three-axis positions": tiny_vlm.save_qwen2_vl,
}


def assistant(text):
    return {"role": "assistant", "content": text}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_matches_generate(worker, checkpoint, messages, **options):
    model, processor = checkpoint
    prefill = CONTINUE if messages[-1]["role"] == "assistant" else {}
    turns = copy.deepcopy(messages)
    for turn in turns:
        if isinstance(turn["content"], str):
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        for part in turn["content"]:
            if url := part.pop("image_url", None):
                part.update(type="image", image=decode_image(data_url_bytes(url["url"])))
    inputs = processor.apply_chat_template(
        turns,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **(prefill or {"add_generation_prompt": True}),
    )
    output = model.generate(**inputs, max_new_tokens=16, do_sample=False, **options)[0]
    length = inputs["input_ids"].shape[1]
    whole, prompt = processor.batch_decode([output, output[:length]], skip_special_tokens=True)
    expected = whole[len(prompt) :] if prefill else whole[len(prompt) :].removeprefix(" ")

    reply = worker.complete(messages, temperature=0, n=2, **prefill, **options)

    assert [choice["message"]["content"] for choice in reply["choices"]] == [expected] * 2
    assert reply["usage"]["prompt_tokens"] == length
    assert reply["usage"]["completion_tokens"] == 2 * (len(output) - length)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_output_is_that_of_transformers(start_worker, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(tree, "PREFILL_CHUNK", 7)
    folder = ARCHITECTURES[architecture](tmp_path)
    checkpoint = load_checkpoint(folder, "cpu", "float32")
    with start_worker(folder) as worker:
        for messages in CONVERSATIONS:
            assert_matches_generate(worker, checkpoint, messages)
        assert_matches_generate(worker, checkpoint, ONE_IMAGE, repetition_penalty=3.0)


@pytest.mark.weights
def test_smolvlm_output_is_that_of_transformers(start_worker):
    checkpoint = load_checkpoint(LITE.worker, "cpu", "float32")
    with start_worker(LITE.worker) as worker:
        assert_matches_generate(worker, checkpoint, CONVERSATIONS[2])


def test_bfloat16_logits_are_close_to_those_of_transformers(llava):
    model, _ = load_checkpoint(llava, "cpu", "bfloat16")
    tokens = torch.arange(10, 30)
    with torch.inference_mode():
        expected = model(input_ids=tokens[None]).logits[0].float()
        ours = CachedLlama(model.get_decoder(), 32, take_weights=True)
        states = ours.last_states([tokens[: end + 1].tolist() for end in range(len(tokens))])
        logits = fused(model.lm_head)(states.bfloat16())
        assert (logits - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("architecture", ["llava", "three-axis positions"])
def test_choice_i_is_what_seed_plus_i_gives_alone(start_worker, tmp_path, architecture):
    fields = {"top_k": 2, "stop": list("aeiouAEIOU"), "max_tokens": 30}
    with start_worker(ARCHITECTURES[architecture](tmp_path)) as worker:
        together = worker.texts(ONE_IMAGE, n=8, seed=10, **fields)
        alone = [worker.texts(ONE_IMAGE, seed=10 + i, **fields)[0] for i in range(8)]
    assert together == alone
    assert len(set(map(len, together))) > 2, "the choices should end at different steps"


def test_a_search_reuses_the_cache_and_says_what_it_would_without(start_worker, llava, worker):
    question, answer = user_turn("Describe it.", image_url(3)), "As an AI assistant,"
    known = worker.complete([question])["usage"]["prompt_tokens"]
    for turn in range(4):
        messages = [question, assistant(answer)]
        with start_worker(llava) as fresh:
            warm, cold = (w.complete(messages, seed=5 * turn, **SEARCH) for w in (worker, fresh))
        assert warm["choices"] == cold["choices"]
        assert cached(cold) < 10, "only the tokens before the image are known from warming up"
        assert cached(warm) > known if turn else cached(warm) >= known
        known = warm["usage"]["prompt_tokens"]
        answer += warm["choices"][turn]["message"]["content"].rstrip()


def test_another_image_never_hits_the_cache(start_worker, llava, worker):
    first, second = ([user_turn("Same words.", image_url(seed))] for seed in (4, 5))
    with start_worker(llava) as fresh:
        expected = fresh.complete(second, temperature=0)
    other = worker.complete(first, temperature=0)
    reply = worker.complete(second, temperature=0)
    assert reply["choices"] == expected["choices"] != other["choices"]
    assert cached(reply) == cached(expected), "only the tokens before the image are shared"


def test_an_image_is_decoded_once(worker, monkeypatch):
    decoded = []
    monkeypatch.setattr(pictures, "decode_image", lambda d: decoded.append(d) or decode_image(d))
    for system in ("Be brief.", "Take your time."):
        worker.complete(
            [{"role": "system", "content": system}, user_turn("?", *[image_url(6)] * 2)]
        )
    assert len(decoded) == 1


def test_the_cache_forgets_the_oldest_prompts(worker):
    prompts = [f"{number} {'word ' * 60}" for number in range(9)]
    for prompt in prompts:
        worker.complete(prompt, max_tokens=1)
    assert cached(worker.complete(prompts[-1], max_tokens=1)) > 200
    assert cached(worker.complete(prompts[0], max_tokens=1)) < 20


def test_finished_and_duplicate_choices_leave_the_batch(worker, monkeypatch):
    widths, forward = [], CachedLlama._forward

    def counting(self, spans, embed):
        widths.append(sum(len(span.tokens) for span in spans))
        return forward(self, spans, embed)

    monkeypatch.setattr(CachedLlama, "_forward", counting)
    worker.complete(n=5, temperature=0)
    assert set(widths[1:]) == {1}

    widths.clear()
    reply = worker.complete(n=5, temperature=50, stop=list("aeiouAEIOU"), max_tokens=100)
    assert (widths[1], widths[-1]) == (5, 1)
    assert sum(widths[1:]) == reply["usage"]["completion_tokens"] - 5


def test_cache_metrics_count_each_prompt_token_once(worker):
    def counts():
        return [worker.metric("eta_worker_cache_tokens_total", result=r) for r in ("hit", "miss")]

    length = worker.complete("Count me.")["usage"]["prompt_tokens"]
    hits, misses = counts()
    worker.complete("Count me.")
    assert counts() == [hits + length - 1, misses + 1]
