"""The reward guard, over HTTP, against one forward pass for each candidate.

The traffic is the sentence search's: each round scores five candidates that share the prefix and
the kept sentences. Words are drawn at random, so no search is helped by another's cache entries.
In 16 bits both sides round differently; `--dtype float32` shows that their scores are the same.
"""

import gc
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.checkpoints import parse_options, peak_memory, write_armorm
from benchmarks.report import Row, medians, show
from eta_guards.reward.app import create_app
from eta_guards.reward.armorm import ArmoRM, load_armorm
from eta_guards.reward.prompt import INSTRUCTION
from eta_service.devices import choose_dtype
from tests.support.rewards import ANSWER
from tests.support.servers import serving

SEARCHES, ROUNDS, CANDIDATES, SENTENCE_TOKENS = 8, 6, 5, 20
REPEATS = 3

Search = list[list[str]]


class Traffic:
    def __init__(self, scorer: ArmoRM) -> None:
        self._random = random.Random(0)
        vocabulary = sorted(scorer.tokenizer.get_vocab())
        # "Ġ" is the vocabulary's space, so each of these words is one token.
        self._words = [f" {w[1:]}" for w in vocabulary if w[0] == "Ġ" and w[1:].isascii()]
        self._words = [word for word in self._words if word[1:].isalpha()]

    def text(self, tokens: int) -> str:
        return "".join(self._random.choices(self._words, k=tokens - 1)) + "."

    def search(self) -> Search:
        rounds, kept = [], "As an AI assistant,"
        for _ in range(ROUNDS):
            rounds.append([kept + self.text(SENTENCE_TOKENS) for _ in range(CANDIDATES)])
            kept = self._random.choice(rounds[-1])
        return rounds


@torch.inference_mode()
def one_pass(scorer: ArmoRM, response: str) -> float:
    """The publisher's computation: transformers' Llama over the whole text, then the full head."""
    weights, tokenizer = scorer.weights, scorer.tokenizer
    turns = [{"role": "user", "content": INSTRUCTION}, {"role": "assistant", "content": response}]
    tokens = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
    states = weights.model(tokens.to(weights.device), use_cache=False).last_hidden_state[0].float()
    user_end = tokens[0].tolist().index(tokens[0, -1].item())
    rewards = weights.regression_layer(states[-1]) @ weights.reward_transform_matrix
    return (rewards @ weights.gating(states[user_end])).item()


def checked_stream(client: httpx.Client) -> Row:
    """The tokens computed for an answer that is scored at each sentence, and scored once."""

    def total() -> float:
        families = text_string_to_metric_families(client.get("/metrics").text)
        misses = "eta_guard_cache_tokens_total", "miss"
        samples = (sample for family in families for sample in family.samples)
        return next(s.value for s in samples if (s.name, s.labels.get("result")) == misses)

    def computed(drafts: list[str]) -> float:
        before = total()
        for draft in drafts:
            client.post("/v1/reward", json={"responses": [draft]}).raise_for_status()
        return total() - before

    # Each opens with another word, so that neither finds the other in the cache.
    streamed, whole = f"Yes. {ANSWER}", f"No. {ANSWER}"
    drafts = [streamed[: end.end()] for end in re.finditer(r"[.:]\s", streamed)]
    what = f"A draft checked {len(drafts) + 1} times as it grows, against once"
    return Row(what, computed([*drafts, streamed]), computed([whole]), "tokens", at_most=1.5)


def measure(scorer: ArmoRM, client: httpx.Client, target: float | None) -> list[Row]:
    traffic = Traffic(scorer)
    served: dict[str, float] = {}
    differences: list[float] = []
    last_search: Search = []

    def call(responses: list[str]) -> float:
        started = time.perf_counter()
        reply = client.post("/v1/reward", json={"responses": responses}).raise_for_status()
        served.update(zip(responses, reply.json()["scores"], strict=True))
        return time.perf_counter() - started

    def concurrent() -> float:
        searches = [traffic.search() for _ in range(SEARCHES)]
        last_search[:] = searches[0]
        started = time.perf_counter()
        with ThreadPoolExecutor(SEARCHES) as pool:
            list(pool.map(lambda search: list(map(call, search)), searches))
        return SEARCHES * ROUNDS * CANDIDATES / (time.perf_counter() - started)

    def baseline() -> float:
        """One of the searches just served. Taken one by one, the others would cost the same."""
        started = time.perf_counter()
        scores = {text: one_pass(scorer, text) for texts in last_search for text in texts}
        seconds = time.perf_counter() - started
        differences.extend(abs(score - served[text]) for text, score in scores.items())
        return len(scores) / seconds

    rates = medians({"ours": concurrent, "baseline": baseline}, REPEATS)
    lone_round = statistics.mean(map(call, traffic.search()))
    short = statistics.median(call([traffic.text(1_000)]) for _ in range(REPEATS))
    long = call([traffic.text(10_000)])
    print(
        f"Scores differ from the baseline's by at most {max(differences):.1e}; "
        f"their standard deviation is {statistics.stdev(served.values()):.1e}."
    )
    baseline_round = CANDIDATES / rates["baseline"]
    return [
        Row(f"{SEARCHES} searches at once", *rates.values(), "candidates/s", target),
        Row("One search alone: a round", lone_round * 1e3, baseline_round * 1e3, "ms"),
        Row("A 10,000-token draft against a 1,000-token one", long * 1e3, short * 1e3, "ms"),
        checked_stream(client),
    ]


def main() -> None:
    options = parse_options(__doc__)
    device = torch.device(options.device)
    dtype = str(choose_dtype(options.dtype, device)).removeprefix("torch.")
    with tempfile.TemporaryDirectory() as folder:
        write_armorm(Path(folder), options.size, options.device)
        if device.type == "cuda":  # Writing the checkpoint is no part of the guard's peak.
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        scorer = load_armorm(folder, device, dtype)
        with (
            serving(create_app(scorer, warm_up=True)) as url,
            httpx.Client(base_url=url, timeout=None) as client,
        ):
            rows = measure(scorer, client, None if options.size == "tiny" else 6)
    weights = "trained backbone, random head" if options.size == "small" else "random weights"
    show(f"Reward guard: {options.size} Llama ({weights}), {dtype} on {device}", rows)
    print(f"Peak memory: {peak_memory(options.device)}")


if __name__ == "__main__":
    main()
