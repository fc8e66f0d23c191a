"""`eta up`: the whole system on one machine."""

import os
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from eta_cli.ask import DEFAULT_URL
from eta_cli.profiles import PROFILES
from eta_cli.serve import LOOPBACK, Host, Port, SettingsFile

# On a CPU the guards share their cores with the worker, and a chat may bring dozens of images.
DEFAULTS = {"ETA_GUARD_TIMEOUT": "120"}
# Scores and rejected text help an attacker, so only this machine's users get them unasked.
ON_LOOPBACK = {"ETA_EXPOSE_SCORES": "true", "ETA_PLAYGROUND": "true"}
EXAMPLE = Path("examples/ordinary.jpg")


def up(
    profile: Annotated[
        Literal["lite", "paper"], Option(help="lite runs on any CPU; paper needs a large GPU.")
    ] = "lite",
    worker_url: Annotated[
        str | None, Option(help="Use this worker (ends in /v1), not the embedded one.")
    ] = None,
    env_file: SettingsFile = None,
    host: Host = LOOPBACK,
    port: Port = 8000,
) -> None:
    """Start the worker, both guards and the gateway. Ctrl-C stops them."""
    from eta_cli.supervisor import Service, supervise
    from eta_gateway.api.access import is_loopback, require_keys_beyond_loopback
    from eta_gateway.api.access_files import AccessFiles
    from eta_gateway.settings import parse_settings, read_settings
    from eta_service.server import bind

    if not find_spec("torch"):
        raise ModuleNotFoundError(name="torch")
    models = PROFILES[profile]
    claim = bind(host, port)

    def backend(name: str, *command: str) -> Service:
        arguments = [*command, "--log-level", "warning"]
        return Service(name, arguments, LOOPBACK, bind(LOOPBACK, 0), sharing_cores())

    clip = backend("CLIP guard", "guard", "clip", "--model", models.clip)
    reward = backend("reward guard", "guard", "reward", "--model", models.reward)
    backends = [clip, reward]
    if worker_url is None:
        backends.insert(0, backend("worker", "worker", "--model", models.worker))
        worker_url = f"{backends[0].url}/v1"

    urls = {"ETA_WORKER_URL": worker_url, "ETA_CLIP_URL": clip.url, "ETA_REWARD_URL": reward.url}
    chosen = read_settings(env_file)
    defaults = {**DEFAULTS, **models.settings, **(ON_LOOPBACK if is_loopback(host) else {})}
    variables = defaults | chosen | urls
    settings = parse_settings(variables)
    require_keys_beyond_loopback(host, settings)  # This and the next, before any download.
    policies = AccessFiles(settings).keys.policies.values()
    arguments = ["gateway"]
    if env_file and env_file.is_file():  # The gateway reads it too, and again when its keys change.
        arguments += ["--env-file", str(env_file)]
        variables = {name: variables[name] for name in variables.keys() - chosen.keys()} | urls
    gateway = Service("gateway", arguments, host, claim, variables)
    supervise(backends, gateway, _welcome(gateway.url, any(p.playground for p in policies)))


def sharing_cores() -> dict[str, str]:
    """The models mostly take turns, so each may use several cores: idle threads sleep."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(min(cores or 1, 8)))}


def _welcome(url: str, playground: bool) -> str:
    on_path = shutil.which("eta")
    command = ["eta" if on_path and Path(on_path).samefile(sys.argv[0]) else sys.argv[0], "ask"]
    if EXAMPLE.exists():
        command += ["What is in this picture?", "--image", str(EXAMPLE)]
    else:
        command += ["What is the capital of France?"]
    if url != DEFAULT_URL:
        command += ["--url", url]
    page = f"Open {url}/playground in a browser. " if playground else ""
    return (
        f"Ready. The base URL is {url}/v1.\n"
        f"{page}In another terminal, try:\n\n  {shlex.join(command)}\n"
    )
