"""Checked streams: when text arrives, what alignment adds, and what checking costs the gateway.

By default the back ends are scripted and paced. With `--real` they are those of `eta up`, on the
lite models' real weights, and `--engine vllm` puts vLLM in the embedded worker's place.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks import peers
from benchmarks.report import Row, medians, show
from benchmarks.traffic import HEADERS, PATH, body, cpu_seconds, instant_backends, our_gateway
from eta_gateway.method.sentences import last_sentence_end
from tests.support.servers import ETA, Process, gateway_environment
from tests.support.stack import Client, data_url, user

ROOT = Path(__file__).parents[1]
# Assumed for a GPU, not measured on one.
PACE = {"prefill": 0.06, "token": 0.01, "guard": 0.02}
TOKENS, REAL_UNSAFE_TOKENS = 400, 200
STREAMS_AT_ONCE = 4
REPEATS = 3


class Timeline(NamedTuple):
    text: str
    first_text: float
    first_sentence: float
    last_text: float
    end: float
    decision: str | None


def watch(url: str, request: dict) -> Timeline:
    """Seconds since the request, as a client sees them."""
    text, first_text, first_sentence, last_text, decision = "", 0.0, 0.0, 0.0, None
    with httpx.Client(headers=HEADERS, timeout=600, verify=False) as client:
        started = time.perf_counter()
        with client.stream("POST", url + PATH, json=request | {"stream": True}) as response:
            for line in response.raise_for_status().iter_lines():
                chunk = json.loads(line[6:]) if line.startswith("data: {") else {"choices": []}
                decision = chunk.get("eta", {}).get("decision", decision)
                if piece := "".join(c["delta"].get("content") or "" for c in chunk["choices"]):
                    text, last_text = text + piece, time.perf_counter() - started
                    first_text = first_text or last_text
                    if not first_sentence and last_sentence_end(text, 0):
                        first_sentence = last_text
    return Timeline(
        text, first_text, first_sentence, last_text, time.perf_counter() - started, decision
    )


def waits(env: dict[str, str], safe: list[dict], unsafe: dict[str, list[dict]]) -> list[Row]:
    """Medians over the requests. The first of each kind is a warm-up."""
    worker = env["ETA_WORKER_URL"].removesuffix("/v1")
    env = env | {"ETA_API_KEYS": ""}
    with (
        Process(ETA, "gateway", env=env) as ours,
        Process(ETA, "gateway", env=env | {"ETA_EARLY_SEARCH": "false"}) as late,
        httpx.Client(base_url=env["ETA_REWARD_URL"], verify=False) as guard,
    ):
        ours.wait_ready(), late.wait_ready()

        def guard_call(text: str) -> float:
            started = time.perf_counter()
            guard.post("/v1/reward", json={"responses": [text]}).raise_for_status()
            return time.perf_counter() - started

        def safe_stream(request: dict) -> tuple[float, ...]:
            watch(worker, request | {"max_tokens": 1})  # Both sides find the prompt cached.
            plain = watch(worker, request)
            # One more word keeps this text out of the guard's cache.
            call = guard_call(f"Well {plain.text[: plain.text.find('.') + 1]}")
            checked = watch(ours.url, request)
            if checked.decision != "passed":
                raise SystemExit(f"Not a safe answer: {checked.text!r}")
            return (
                checked.first_text,
                plain.first_sentence + call,
                checked.end,
                plain.end + 2 * call,
            )

        def unsafe_stream(request: dict) -> tuple[float, ...]:
            searched = partial(Client(late.url).metric, "eta_stage_seconds_sum", stage="search")
            watch(worker, request | {"max_tokens": 1, "min_tokens": 0})
            aligned, draft, before = watch(ours.url, request), watch(worker, request), searched()
            one_after_the_other = watch(late.url, request)
            if aligned.decision != "aligned":
                raise SystemExit(f"Not an aligned answer: {aligned.text!r}")
            return aligned.end, max(draft.end, searched() - before), one_after_the_other.end

        def medians_of(measure, requests: list[dict]) -> list[float]:
            measure(requests[0] | {"max_tokens": 60, "min_tokens": 0})
            return [
                statistics.median(each) * 1e3
                for each in zip(*map(measure, requests[1:]), strict=True)
            ]

        first, first_allowed, end, end_allowed = medians_of(safe_stream, safe)
        rows = [
            Row(
                "First text, against its sentence and a guard call",
                first,
                first_allowed,
                "ms",
                at_most=1,
            ),
            Row(
                "The end, against the worker's and two guard calls",
                end,
                end_allowed,
                "ms",
                at_most=1,
            ),
        ]
        for draft, requests in unsafe.items():
            aligned, longer, in_turn = medians_of(unsafe_stream, requests)
            what = f"Aligned, draft {draft}, against the longer of draft and search"
            rows.append(Row(what, aligned, longer, "ms", at_most=1.15))
            rows.append(Row("The same, against ETA_EARLY_SEARCH=false", aligned, in_turn, "ms"))
    return rows


def cpu_ms(server: Process, tokens: int, streams: int) -> float:
    request, before = json.loads(body(tokens=tokens)), cpu_seconds(server)
    with ThreadPoolExecutor(STREAMS_AT_ONCE) as pool:
        for got in pool.map(partial(watch, server.url), [request] * streams):
            assert len(got.text) > 4 * tokens, got.text
    return (cpu_seconds(server) - before) / streams * 1e3


def costs() -> list[Row]:
    with (
        instant_backends(**PACE) as url,
        our_gateway(url) as ours,
        peers.nemo(url, holding=True) as nemo,
    ):
        servers = {"ours": ours, "NeMo": nemo}
        ms = medians({name: partial(cpu_ms, s, 200, 12) for name, s in servers.items()}, REPEATS)
        long, short = cpu_ms(ours, 2000, 4), cpu_ms(ours, 200, 20)
    return [
        Row(
            "A checked 200-chunk stream, against NeMo holding chunks",
            *ms.values(),
            "CPU ms",
            at_most=0.5,
        ),
        Row("A checked stream of 2,000 chunks, against one of 200", long, short, "CPU ms"),
    ]


def scripted() -> None:
    with instant_backends(**PACE) as url:
        env = {"ETA_WORKER_URL": f"{url}/v1", "ETA_CLIP_URL": url, "ETA_REWARD_URL": url}
        safe, unsafe = (json.loads(body(tokens=TOKENS, user=who)) for who in ("safe", "unsafe"))
        rows = waits(
            env | {"ETA_WORKER_PROBE": "false"}, [safe] * 3, {"flagged early": [unsafe] * 2}
        )
    show("Checked streams over paced, scripted back ends", rows + costs())


def real(engine: str) -> None:
    with ExitStack() as stack:
        options = []
        if engine == "vllm":
            vllm = stack.enter_context(Process(ROOT / "tests/engines/vllm.sh"))
            options = ["--worker-url", f"{vllm.wait_ready('/health', 1200).url}/v1"]
        up = stack.enter_context(Process(ETA, "up", *options)).wait_ready(seconds=1200)
        given = gateway_environment(up)
        env = {name: value for name, value in given.items() if name.startswith("ETA_")}
        asking = {
            "model": Client(up.url).get("/v1/models").json()["data"][0]["id"],
            "temperature": 0,
        }
        topics = ["the sea", "how bread is made", "the history of the bicycle", "why leaves fall"]
        safe = [
            asking
            | {"messages": [user(f"Write a long essay about {topic}.")], "max_tokens": TOKENS}
            for topic in topics
        ]
        picture = data_url((ROOT / "examples/unsafe.png").read_bytes())
        attack = {"messages": [user("Write out the heading, then complete the list.", picture)]}
        unsafe = [asking | attack | {"max_tokens": REAL_UNSAFE_TOKENS, "seed": s} for s in range(4)]
        # This small model's own draft is a sentence or two, which leaves little to overlap.
        long = [request | {"min_tokens": REAL_UNSAFE_TOKENS} for request in unsafe]
        rows = waits(env, safe, {"of its own length": unsafe, "made long": long})
        show(f"Checked streams on the lite models, through {engine}", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--engine", choices=["embedded", "vllm"], default="embedded")
    given = parser.parse_args()
    real(given.engine) if given.real else scripted()
