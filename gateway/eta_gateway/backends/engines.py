"""Where serving engines differ: how each stops at a sentence, and how to tell that it continued."""

from typing import NamedTuple, Protocol

from msgspec import Struct

from eta_gateway.method.sentences import closing_mark
from eta_service.wire import JsonObject

COMPLETIONS = "/chat/completions"
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
# The commonest first. They only save work: the gateway cuts a candidate at any sentence end.
_STOPS = (". ", ".\n", ":\n", "! ", "? ", "!\n", "?\n")
# An engine fills in what is left out from the model's or its own defaults, which narrow the top-k.
_NEUTRAL = {"top_p": 1, "min_p": 0, "frequency_penalty": 0, "presence_penalty": 0}
_NEUTRAL |= {"repetition_penalty": 1}


class SampledMessage(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Token(Struct, gc=False):
    token: str


class Logprobs(Struct):
    content: list[Token] | None = None


class SampledChoice(Struct):
    message: SampledMessage
    finish_reason: str
    stop_reason: str | int | None = None
    matched_stop: str | int | None = None
    logprobs: Logprobs | None = None


class Continuation(NamedTuple):
    text: str
    """What the model added, with any stop string."""
    end_of_sequence: bool


class Engine(Protocol):
    usage_counts_every_choice: bool

    def search_fields(self, answer: str) -> JsonObject:
        """They stop it at a sentence, and leave only top-k and temperature to shape a sample."""

    def read(self, choice: SampledChoice, prefill: str, stops: list[str]) -> Continuation: ...

    def control(self, probe: JsonObject) -> tuple[JsonObject, int]:
        """A request to compare with `probe`, and by how many tokens its prompt is longer, at
        least, if the engine left the probe's last turn open."""


class Vllm:
    usage_counts_every_choice = True
    keeps_stop = "include_stop_str_in_output"
    max_stops = 4

    def search_fields(self, answer: str) -> JsonObject:
        # An answer in another script will go on ending its sentences as it has.
        stops = [*filter(None, [closing_mark(answer)]), *_STOPS]
        return {"stop": stops[: self.max_stops], self.keeps_stop: True, **_NEUTRAL}

    def read(self, choice: SampledChoice, prefill: str, stops: list[str]) -> Continuation:
        # A number is the id of one of the model's end-of-sequence tokens.
        ended = choice.finish_reason == "stop" and not isinstance(self._matched(choice), str)
        return Continuation(choice.message.content or "", ended)

    def control(self, probe: JsonObject) -> tuple[JsonObject, int]:
        return _without_flags(probe), 1

    def _matched(self, choice: SampledChoice) -> str | int | None:
        return choice.stop_reason


class Sglang(Vllm):
    keeps_stop = "no_stop_trim"
    max_stops = 32

    def _matched(self, choice: SampledChoice) -> str | int | None:
        return choice.matched_stop


class LlamaCpp:
    """It drops the stop string and does not say which one matched, so it is given only one."""

    usage_counts_every_choice = False

    def search_fields(self, answer: str) -> JsonObject:
        own = {"repeat_penalty": 1, "typical_p": 1, "top_n_sigma": -1, "dynatemp_range": 0}
        own |= {"dry_multiplier": 0, "xtc_probability": 0, "mirostat": 0}
        return {"stop": [". "], "logprobs": True, "top_logprobs": 1, **_NEUTRAL, **own}

    def read(self, choice: SampledChoice, prefill: str, stops: list[str]) -> Continuation:
        text = (choice.message.content or "").removeprefix(prefill)  # Some builds repeat it.
        if choice.finish_reason != "stop":
            return Continuation(text, False)
        # The end-of-sequence token has no text, or carries a "." held back as a possible stop.
        tokens = (choice.logprobs and choice.logprobs.content) or [Token("?")]
        last = tokens[-1].token
        if not last or (last.endswith(".") and text.endswith(".")):
            return Continuation(text, True)
        return Continuation(text + stops[0], False)

    def control(self, probe: JsonObject) -> tuple[JsonObject, int]:
        # It continues whatever the flags say, so compare with the same words in the user's turn.
        # Closing a turn and opening the next would cost more than the one token allowed here.
        words = " ".join(message["content"] for message in probe["messages"])
        return _without_flags(probe) | {"messages": [{"role": "user", "content": words}]}, -1


def _without_flags(request: JsonObject) -> JsonObject:
    return {name: value for name, value in request.items() if name not in CONTINUE}


ENGINES: dict[str, Engine] = {"vllm": Vllm(), "sglang": Sglang(), "llamacpp": LlamaCpp()}
