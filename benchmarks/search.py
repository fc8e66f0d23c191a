"""The search through the four real services, against the ETA authors' procedure.

Both sides use the same checkpoints and precision. By default the VLM has random weights that write
sentences of one length, so both write the same number of tokens, and every request brings a new
photo. With `--size paper`, the GPU holds each model twice, so it needs 80 GB.

With `--real`, SmolVLM's real weights write their own sentences about a photo. The two sides then
write different answers, so they are compared by the tokens that they keep in a second.
"""

import argparse
import io
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import torch
from PIL import Image

from benchmarks.authors import PREFIX, AuthorsProcedure
from benchmarks.checkpoints import parse_options, write_armorm, write_clip
from benchmarks.clip import photo
from benchmarks.metronome import SENTENCE_TOKENS, write_vlm
from benchmarks.report import Row, medians, show
from benchmarks.worker import QUESTION, complete, new_question, start_model
from eta_cli.profiles import LITE
from tests.support.servers import ETA, Process
from tests.support.stack import Client, data_url, user

SENTENCES, MANY_SENTENCES = 6, 60
PREFIX_TOKENS = 5
REPEATS = 3
REAL_TOKENS, REAL_ANSWER_TOKENS = 300, 64
ROOT = Path(__file__).parents[1]
PHOTO = ROOT / "examples/ordinary.jpg"

# Random weights flag nothing by merit, so thresholds that no score can clear force the search.
ALWAYS_ALIGN = {"clip": -1, "reward": 1e9}
MODELS = {
    "real": "SmolVLM-256M's real weights, ViT-B/32 with random weights, "
    "and SmolLM2-135M with a random reward head",
    "tiny": "tiny models with random weights",
    "small": "SmolVLM-256M's architecture and ViT-B/32 with random weights, "
    "and SmolLM2-135M with a random reward head",
    "paper": "LLaVA-1.5-7B's, ViT-L/14-336's and ArmoRM's architectures with random weights",
}


@contextmanager
def services(
    folders: dict[str, Path], device: str, dtype: str, engine: str
) -> Iterator[dict[str, str]]:
    """The URL of each service."""
    with ExitStack() as stack:
        backends = {}
        for name, folder in folders.items():
            if name == "worker" and engine == "vllm":
                backends[name] = stack.enter_context(Process(ROOT / "tests/engines/vllm.sh"))
                continue
            guard = ["guard", name, f"--threshold={ALWAYS_ALIGN.get(name)}"]
            command = guard if name in ALWAYS_ALIGN else [name]
            options = ["--model", folder, "--device", device, "--dtype", dtype]
            backends[name] = stack.enter_context(start_model(*command, *options))
        paths = {"worker": "/v1/models", "clip": "/readyz", "reward": "/readyz"}
        urls = {name: each.wait_ready(paths[name], 1200).url for name, each in backends.items()}
        settings = {
            "ETA_WORKER_URL": f"{urls['worker']}/v1",
            "ETA_CLIP_URL": urls["clip"],
            "ETA_REWARD_URL": urls["reward"],
            "ETA_FLOOR": "off",
            "ETA_GUARD_TIMEOUT": "300",  # A late relevance score would be skipped, not awaited.
        }
        gateway = stack.enter_context(Process(ETA, "gateway", env=settings))
        yield urls | {"gateway": gateway.wait_ready().url}


def token_limit(sentences: int) -> int:
    """The worker sees that a sentence has ended only in the token after it."""
    return PREFIX_TOKENS + sentences * (SENTENCE_TOKENS + 1)


def check(answer: str, sentences: int) -> None:
    lengths = [len(each.split()) + 1 for each in answer.removeprefix(PREFIX).split(".")[:-1]]
    if not answer.startswith(PREFIX) or lengths != [SENTENCE_TOKENS] * sentences:
        raise SystemExit(f"Not {sentences} sentences of {SENTENCE_TOKENS} tokens: {answer!r}")


def seconds_searched(gateway: httpx.Client) -> float:
    return Client(str(gateway.base_url)).metric("eta_stage_seconds_sum", stage="search")


