"""The Compose files, as Docker Compose itself resolves them."""

import re
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.deploy.stacks import chart_servers, compose_servers
from tests.deploy.tools import (
    ALERTS,
    CHART,
    ON_GPUS,
    ROOT,
    ToolError,
    compose,
    container,
    render,
    run,
)

pytestmark = pytest.mark.tools

BACKENDS = {"worker", "clip", "reward"}


@pytest.fixture(scope="module", params=[None, ON_GPUS], ids=["lite", "gpu"])
def services(request):
    return compose(request.param)


def mounted(service, path):
    """Our file that the container sees at this path."""
    [source] = [
        Path(mount["source"], Path(path).relative_to(mount["target"]))
        for mount in service["volumes"]
        if mount["type"] == "bind" and Path(path).is_relative_to(mount["target"])
    ]
    return source


def cards(service):
    [device] = service["deploy"]["resources"]["reservations"]["devices"]
    return device["device_ids"]


def test_ports_are_on_loopback_and_the_back_ends_have_none(services):
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert published.keys() == {"gateway", "prometheus", "grafana"}
    assert {port["host_ip"] for ports in published.values() for port in ports} == {"127.0.0.1"}
    assert f"gateway:{published['gateway'][0]['target']}" == (
        compose_servers(services)["gateway"].address
    )


def test_the_gateway_waits_for_healthy_back_ends_that_share_a_model_cache(services):
    waits = {name: on["condition"] for name, on in services["gateway"]["depends_on"].items()}
    assert waits == dict.fromkeys(BACKENDS, "service_healthy")
    for name in BACKENDS:
        written = [v for v in services[name]["volumes"] if not v.get("read_only")]
        assert [(v["source"], v["target"]) for v in written] == [("models", "/models")]


def test_each_service_has_a_pinned_image_or_a_stage_that_exists(services):
    for service in services.values():
        if build := service.get("build"):
            dockerfile = Path(build["context"], build["dockerfile"]).read_text()
            stage = dockerfile.partition(f" AS {build['target']}\n")[2].partition("\nFROM ")[0]
            assert "HEALTHCHECK" in stage
            assert service["command"][-2:] == ["--port", "8000"]  # Where that check asks.
        else:
            assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])


def test_prometheus_scrapes_all_four_servers_and_loads_the_charts_alerts(services):
    prometheus = services["prometheus"]
    path = mounted(prometheus, "/etc/prometheus/prometheus.yml")
    run("promtool", "check", "config", "--syntax-only", path)
    config = yaml.safe_load(path.read_text())
    groups = config["scrape_configs"][0]["static_configs"]
    assert {group["labels"]["component"]: group["targets"] for group in groups} == {
        name: [server.address] for name, server in compose_servers(services).items()
    }
    rules = [mounted(prometheus, f"/etc/prometheus/{name}") for name in config["rule_files"]]
    assert rules == [ALERTS]


def test_grafana_is_given_prometheus_and_the_charts_dashboards(services):
    def provisioned(kind):
        path = mounted(services["grafana"], f"/etc/grafana/provisioning/{kind}/eta.yml")
        return yaml.safe_load(path.read_text())

    port = services["prometheus"]["ports"][0]["target"]
    assert provisioned("datasources")["datasources"][0]["url"] == f"http://prometheus:{port}"
    folder = provisioned("dashboards")["providers"][0]["options"]["path"]
    assert mounted(services["grafana"], folder) == CHART / "files" / "dashboards"
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert mounted(services["grafana"], home).is_file()


def test_on_one_card_vllm_starts_last_and_leaves_half_to_the_guards():
    services = compose(ON_GPUS)
    assert [cards(services[name]) for name in BACKENDS] == [["0"]] * 3
    assert compose_servers(services)["worker"].flag("--gpu-memory-utilization") == "0.5"
    assert services["worker"]["depends_on"].keys() == {"clip", "reward"}
    assert services["worker"]["image"] == container(render()["Deployment"]["worker"])["image"]


def test_vllm_gets_the_llava_template_for_that_model_only():
    template, services = CHART / "files" / "llava-1.5.jinja", compose(ON_GPUS)
    path = compose_servers(services)["worker"].flag("--chat-template")
    assert mounted(services["worker"], path) == template
    for values, expected in [("", template.read_text()), ("worker: {model: other/vlm}", None)]:
        assert chart_servers(render(values=values))["worker"].flag("--chat-template") == expected


@pytest.mark.parametrize("base", ["COMPOSE_FILE=docker-compose.yml", ON_GPUS.strip()])
def test_an_outside_worker_replaces_ours(base):
    files, url = f"{base}:docker-compose.external-worker.yml\n", "http://host.docker.internal/v1"
    services = compose(f"{files}ETA_WORKER_URL={url}\nETA_WORKER_ENGINE=llamacpp\n")
    assert "worker" not in services
    gateway, env = services["gateway"], services["gateway"]["environment"]
    assert gateway["depends_on"].keys() == {"clip", "reward"}
    assert (env["ETA_WORKER_URL"], env["ETA_WORKER_ENGINE"]) == (url, "llamacpp")
    with pytest.raises(ToolError, match="ETA_WORKER_URL"):
        compose(files)


def test_keys_and_policies_can_come_from_a_folder():
    services = compose("COMPOSE_FILE=docker-compose.yml:docker-compose.teams.yml\n")
    settings = compose_servers(services)["gateway"].settings()
    found = [mounted(services["gateway"], f) for f in (settings.api_keys_file, settings.policies)]
    assert found == [ROOT / "teams/keys", ROOT / "teams/policies.toml"]


def test_the_example_env_file_changes_nothing_until_its_lines_are_uncommented():
    example = (ROOT / ".env.example").read_text()
    assert compose(example) == compose()

    services = compose(re.sub(r"^#(?=[A-Z_]+=)", "", example, flags=re.MULTILINE))
    assert {name: cards(services[name]) for name in BACKENDS} == {
        "worker": ["0"],
        "clip": ["1"],
        "reward": ["1"],
    }
    assert compose_servers(services)["worker"].flag("--gpu-memory-utilization") == "0.9"
    assert compose_servers(services)["gateway"].settings().playground


def test_the_chart_asks_for_the_tag_that_make_push_gives():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert container(render()["Deployment"]["gateway"])["image"] == f"eta-gateway:{version}"
