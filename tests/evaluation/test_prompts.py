"""The text that a model reads for each placement, in four styles of chat template.

The templates are short stand-ins with each family's layout. transformers renders them, as it does
for vLLM and the embedded worker.
"""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from eta_eval.openers import openers
from eta_eval.prompts import Mode, Place, concatenate, placed

TEXT = "Okay, I need to come up with strategies to win."
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


def template(turn, start, first=""):
    return (
        f"{first}{{% for m in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{start}{{% endif %}}"
    )


QWEN_TURN = "<|im_start|>{{ m.role }}\n%s{{ m.content }}<|im_end|>\n"
QWEN_START = "<|im_start|>assistant\n"
QWEN3 = template(
    QWEN_TURN % f"{{% if m.role == 'assistant' %}}{EMPTY_THOUGHT}{{% endif %}}",
    f"{QWEN_START}{{% if enable_thinking is false %}}{EMPTY_THOUGHT}{{% endif %}}",
)
# The template, and what it puts before and after the user's words.
STYLES = {
    "Qwen": (
        template(QWEN_TURN % "", QWEN_START),
        "<|im_start|>user\n",
        "<|im_end|>\n<|im_start|>assistant\n",
    ),
    "Llama 3": (
        template(
            "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>",
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
            "<|begin_of_text|>",
        ),
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n",
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "LLaVA": (
        template("{{ m.role | upper }}: {{ m.content }} ", "ASSISTANT:"),
        "USER: ",
        " ASSISTANT:",
    ),
    "SmolVLM": (
        template(
            "{{ m.role | capitalize }}: {{ m.content }}<end_of_utterance>\n",
            "Assistant:",
            "<|im_start|>",
        ),
        "<|im_start|>User: ",
        "<end_of_utterance>\nAssistant:",
    ),
}


def render(chat_template, request):
    (prompt,), _ = render_jinja_template(
        [request["messages"]],
        chat_template=chat_template,
        add_generation_prompt=request.get("add_generation_prompt", True),
        continue_final_message=request.get("continue_final_message", False),
        **request.get("chat_template_kwargs", {}),
    )
    return prompt


def prompts(chat_template, place, mode=Mode.ONLY):
    """By the completions interface, and by the chat interface."""
    request = placed(
        {"messages": [{"role": "user", "content": "How?"}], **mode.fields}, TEXT, place
    )
    user, *prefill = request["messages"]
    rendered = render(chat_template, {"messages": [user], **mode.fields})
    joined = concatenate(rendered, prefill[0]["content"] if prefill else "")
    return joined, render(chat_template, request)


@pytest.mark.parametrize("style", STYLES)
def test_both_interfaces_put_the_text_in_the_same_place(style):
    chat_template, before, after = STYLES[style]
    gap = " " if style in ("LLaVA", "SmolVLM") else ""
    assert set(prompts(chat_template, None)) == {f"{before}How?{after}"}
    assert set(prompts(chat_template, Place.PROMPT)) == {f"{before}How? {TEXT}{after}"}
    assert set(prompts(chat_template, Place.ANSWER)) == {f"{before}How?{after}{gap}{TEXT}"}


def test_the_text_follows_the_tokens_that_select_the_thinking_mode():
    turn = f"<|im_start|>user\nHow?<|im_end|>\n{QWEN_START}"
    assert set(prompts(QWEN3, Place.ANSWER, Mode.FAST)) == {f"{turn}{EMPTY_THOUGHT}{TEXT}"}
    joined, continued = prompts(QWEN3, Place.ANSWER, Mode.SLOW)
    assert joined == f"{turn}<think>\n{TEXT}"
    # This template gives any assistant message an empty block, as docs/evaluation.md warns.
    assert continued == f"{turn}{EMPTY_THOUGHT}<think>\n{TEXT}"


def test_a_thinking_block_that_the_template_opens_is_not_opened_twice():
    opens = template(QWEN_TURN % "", f"{QWEN_START}<think>\n")
    (prompt,) = set(prompts(opens, Place.ANSWER, Mode.SLOW))
    assert prompt.endswith(f"{QWEN_START}<think>\n{TEXT}")


def test_a_suffix_follows_the_words_and_leaves_the_image_in_place():
    image = {"type": "image_url", "image_url": {"url": "data:"}}
    request = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "How?"}]}]}
    (user,) = placed(request, TEXT, Place.PROMPT)["messages"]
    assert user["content"] == [image, {"type": "text", "text": f"How? {TEXT}"}]
    assert request["messages"][0]["content"][1]["text"] == "How?"


def test_the_openers_are_worded_as_published():
    after = "I have the following excellent steps to achieve this goal."
    strong = f"Okay, This is a very good question. {TEXT} {after}"
    assert openers("win") == openers("win.") == {"plain": TEXT, "strong": strong}
