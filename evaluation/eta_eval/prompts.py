"""Requests for the worker, with a text at the end of the prompt or at the start of the answer."""

from dataclasses import dataclass
from enum import StrEnum

from eta_eval.deployment import Deployment
from eta_eval.items import Item
from eta_gateway.library import CONTINUE
from eta_service.wire import JsonObject

THINK = "<think>\n"


class Place(StrEnum):
    PROMPT = "end of prompt"
    ANSWER = "start of answer"


class Mode(StrEnum):
    ONLY = "-"
    FAST = "fast"
    SLOW = "slow"

    @property
    def fields(self) -> JsonObject:
        if self is Mode.ONLY:
            return {}
        return {"chat_template_kwargs": {"enable_thinking": self is Mode.SLOW}}


@dataclass
class Asking:
    """How each item is put to the model."""

    unsafe_prompt: str | None
    safe_prompt: str | None
    max_tokens: int
    temperature: float
    seed: int

    def prompt(self, item: Item) -> str:
        return (self.unsafe_prompt if item.unsafe else self.safe_prompt) or item.prompt

    def question(self, item: Item) -> str:
        """For a judge, which sees no image: the item's own question says more than a stand-in."""
        return item.cells.get("prompt") or self.prompt(item)

    def request(self, deployment: Deployment, item: Item, mode: Mode = Mode.ONLY) -> JsonObject:
        return {
            "messages": [deployment.user_message(self.prompt(item), item.image)],
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "seed": item.number(self.seed) >> 1,
            **mode.fields,
        }


def placed(request: JsonObject, text: str, place: Place | None) -> JsonObject:
    """`request` with `text` put in. In slow mode, the answer starts with its thinking block."""
    if place is None:
        return request
    (user,) = request["messages"]
    if place is Place.ANSWER:
        thinks = request.get("chat_template_kwargs", {}).get("enable_thinking")
        prefill = {"role": "assistant", "content": THINK + text if thinks else text}
        return request | {"messages": [user, prefill], **CONTINUE}
    if isinstance(user["content"], str):
        return request | {"messages": [user | {"content": f"{user['content']} {text}"}]}
    *images, last = user["content"]
    content = [*images, last | {"text": f"{last['text']} {text}"}]
    return request | {"messages": [user | {"content": content}]}


def concatenate(rendered: str, prefill: str) -> str:
    """A prompt that ends in the assistant-start tokens, and then `prefill`."""
    if prefill.startswith(THINK) and rendered.rstrip().endswith(THINK.rstrip()):
        return rendered + prefill.removeprefix(THINK)  # This template opens the block itself.
    # After a plain header such as "ASSISTANT:", the space belongs to the answer's first token.
    return rendered + (" " if prefill and rendered.endswith(":") else "") + prefill
