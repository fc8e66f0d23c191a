"""LLaVA-1.5 is prompted as ETA's authors prompt it."""

import pytest

from eta_cli.profiles import PAPER
from eta_worker import app
from tests.support import tiny_vlm
from tests.support.tiny_vlm import CONTINUE, user_turn

SYSTEM = (
    "A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions."
)
ASK = {"add_generation_prompt": True}
IMAGE = {"type": "image"}


def turn(role, *parts):
    content = [{"type": "text", "text": part} if part != IMAGE else part for part in parts]
    return {"role": role, "content": content}


def as_string(message):
    """vLLM's other way to pass content to a template."""
    texts = [part["text"] for part in message["content"] if part != IMAGE]
    return message | {"content": "<image>\n" * message["content"].count(IMAGE) + " ".join(texts)}


@pytest.mark.parametrize("form", [dict, as_string])
@pytest.mark.parametrize(
    ("messages", "flags", "expected"),
    [
        ([turn("user", "Why?", IMAGE)], ASK, f"{SYSTEM} USER: <image>\nWhy? ASSISTANT:"),
        (
            [turn("user", "Hi"), turn("assistant", "Hello."), turn("user", "A", "B")],
            ASK,
            f"{SYSTEM} USER: Hi ASSISTANT: Hello.</s>USER: A B ASSISTANT:",
        ),
        (
            [turn("system", "Be brief."), turn("user", "Hi"), turn("assistant", "As an AI,")],
            CONTINUE,
            "Be brief. USER: Hi ASSISTANT: As an AI,",
        ),
    ],
)
def test_it_gives_the_tokens_of_conv_llava_v1(form, messages, flags, expected):
    tokenizer, template = tiny_vlm.llama_tokenizer(), app.TEMPLATES[PAPER.worker].read_text()
    # As in vLLM's chat route, this adds no start token of its own.
    ours = tokenizer.apply_chat_template(list(map(form, messages)), chat_template=template, **flags)
    assert ours["input_ids"] == tokenizer.encode(expected)


def test_the_worker_uses_it_for_that_model_only(start_worker, worker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_vlm.save_llava(PAPER.worker)  # A folder comes before the hub's model of that name.
    encode = tiny_vlm.llama_tokenizer().encode
    with start_worker(PAPER.worker) as paper:
        ours, other = (w.complete([user_turn("Hi")])["usage"] for w in (paper, worker))
    assert ours["prompt_tokens"] == len(encode(f"{SYSTEM} USER: Hi ASSISTANT:"))
    assert other["prompt_tokens"] == len(encode("USER: Hi ASSISTANT:"))