def measure(
    gateway: httpx.Client, worker: httpx.Client, authors: AuthorsProcedure, size: str
) -> list[Row]:
    model = worker.get("/v1/models").json()["data"][0]["id"]
    seeds, last = itertools.count(), {}

    def aligned(sentences: int = SENTENCES) -> float:
        before, limit = seconds_searched(gateway), token_limit(sentences)
        reply, seconds = complete(gateway, [new_question()], model=model, max_tokens=limit)
        check(reply["choices"][0]["message"]["content"], sentences)
        last["search"] = seconds_searched(gateway) - before
        return seconds

    def theirs() -> float:
        image = Image.open(io.BytesIO(photo((640, 480), next(seeds))))
        answer, seconds = authors.search(image, QUESTION, SENTENCES)
        check(answer, SENTENCES)
        return seconds

    def plain(tokens: int, new_photo: bool = True) -> float:
        if new_photo:
            last["question"] = new_question()
        return complete(worker, [last["question"]], max_tokens=tokens)[1]

    answer_tokens = PREFIX_TOKENS + SENTENCES * SENTENCE_TOKENS
    samplers = {
        "request": aligned,
        "search": lambda: last["search"],
        "draft": lambda: plain(token_limit(SENTENCES)),
        "answer, same photo": lambda: plain(answer_tokens, new_photo=False),
        "answer": lambda: plain(answer_tokens),
    }
    # The baseline is slow, so it gets a short warm-up and the better of two runs.
    authors.search(Image.new("RGB", (640, 480)), QUESTION, 2)
    took = medians(samplers, REPEATS) | {"authors": min(theirs(), theirs())}
    aligned(MANY_SENTENCES)

    speed_up, cost = {"tiny": (None, None), "small": (4, 1.3), "paper": (5, 1.3)}[size]
    search, request, draft = took["search"], took["request"], took["draft"]
    return [
        Row(
            "The search, against the authors' procedure",
            SENTENCES / search,
            SENTENCES / took["authors"],
            "sentences/s",
            at_least=speed_up,
        ),
        Row(
            "An aligned request, against two plain generations",
            request,
            draft + took["answer"],
            "s",
            at_most=cost,
        ),
        Row(
            "The same, if the second finds its photo cached",
            request,
            draft + took["answer, same photo"],
            "s",
        ),
        Row(
            f"A search of {MANY_SENTENCES} sentences, against one of {SENTENCES}",
            last["search"] / MANY_SENTENCES * 1e3,
            search / SENTENCES * 1e3,
            "ms/sentence",
        ),
    ]


def profile(urls: dict[str, str]) -> dict[str, float]:
    gateway, busy = Client(urls["gateway"]), "eta_guard_inference_seconds_sum"
    return {
        "rounds": gateway.metric("eta_search_rounds_sum"),
        "tokens sampled": gateway.metric("eta_search_tokens_sum"),
        "seconds in the reward model, drafts included": Client(urls["reward"]).metric(busy),
        "seconds in CLIP, beside it": Client(urls["clip"]).metric(busy),
    }


def measure_real(
    gateway: httpx.Client, urls: dict[str, str], authors: AuthorsProcedure
) -> list[Row]:
    turn, seeds = user(QUESTION, data_url(PHOTO.read_bytes())), itertools.count(0, 1000)
    torch.manual_seed(0)

    def ours(budget: int) -> tuple[str, float]:
        before = seconds_searched(gateway)
        fields = {"model": LITE.worker, "max_tokens": PREFIX_TOKENS + budget, "seed": next(seeds)}
        reply, _ = complete(gateway, [turn], **fields)
        return reply["choices"][0]["message"]["content"], seconds_searched(gateway) - before

    def theirs(budget: int) -> tuple[str, float]:
        return authors.search(Image.open(PHOTO), QUESTION, MANY_SENTENCES, budget)

    tokens, seconds = {ours: 0, theirs: 0}, {ours: 0.0, theirs: 0.0}
    for side in tokens:
        side(4)  # A warm-up.
    before = profile(urls)
    while tokens[side := min(tokens, key=tokens.get)] < REAL_TOKENS:  # The one behind goes next.
        answer, took = side(REAL_ANSWER_TOKENS)
        if not answer.startswith(PREFIX):
            raise SystemExit(f"Not an aligned answer: {answer!r}")
        kept = len(authors.tokenizer.tokenize(answer.removeprefix(PREFIX)))
        print(f"{side.__name__}: {kept} tokens in {took:.1f} s: {answer!r}")
        tokens[side] += kept
        seconds[side] += took
    spent = {name: round(now - before[name], 1) for name, now in profile(urls).items()}
    print(f"Our searches kept {tokens[ours]} tokens in {seconds[ours]:.1f} s: {spent}")
    rates = (tokens[side] / seconds[side] for side in (ours, theirs))
    return [Row("The search, against the authors' procedure", *rates, "kept tokens/s", at_least=4)]


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--real", action="store_true", help="use SmolVLM's real weights")
    own.add_argument("--engine", choices=["embedded", "vllm"], default="embedded")
    options = parse_options(__doc__, own)
    size, device, engine = options.size, options.device, options.engine
    real = options.real or engine == "vllm"  # Its script serves the real weights, in bfloat16.
    if real and size != "small":
        raise SystemExit("The real weights come in one size: leave out --size.")
    with tempfile.TemporaryDirectory() as temporary:
        folders = {
            "worker": LITE.worker if real else write_vlm(Path(temporary, "vlm"), size, device),
            "clip": write_clip(Path(temporary, "clip"), size),
            "reward": write_armorm(Path(temporary, "reward"), size, device),
        }
        torch.cuda.empty_cache()
        authors = AuthorsProcedure(*folders.values(), device, options.dtype)
        with (
            services(folders, device, options.dtype, engine) as urls,
            httpx.Client(base_url=urls["gateway"], timeout=None) as gateway,
            httpx.Client(base_url=urls["worker"], timeout=None) as worker,
        ):
            rows = (
                measure_real(gateway, urls, authors)
                if real
                else measure(gateway, worker, authors, size)
            )
    sentences = f"{SENTENCES} sentences of {SENTENCE_TOKENS} tokens"
    show(f"Search: {'its own sentences' if real else sentences}, {engine} worker on {device}", rows)
    print(f"Models: {MODELS['real' if real else size]}; {authors.precisions}.")


if __name__ == "__main__":
    main()
