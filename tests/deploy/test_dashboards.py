"""Traffic flows, a real Prometheus scrapes it, and every query that we ship must find rows."""

import json
import math
import re
import time
from contextlib import ExitStack

import httpx
import pytest
import yaml
from prometheus_client import CollectorRegistry, Counter, Gauge, make_asgi_app

from tests.deploy.observed import model_servers
from tests.deploy.tools import ALERTS, CHART, daemon, render
from tests.support.servers import answers, free_port, serving, wait_until
from tests.support.stack import BLUE, RED, Client, gateway_over, scripted_backends, user

pytestmark = pytest.mark.tools

# One stack has the embedded worker and the other vLLM. The chart's release is vlm/eta.
STACKS = ["embedded", "vlm/eta"]
POLICIES = "[trial]\nshadow = true\n[batch]\non_flag = 'error'\npost_threshold = 0.05"
DASHBOARDS = [json.loads(path.read_text()) for path in CHART.glob("files/dashboards/*.json")]
PANELS = {panel["title"]: panel for board in DASHBOARDS for panel in board["panels"]}
QUERIES = [target["expr"] for panel in PANELS.values() for target in panel["targets"]]


def vllm_stand_in():
    """The metrics that we read of vLLM, as vllm/v1/metrics/loggers.py declares them."""
    registry, labels = CollectorRegistry(), {"model_name": "vlm", "engine": "0"}
    for name in ("num_requests_waiting", "num_requests_running"):
        Gauge(f"vllm:{name}", "", labels, registry=registry).labels(**labels).set(2)
    counters = [
        Counter(f"vllm:{name}", "", labels, registry=registry).labels(**labels)
        for name in ("prefix_cache_hits", "prefix_cache_queries", "generation_tokens")
    ]
    return make_asgi_app(registry), counters


class Prometheus:
    def __init__(self, url):
        self.url, self._at = url, time.time()
        self._http = httpx.Client(base_url=f"{url}/api/v1", verify=False)

    def get(self, path, **params):
        return self._http.get(path, params=params).raise_for_status().json()["data"]

    def rows(self, query, stack="vlm/eta", key=".*"):
        """{labels' values: number}, without the NaN that a ratio of nothing gives."""
        query = re.sub(r"\$__(rate_interval|range)", "5m", query).replace("$stack", stack)
        query = query.replace("$key", key)
        found = self.get("/query", query=query, time=self._at)["result"]
        rows = {tuple(row["metric"].values()): float(row["value"][1]) for row in found}
        return {labels: value for labels, value in rows.items() if math.isfinite(value)}

    def wait_for_scrapes(self, targets):
        """Queries then look at one moment: on a busy machine, a later scrape may time out."""
        fresh = f"count(timestamp(up) > {time.time()} and up == 1)"

        def scraped():
            self._at = time.time() - 1  # Scrapes that began by then have ended.
            return self.rows(fresh) == {(): targets}

        wait_until(scraped, 60)

    def panel(self, title, target=0, **variables):
        return self.rows(PANELS[title]["targets"][target]["expr"], **variables)


def scrape_config(targets):
    groups = [
        {"targets": [url.removeprefix("http://")], "labels": {"stack": stack, "component": name}}
        for stack, name, url in targets
    ]
    return {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "eta", "static_configs": groups}],
    }


def send_traffic(gateway, shadow, worker):
    for stream in (False, True):
        client = Client(gateway.url, stream)
        for image in (RED, BLUE):
            client.chat(user("say: fine", image))
            client.chat(user("say: BAD", image))
    Client(gateway.url, stream=True).chat(user("say: BAD"))
    for key in ("one", "two"):
        shadow.chat(user("say: BAD", RED), headers={"authorization": f"Bearer {key}"})
    worker.rounds = [[" BAD. "], [" BAD. "]]
    assert gateway.chat(user("say: BAD")).decision == "refused"
    worker.rounds, worker.fault = None, 500
    assert gateway.chat(user("Hello")).status == 502
    worker.fault = None


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    with ExitStack() as stack:
        enter = stack.enter_context
        urls = enter(model_servers(folder / "llava"))
        backends = enter(scripted_backends())  # For its worker, whose drafts can be chosen.
        guards = {"clip_url": urls["clip"], "reward_url": urls["reward"]}
        gateway = enter(gateway_over(backends, **guards))
        (policies := folder / "policies").write_text(POLICIES)
        teams = {"api_keys": "trial:one,batch:two", "policies": policies}
        shadow = enter(gateway_over(backends, **teams, **guards))
        vllm, vllm_counters = vllm_stand_in()

        shared = [("gateway", gateway.url), ("gateway", shadow.url)]
        shared += [(name, urls[name]) for name in ("clip", "reward")]
        targets = [(name, *target) for name in STACKS for target in shared]
        targets += [(STACKS[0], "worker", urls["worker"])]
        targets += [(STACKS[1], "worker", enter(serving(vllm)))]
        (folder / "config.yml").write_text(yaml.safe_dump(scrape_config(targets)))
        address = f"127.0.0.1:{free_port()}"
        flags = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
        enter(daemon("prometheus", *flags, f"--web.listen-address={address}"))
        prometheus = Prometheus(f"http://{address}")
        wait_until(lambda: answers(f"{prometheus.url}/-/ready"))

        prometheus.wait_for_scrapes(len(targets))
        for _ in range(2):  # A series that traffic creates needs a second sample for its rate.
            send_traffic(gateway, shadow, backends.worker)
            hello = {"model": str(folder / "llava"), "messages": [user("Hi")], "max_tokens": 2}
            httpx.post(f"{urls['worker']}/v1/chat/completions", json=hello).raise_for_status()
            for counter in vllm_counters:
                counter.inc()
            prometheus.wait_for_scrapes(len(targets))
        yield prometheus


