"""Runs the programs that install-tools.sh installs, and renders the chart and the Compose file."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm" / "eta-gateway"
ALERTS = CHART / "files" / "alerts.yaml"
EXAMPLES = ["defaults", *sorted(path.stem for path in (CHART / "examples").glob("*.yaml"))]
ON_GPUS = "COMPOSE_FILE=docker-compose.yml:docker-compose.gpu.yml\n"


class ToolError(Exception):
    pass


def tool(name):
    path = ROOT / ".tools" / "deploy" / "bin" / name
    assert path.exists(), f"{name} is missing: `make test-deploy` installs it"
    return str(path)


def run(name, *arguments, stdin=None, kubeconfig=os.devnull, cwd=None):
    """The tool's output. It sees neither the developer's cluster nor their variables."""
    done = subprocess.run(
        [tool(name), *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        cwd=cwd,
        env={"KUBECONFIG": str(kubeconfig), "HOME": str(ROOT / ".tools" / "deploy")},
    )
    if done.returncode:
        raise ToolError(done.stdout + done.stderr)
    return done.stdout


@contextmanager
def daemon(name, *arguments):
    with subprocess.Popen([tool(name), *map(str, arguments)]) as process:
        try:
            yield process
        finally:
            process.kill()


def alert_rules():
    groups = yaml.safe_load(ALERTS.read_text())["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"] if "alert" in rule}


def values_flags(example):
    return [] if example == "defaults" else ["--values", CHART / "examples" / f"{example}.yaml"]


@cache
def template(example="defaults", values=""):
    """The manifests of the release `eta` in the namespace `vlm`. `values` is YAML."""
    flags = ["--namespace=vlm", *values_flags(example), "--values=-"]
    return run("helm", "template", "eta", CHART, *flags, stdin=values)


def render(example="defaults", values="", with_store=False):
    """{kind: {component: object}}. Valkey is no server of ours, and has tests of its own."""
    objects = {}
    for each in filter(None, yaml.safe_load_all(template(example, values))):
        if (name := each["metadata"]["name"].removeprefix("eta-")) != "store" or with_store:
            objects.setdefault(each["kind"], {})[name] = each
    return objects


def pod(deployment):
    return deployment["spec"]["template"]["spec"]


def container(deployment):
    [only] = pod(deployment)["containers"]
    return only


def compose(dotenv=None):
    """Compose's services, as it resolves them beside this `.env`. Paths point into the project."""
    with tempfile.TemporaryDirectory() as folder:
        for file in ROOT.glob("docker-compose*.yml"):
            shutil.copy(file, folder)
        if dotenv is not None:
            Path(folder, ".env").write_text(dotenv)
        config = run("docker-compose", "config", "--format=json", cwd=folder)
        return json.loads(config.replace(folder, str(ROOT)))["services"]
