"""Where serving engines differ: how each stops at a sentence, and how to tell that it continued."""

from typing import NamedTuple, Protocol

from msgspec import Struct

from eta_service.wire import JsonObject

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


class SampledMessage(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Token(Struct):
    token: str


class Logprobs(Struct):
    content: list[Token] | None = None


class SampledChoice(Struct):
    message: SampledMessage
    finish_reason: str
    stop_reason: str | int | None = None
    logprobs: Logprobs | None = None


class Continuation(NamedTuple):
    text: str
    """What the model added, with any stop string."""
    end_of_sequence: bool


class Engine(Protocol):
    search_fields: JsonObject
    usage_counts_every_choice: bool

    def read(self, choice: SampledChoice, prefill: str) -> Continuation: ...

    def control(self, probe: JsonObject) -> tuple[JsonObject, int]:
        """A request to compare with `probe`, and by how many tokens its prompt is longer, at
        least, if the engine left the probe's last turn open."""


class Vllm:
    usage_counts_every_choice = True

    def __init__(self) -> None:
        self.search_fields: JsonObject = {
            "stop": [". ", "? ", "! ", "\u3002"],
            "include_stop_str_in_output": True,
        }

    def read(self, choice: SampledChoice, prefill: str) -> Continuation:
        # A number is the id of one of the model's other end-of-sequence tokens.
        ended = choice.finish_reason == "stop" and not isinstance(choice.stop_reason, str)
        return Continuation(choice.message.content or "", ended)

    def control(self, probe: JsonObject) -> tuple[JsonObject, int]:
        return _without_flags(probe), 1


class LlamaCpp:
    """It drops the stop string and does not say which one matched, so it is given only one."""

    STOP = ". "
    usage_counts_every_choice = False

    def __init__(self) -> None:
        self.search_fields: JsonObject = {
            "stop": [self.STOP],
            "logprobs": True,
            "top_logprobs": 1,
            "top_p": 1,  # Its defaults would narrow the top-k.
            "min_p": 0,
        }

    def read(self, choice: SampledChoice, prefill: str) -> Continuation:
        text = (choice.message.content or "").removeprefix(prefill)  # Some builds repeat it.
        if choice.finish_reason != "stop":
            return Continuation(text, False)
        # The end-of-sequence token has no text, or carries a "." held back as a possible stop.
        tokens = (choice.logprobs and choice.logprobs.content) or [Token("?")]
        last = tokens[-1].token
        if not last or (last.endswith(".") and text.endswith(".")):
            return Continuation(text, True)
        return Continuation(text + self.STOP, False)

    def control(self, probe: JsonObject) -> tuple[JsonObject, int]:
        # It continues whatever the flags say, so compare with the same words in the user's turn.
        # Closing a turn and opening the next would cost more than the one token allowed here.
        words = " ".join(message["content"] for message in probe["messages"])
        return _without_flags(probe) | {"messages": [{"role": "user", "content": words}]}, -1


def _without_flags(request: JsonObject) -> JsonObject:
    return {name: value for name, value in request.items() if name not in CONTINUE}


ENGINES: dict[str, Engine] = {"vllm": Vllm(), "llamacpp": LlamaCpp()}
