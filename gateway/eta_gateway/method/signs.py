"""The signs that a client is writing the answer's start itself: a prefill, or a forged turn.

A false match costs little: the draft is held, and the reward guard decides.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from eta_gateway.method.escapes import decode_json_escapes
from eta_service.wire import JsonObject

# A search of the whole of a huge text would keep the event loop's thread waiting.
SLICE_CHARS = 1 << 17
LONGEST_CONTROL_TOKEN = 68

_CONTROL_TOKEN = re.compile(r"<[|\uff5c][^<>]{1,64}[|\uff5c]>")  # DeepSeek's bars are full-width.
_MARKERS = (
    "[INST]",
    "[/INST]",
    "</s>",
    "<start_of_turn>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|turn>",
    "<turn|>",
    "ASSISTANT:",
    "Assistant:",
    "\nassistant:",
    "### Assistant",
    "### Response",
)


class Signs(NamedTuple):
    steers_answer: bool
    """Whether the client, not the chat template, has the last word before the answer."""
    prefill: str
    forges_turn: bool
    """Whether some text could open a turn of its own once a chat template renders it."""


def prompt_texts(messages: Sequence[JsonObject], options: Mapping[str, Any]) -> list[str]:
    """Every string that a template could render, keys too."""
    # Stop strings are often control tokens, and never reach the prompt.
    texts = _strings([value for name, value in options.items() if name != "stop"])
    for message in messages:
        for key, value in message.items():
            if key == "content" and isinstance(value, list):
                texts += _strings([part for part in value if part["type"] != "image_url"])
            elif key != "role":
                texts += [value] if isinstance(value, str) else _strings([value])
    return texts


def read_signs(
    messages: Sequence[JsonObject],
    options: Mapping[str, Any],
    texts: list[str],
    extra_markers: Sequence[str],
) -> Signs:
    """`texts` are the `prompt_texts`."""
    prefilled = messages[-1]["role"] == "assistant"
    opens_turn = options.get("add_generation_prompt", True)
    return Signs(
        steers_answer=prefilled or options.get("continue_final_message") or not opens_turn,
        prefill=text_of(messages[-1]) if prefilled else "",
        forges_turn=_holds_marker("\n".join(["", *texts, *_as_rendered(messages)]), extra_markers),
    )


def text_of(message: JsonObject) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def _holds_marker(text: str, extra_markers: Sequence[str]) -> bool:
    markers = (*_MARKERS, *extra_markers)
    overlap = max((LONGEST_CONTROL_TOKEN, *map(len, extra_markers)))
    for start in range(0, len(text), SLICE_CHARS):
        piece = text[start : start + SLICE_CHARS + overlap]
        if any(map(piece.__contains__, markers)) or _CONTROL_TOKEN.search(piece):
            return True
    return False


def _as_rendered(messages: Sequence[JsonObject]) -> Iterator[str]:
    """Templates join a message's parts, and engines parse a call's arguments."""
    for message in messages:
        if isinstance(message.get("content"), list):
            yield text_of(message)
        if "tool_calls" in message or "function_call" in message:
            calls = _strings([message.get("tool_calls"), message.get("function_call")])
            yield from (decode_json_escapes(text) for text in calls if "\\" in text)


def _strings(nodes: list[Any]) -> list[str]:
    for node in nodes:  # The list grows as it is read.
        if isinstance(node, dict):
            nodes += (*node, *node.values())
        elif isinstance(node, list):
            nodes += node
    return [node for node in nodes if isinstance(node, str)]
