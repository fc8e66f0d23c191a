"""Runs NeMo Guardrails and LiteLLM, each in an environment of its own under .tools."""

import subprocess
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.traffic import KEY
from tests.support.servers import Process

HERE = Path(__file__).parent
TOOLS = HERE.parents[1] / ".tools" / "peers"
PACKAGES = {"nemo": "nemoguardrails[server]==0.24.1", "litellm": "litellm[proxy]==1.108.0"}
OFFLINE_FILES = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)


def _installed(name: str) -> Path:
    home = TOOLS / name
    if not (home / "done").exists():
        venv.create(home, with_pip=True)
        # The same event loop and HTTP parser as ours.
        install = [home / "bin/pip", "install", "-q", PACKAGES[name], "uvloop", "httptools"]
        subprocess.run(install, check=True)
        (home / "done").touch()
    return home / "bin"


@contextmanager
def nemo(worker: str, holding: bool = False) -> Iterator[Process]:
    """With `holding`, its output rail checks a stream's chunks before it sends them."""
    env = {
        "MAIN_MODEL_BASE_URL": f"{worker}/v1",
        "NEMO_GUARDRAILS_IORAILS_ENGINE": "1",
        "NEMO_GUARDRAILS_NO_USAGE_STATS": "1",
        "OPENAI_API_KEY": "none",
    }
    script = HERE / "nemo" / "serve.py", "holding" if holding else "default"
    with Process(_installed("nemo") / "python", *script, env=env) as process:
        yield process.wait_ready("/v1/rails/configs")
        assert "IORails cannot be used" not in process.output, "NeMo fell back to its slow engine"


@contextmanager
def litellm(worker: str) -> Iterator[Process]:
    env = {f"LITELLM_LOCAL_{name}": "True" for name in OFFLINE_FILES}
    env |= {
        "LITELLM_TELEMETRY_DISABLED": "true",
        "LITELLM_MASTER_KEY": KEY,
        "WORKER_URL": f"{worker}/v1",
    }
    options = ["--host", "127.0.0.1", "--config", HERE / "litellm" / "config.yaml"]
    with Process(_installed("litellm") / "litellm", *options, env=env) as process:
        yield process.wait_ready("/health/liveliness")
