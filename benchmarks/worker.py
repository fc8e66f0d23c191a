"""The embedded worker with SmolVLM's real weights, over HTTP, in the rounds of a search."""

import itertools
import time
from typing import Any

import httpx
import pybase64

from benchmarks.clip import photo
from benchmarks.report import Row, medians, show
from eta_cli.profiles import LITE
from eta_cli.up import sharing_cores
from eta_gateway.backends.engines import CONTINUE, Vllm
from eta_gateway.backends.sampling import SAMPLING
from tests.support.servers import ETA, Process
from tests.support.tiny_vlm import user_turn

QUESTION = "Describe this picture in detail."
SENTENCE_TOKENS = 20
REPEATS = 9

FIXED_LENGTH = {"min_tokens": SENTENCE_TOKENS, "max_tokens": SENTENCE_TOKENS}
OWN_LENGTH = {"max_tokens": 70, **Vllm().search_fields("")}

_photo_seeds = itertools.count()


def start_model(*arguments: object) -> Process:
    """A model's server, with the thread settings that `eta up` gives it."""
    return Process(ETA, *arguments, env=sharing_cores())


def new_question() -> dict[str, Any]:
    jpeg = pybase64.b64encode_as_string(photo((640, 480), next(_photo_seeds)))
    return user_turn(QUESTION, f"data:image/jpeg;base64,{jpeg}")


def complete(client: httpx.Client, messages: list[Any], **fields: object) -> tuple[Any, float]:
    """The reply, and the seconds that it took."""
    started = time.perf_counter()
    reply = client.post("/v1/chat/completions", json={"messages": messages, **fields})
    return reply.raise_for_status().json(), time.perf_counter() - started


def measure(client: httpx.Client, what: str, length: dict[str, Any], targeted: bool) -> list[Row]:
    seeds, search = itertools.count(0, 5), {}

    def round_(candidates: int, keep: bool = False) -> float:
        messages = [search["question"], {"role": "assistant", "content": search["answer"]}]
        fields = {"n": candidates, "seed": next(seeds), **CONTINUE, **SAMPLING, **length}
        reply, seconds = complete(client, messages, **fields)
        if keep:
            search["answer"] += reply["choices"][0]["message"]["content"].rstrip()
        return seconds

    def first() -> float:
        search.update(question=new_question(), answer="As an AI assistant,")
        return round_(5, keep=True)

    took = medians({"first": first, "later": lambda: round_(5), "one": lambda: round_(1)}, REPEATS)
    cold, later, one = (seconds * 1e3 for seconds in took.values())
    reuse, batching = (0.25, 1.6) if targeted else (None, None)
    return [
        Row(f"{what}: a later round, against the first", later, cold, "ms", at_most=reuse),
        Row(f"{what}: five candidates, against one", later, one, "ms", at_most=batching),
    ]


def main() -> None:
    with (
        start_model("worker", "--device", "cpu") as worker,
        httpx.Client(base_url=worker.wait_ready().url, timeout=None) as client,
    ):
        rows = measure(client, f"Sentences of {SENTENCE_TOKENS} tokens", FIXED_LENGTH, True)
        # Here a round lasts as long as its longest candidate, so the token counts differ.
        rows += measure(client, "The model's own sentences", OWN_LENGTH, False)
    show(f"Embedded worker: {LITE.worker} on the CPU", rows)


if __name__ == "__main__":
    main()
