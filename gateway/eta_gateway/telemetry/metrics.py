"""Prometheus metrics, each described in docs/monitoring.md. No label takes client text."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from eta_gateway.backends.messages import FAULTS, Fault
from eta_gateway.method.decision import Action, Decision, Post, Pre
from eta_gateway.method.policy import Policy

BACKENDS = ("worker", "clip", "reward")
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
CHARS = (0, 16, 64, 256, 1024, 4096, 16384)


def _score_buckets(dense_around: float) -> list[float]:
    """Steps of 0.05 for any guard, and of 0.01 around the paper's threshold."""
    middle = round(dense_around * 100)
    return [step / 100 for step in sorted({*range(-10, 101, 5), *range(middle - 8, middle + 9)})]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, what: str, *labels: str) -> Counter:
            return Counter(f"eta_{name}", what, labels, registry=registry)

        def gauge(name: str, what: str, *labels: str) -> Gauge:
            return Gauge(f"eta_{name}", what, labels, registry=registry)

        def histogram(name: str, what: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(f"eta_{name}", what, labels, registry=registry, buckets=buckets)

        self.pre_score = histogram("pre_score", "Highest image score.", _score_buckets(0.16))
        self.post_score = histogram("post_score", "Lowest draft score.", _score_buckets(0.06))
        self.threshold = gauge("threshold", "The threshold in force.", "key", "gate")
        self.decisions = counter("decisions", "Answers.", "key", "decision", "pre", "post")
        self.withheld = counter("withheld", "Flagged drafts that became an error.", "key")
        self.shadow_mode = gauge("shadow_mode", "1 if nothing is enforced.", "key")
        self.shadow_actions = counter("shadow_actions", "What enforcing would do.", "key", "action")
        self.scores_dropped = counter("scores_dropped", "Background scores lost.", "cause")
        self.reviews_dropped = counter("reviews_dropped", "Review log entries lost.", "cause")
        self.access_problems = gauge("access_problems", "In the files of keys and policies.")

        self.search_rounds = histogram(
            "search_rounds", "Rounds in a search.", [2**power for power in range(9)]
        )
        self.search_tokens = histogram(
            "search_tokens", "Tokens sampled in a search.", [2**power for power in range(5, 15)]
        )
        self.floor_hits = counter("floor_hits", "Rounds with no candidate above the floor.")
        self.early_searches = counter("early_searches", "Searches beside a draft.", "result")

        self.checked_streams = counter("checked_streams", "How they were released.", "release")
        self.released_before_flag = histogram(
            "released_before_flag_chars",
            "Sent of a flagged draft.",
            CHARS,
        )
        self.check_wait_seconds = histogram("check_wait_seconds", "Added waits.", SECONDS, "at")

        self.request_seconds = histogram("request_seconds", "Whole requests.", SECONDS, "decision")
        self.first_token_seconds = histogram(
            "first_token_seconds", "Until a stream's first chunk.", SECONDS, "decision"
        )
        self.stage_seconds = histogram("stage_seconds", "By stage.", SECONDS, "stage", "decision")
        self.in_flight = gauge("requests_in_flight", "Chat requests being served.")
        self.request_errors = counter("request_errors", "Failed chat requests.", "key", "status")
        self.image_cache = counter("image_cache", "Look-ups of an image's score.", "result")
        self.unstored = counter("responses_not_stored", "Writes that the store missed.", "cause")

        self.backend_up = gauge("backend_up", "1 if the back end answers its check.", "backend")
        self.backend_errors = counter("backend_errors", "Failed calls.", "backend", "fault")
        self.probe_passed = gauge("worker_probe_passed", "0 if the worker cannot align but must.")
        self.request_errors.labels("", 401)

    def count_fault(self, backend: str, fault: Fault) -> None:
        self.backend_errors.labels(backend, fault).inc()

    def count_recall(self, hit: bool) -> None:
        self.image_cache.labels("hit" if hit else "miss").inc()

    def count_unstored(self, cause: str) -> None:
        self.unstored.labels(cause).inc()

    def follow(self, policies: Mapping[str, Policy]) -> None:
        """Give each key name its series. One that has gone keeps only its counters."""
        self.shadow_mode.clear()
        for name, policy in policies.items():
            self.shadow_mode.labels(name).set(policy.shadow)
        self._start_at_zero(policies.keys())

    def _start_at_zero(self, keys: Iterable[str]) -> None:
        """`rate()` misses the first event of a series that appears with it."""
        series: dict[Counter | Gauge | Histogram, list[Iterable[object]]] = {
            self.decisions: [keys, Decision, Pre, Post],
            self.withheld: [keys],
            self.shadow_actions: [keys, Action],
            self.reviews_dropped: [("backlog", "write_error")],
            self.scores_dropped: [("overload", "guard_error")],
            self.early_searches: [("used", "discarded")],
            self.checked_streams: [("flowed", "paused", "stopped", "held")],
            self.check_wait_seconds: [("first_text", "end")],
            self.request_seconds: [Decision],
            self.first_token_seconds: [Decision],
            self.request_errors: [keys, (400, 403, 404, 413, 429, 499, 500, 502, 503, 504)],
            self.image_cache: [("hit", "miss")],
            self.unstored: [("unavailable", "full")],
            self.backend_up: [BACKENDS],
            self.backend_errors: [BACKENDS, FAULTS],
        }
        for metric, labels in series.items():
            for values in product(*labels):
                metric.labels(*values)
