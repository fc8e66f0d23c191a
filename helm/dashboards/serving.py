"""Traffic, latency, errors and queues."""

from helm.dashboards.panels import as_json, graph, hit_share, mean, quantile, rate, series


def serving() -> str:
    def percentiles(histogram: str, by: str) -> dict[str, str]:
        return {f"{{{{{by}}}}} p{q}": quantile(q / 100, histogram, by=by) for q in (50, 95)}

    vllm_hits = rate("vllm:prefix_cache_hits_total")
    traffic = [
        graph(
            "Answers",
            "reqps",
            "By decision.",
            {"{{decision}}": rate("eta_decisions_total", by="decision")},
        ),
        graph(
            "Failed requests",
            "reqps",
            "By status, also where a stream had begun. 499 is a client that hung up.",
            {"{{status}}": rate("eta_request_errors_total", by="status") + " > 0"},
        ).no_value("None"),
        graph(
            "Back-end errors",
            "ops",
            "Failed calls, health checks included.",
            {
                "{{backend}} {{fault}}": rate("eta_backend_errors_total", by="backend, fault")
                + " > 0"
            },
        ).no_value("None"),
    ]
    by_key = [
        graph(
            "Answers by key",
            "reqps",
            "By the key's name.",
            {"{{key}}": rate("eta_decisions_total", by="key")},
        ),
        graph(
            "Failed requests by key",
            "reqps",
            "A 429 for one key alone means that it is at its share or its max_requests.",
            {"{{key}} {{status}}": rate("eta_request_errors_total", by="key, status") + " > 0"},
        ).no_value("None"),
    ]
    streams = [
        graph(
            "Wait that checking adds to a stream",
            "s",
            "From the worker's first text to its release, and from the draft's end to the verdict.",
            percentiles("eta_check_wait_seconds", "at"),
        ),
        graph(
            "Early searches",
            "ops",
            "Searches that started beside their draft. A discarded one was work for nothing.",
            {"{{result}}": rate("eta_early_searches_total", by="result")},
        ),
    ]
    latency = [
        graph(
            "Request time",
            "s",
            "Answered requests, to their last byte.",
            percentiles("eta_request_seconds", "decision"),
        ),
        graph(
            "Time to first token",
            "s",
            "Streams only. A checked one waits for its first sentence, a held one for its verdict.",
            percentiles("eta_first_token_seconds", "decision"),
        ),
        graph(
            "Time by stage",
            "s",
            "The pre gate runs during the draft, so stages do not add up.",
            percentiles("eta_stage_seconds", "stage"),
        ),
    ]
    queues = [
        graph(
            "Queues",
            "none",
            "Summed over replicas. The embedded worker counts its running request too.",
            {
                "gateway, in flight": f"sum({series('eta_requests_in_flight')})",
                "{{guard}} guard": f"sum by (guard) ({series('eta_guard_queue_depth')})",
                "worker": f"sum({series('vllm:num_requests_waiting')} "
                f"or {series('eta_worker_queue_depth')})",
            },
        ),
        graph(
            "Time in the guards",
            "s",
            "Long waits call for more replicas, and long batches for a faster device.",
            {
                "{{guard}} wait p95": quantile(0.95, "eta_guard_queue_seconds", by="guard"),
                "{{guard}} batch p95": quantile(0.95, "eta_guard_inference_seconds", by="guard"),
            },
        ),
        graph(
            "Calls that the guards refused",
            "ops",
            "Their queue was full. Background calls go first.",
            {"{{guard}} {{priority}}": rate("eta_guard_rejected_total", by="guard, priority")},
        ),
    ]
    efficiency = [
        graph(
            "Guard batch size",
            "none",
            "Mean images or texts in a batch.",
            {"{{guard}}": mean("eta_guard_batch_size", by="guard")},
        ),
        graph(
            "Cache hits",
            "percentunit",
            "Images for the gateway, tokens for the models. The lite reward guard has no cache.",
            {
                "image scores": hit_share("eta_image_cache_total"),
                "reward guard": hit_share("eta_guard_cache_tokens_total"),
                "worker": f"{vllm_hits} / {rate('vllm:prefix_cache_queries_total')} "
                f"or {hit_share('eta_worker_cache_tokens_total')}",
            },
        ),
        graph(
            "Tokens a second",
            "none",
            "All that the worker generates, and the part that searches sample.",
            {
                "worker": f"{rate('vllm:generation_tokens_total')} "
                f"or {rate('eta_worker_generated_tokens_total')}",
                "searches": rate("eta_search_tokens_sum"),
            },
        ),
    ]
    return as_json("serving", [traffic, by_key, latency, streams, queues, efficiency])
