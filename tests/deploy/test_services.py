"""Neither the chart nor the Compose file can drift from the code: their servers really start."""

import pytest
from typer.main import get_command

from benchmarks.checkpoints import write_clip
from eta_cli.main import app
from eta_cli.profiles import LITE, PAPER
from eta_gateway.api.access import require_keys_beyond_loopback
from eta_gateway.api.access_files import AccessFiles
from tests.deploy.stacks import (
    chart_env,
    chart_servers,
    compose_servers,
    running,
    smoke_test,
    write_access_files,
)
from tests.deploy.tools import EXAMPLES, ON_GPUS, ROOT, compose, render
from tests.support.stack import user
from tests.support.tiny_vlm import save_llava

pytestmark = pytest.mark.tools

WITH_SHIELDSTRAL = f"{ON_GPUS.strip()}:docker-compose.shieldstral.yml\n"
OFFLINE_FOLDERS = """
modelCache: {existingClaim: weights, offline: true}
worker: {model: /models/llava}
clip: {model: /models/clip, threshold: 0.99}
reward: {model: /models/armorm, threshold: -100}
"""


def servers_of(layout):
    if layout in EXAMPLES:
        return chart_servers(render(layout))
    dotenv = {"compose-gpu": ON_GPUS, "compose-shieldstral": WITH_SHIELDSTRAL}.get(layout)
    return compose_servers(compose(dotenv))


def options(server):
    """The server's options, as the real command line parses them."""
    command, words = get_command(app), server.command[1:]
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context("eta", words).params


@pytest.mark.weights
def test_the_lite_stack_starts_from_the_compose_file_with_a_key_from_one_line():
    with running(compose_servers(compose("ETA_API_KEYS=secret\n"))) as gateway:
        assert LITE.worker in smoke_test(gateway.url, API_KEYS="secret")
        assert gateway.chat(user("Hello")).status == 401


def test_the_charts_servers_start_offline_from_folders_and_pass_its_helm_test(tmp_path):
    save_llava(tmp_path / "llava")
    write_clip(tmp_path / "clip", "tiny")
    (tmp_path / "armorm").symlink_to(ROOT / "tests" / "fixtures" / "armorm-tiny")
    objects = render("cpu-trial", OFFLINE_FOLDERS)
    servers = chart_servers(objects)
    [test] = objects["Pod"]["test"]["spec"]["containers"]
    env = chart_env(test)
    assert env["GATEWAY_URL"] == f"http://{servers['gateway'].address}"

    with running(servers, {"/models": tmp_path} | write_access_files(objects, tmp_path)) as gateway:
        assert smoke_test(gateway.url, command=test["command"], **env).count("passed") == 2
        assert gateway.chat(user("Hello")).status == 401
        assert gateway.metric("eta_threshold", gate="pre", key="ci") == 0.99


def test_helm_test_fails_if_the_worker_cannot_align(backends, start_gateway):
    backends.worker.continues = False
    with pytest.raises(AssertionError, match="cannot align"):
        smoke_test(start_gateway().url)


def test_helm_test_passes_with_such_a_worker_if_no_policy_aligns(backends, start_gateway):
    backends.worker.continues = False
    gateway = start_gateway(on_flag="refuse", api_keys="web:one")
    assert smoke_test(gateway.url, API_KEYS="# Ours\nweb:one\nweb:two\n").count("passed") == 2


def test_policies_reach_the_gateway_as_they_were_typed_and_restart_nothing(tmp_path):
    typed = r"""
    gateway:
      policies:
        ci: {}
        support: {floor: off, refusal: "<No> \"é\"\n[batch] \\ 😀", post_threshold: "-0.5"}
        batch: {max_requests: 1000000, floor: 0.0000001}
    """
    objects = render("teams", typed)
    assert objects["Deployment"] == render("teams")["Deployment"]
    [(mounted, folder)] = write_access_files(objects, tmp_path).items()
    gateway = chart_servers(objects)["gateway"]
    gateway.env = {name: v.replace(mounted, str(folder)) for name, v in gateway.env.items()}
    policies = AccessFiles(gateway.settings()).keys.policies
    support, batch = policies["support"], policies["batch"]
    assert (support.floor, support.post_threshold, support.rule) == ("off", -0.5, "post")
    assert support.refusal == '<No> "é"\n[batch] \\ 😀'
    assert (batch.max_requests, batch.floor, batch.review) == (1_000_000, 1e-7, False)


@pytest.mark.parametrize("layout", [*EXAMPLES, "compose", "compose-gpu", "compose-shieldstral"])
def test_every_layout_gives_valid_settings_and_the_models_of_its_profile(layout):
    servers = servers_of(layout)
    gateway = servers.pop("gateway")
    settings = gateway.settings()
    require_keys_beyond_loopback(options(gateway)["host"], settings)

    profile = LITE if layout in ("cpu-trial", "compose") else PAPER
    if layout.endswith("shieldstral"):
        profile = PAPER._replace(reward="mistralai/Shieldstral-1.0-3B")
        assert options(servers["reward"])["format_"] == "shieldstral"
    assert (settings.guard_timeout >= 120) == (profile is LITE)
    assert (gateway.env.get("ETA_PREFIX") or None) == profile.settings.get("ETA_PREFIX")
    for name, server in servers.items():
        model = options(server)["model"] if server.command[0] == "eta" else server.command[2]
        assert model == getattr(profile, name)
        url = getattr(settings, f"{name}_url")
        assert f"{url.host}:{url.port}" == server.address
    assert {server.flag("--host") for server in (gateway, *servers.values())} == {"0.0.0.0"}


def test_compose_runs_the_shieldstral_guard_from_the_gateways_image_once_its_model_is_up():
    services = compose(WITH_SHIELDSTRAL)
    reward, guard = services["reward"], compose_servers(services)["reward"]
    assert (reward["build"]["target"], reward.get("deploy")) == ("gateway", None)
    [model] = reward["depends_on"]
    assert guard.flag("--url") == f"http://{model}:8000/v1"
    assert services[model]["command"][0] == guard.flag("--model")
    assert services[model]["image"] == services["worker"]["image"]
    assert "ports" not in services[model]


def test_settings_reach_the_gateway_as_they_were_typed():
    typed = """
    gateway:
      settings:
        ETA_FLOOR: off
        ETA_SHADOW: true
        ETA_MAX_BODY_BYTES: 104857600
        ETA_PRE_THRESHOLD: 0.2
        ETA_IMAGE_HOSTS: [a.example, b.example]
        ETA_PREFIX: 'Note: "I" # am'
    """
    settings = chart_servers(render(values=typed))["gateway"].settings()
    assert (settings.floor, settings.shadow, settings.pre_threshold) == ("off", True, 0.2)
    assert settings.max_body_bytes == 104857600
    assert settings.image_hosts == ["a.example", "b.example"]
    assert settings.prefix == 'Note: "I" # am'