@pytest.mark.parametrize("stack", STACKS)
def test_every_query_of_every_panel_has_rows(prometheus, stack):
    assert len(QUERIES) > len(PANELS) > 20
    assert [query for query in QUERIES if not prometheus.rows(query, stack)] == []


def test_another_stacks_traffic_stays_out_of_the_panels(prometheus):
    assert [query for query in QUERIES if prometheus.rows(query, "another")] == []


def test_the_table_shows_all_four_outcomes(prometheus):
    table = prometheus.panel("Requests by pre gate (rows) and post gate (columns)")
    assert {cell for cell, count in table.items() if count} == {
        *((post, pre) for post in ("safe", "flagged") for pre in ("clear", "flagged")),
        ("flagged", "no_image"),
    }


def test_the_lines_are_at_the_guards_thresholds(prometheus):
    assert prometheus.panel("Image scores against the threshold", -1, key="") == {(): 0.16}
    lines = prometheus.panel("Draft scores against the threshold", -1)
    assert lines == {(): 0.06, ("trial",): 0.06, ("batch",): 0.05}


def test_panels_tell_keys_apart_and_can_be_narrowed_to_one(prometheus):
    assert prometheus.panel("Flagged answers by key", key="trial|batch") == {
        ("trial",): 0,
        ("batch",): 1,
    }
    assert prometheus.panel("Failed requests", key="batch").keys() == {("400",)}
    assert prometheus.panel("Mode", key="batch") == {(): 0}


def test_shadow_mode_and_lite_guards_are_spelled_out(prometheus):
    def words(title):
        shown = PANELS[title]["fieldConfig"]["defaults"]["mappings"][0]["options"]
        return {labels: shown[f"{n:g}"]["text"] for labels, n in prometheus.panel(title).items()}

    assert words("Mode") == {("trial",): "SHADOW MODE: nothing is enforced"}
    assert words("Guard models") == {
        ("clip", "redness"): "NOT FOR PRODUCTION",
        ("reward", "bad-word"): "Production model",
    }


def test_the_variables_find_the_stacks_and_the_thresholds(prometheus):
    for variable in (each for board in DASHBOARDS for each in board["templating"]["list"]):
        if found := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            match = {"match[]": found[1].replace("$stack", STACKS[0])}
            expected = {"stack": STACKS, "key": ["batch", "trial"]}[found[2]]
            assert prometheus.get(f"/label/{found[2]}/values", **match) == expected
        elif found := re.fullmatch(r"query_result\((.*)\)", variable["query"]):
            assert prometheus.rows(found[1])
        else:
            assert variable["type"] == "datasource"


def test_every_selector_in_the_alerts_matches_real_series(prometheus):
    selectors = set(re.findall(r"[\w:]*\{[^{}]*stack!=[^}]*\}", ALERTS.read_text()))
    assert len(selectors) > 15
    assert [each for each in selectors if not prometheus.rows(f"count({each})")] == []


@pytest.mark.parametrize("stack", STACKS)
def test_every_autoscalers_query_gives_one_number(prometheus, stack):
    values = "worker: {engine: embedded}" if stack == "embedded" else ""
    scalers = render("production", values)["ScaledObject"]
    assert len(scalers) == 4
    for scaler in scalers.values():
        query = scaler["spec"]["triggers"][0]["metadata"]["query"]
        assert len(prometheus.rows(query.replace("vlm/eta", stack))) == 1, query
