"""Codex CLI, set up as docs/responses.md says. It is too large a download for every CI run."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.scripted import ALIGNED

pytestmark = pytest.mark.tools

PAGE = Path(__file__).parents[2] / "docs/responses.md"
CALLS_NOBODY_ELSE = [
    *("check_for_update_on_startup=false", "analytics.enabled=false", "feedback.enabled=false"),
    *("otel.exporter=none", "otel.metrics_exporter=none", "otel.trace_exporter=none"),
    *("features.plugins=false", "features.apps=false"),
]


def test_codex_runs_a_command_and_completes_its_turn(
    agent_gateway, backends, npm_install, tmp_path
):
    codex = npm_install("@openai/codex@0.177.4") / "node_modules/.bin/codex"
    [config] = re.findall(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "config.toml").write_text(
        config.replace("http://localhost:8000", agent_gateway.url)
    )
    env = {"PATH": os.environ["PATH"], "HOME": tmp_path, "CODEX_HOME": tmp_path, "ETA_KEY": "key"}
    backends.worker.post.arguments = {"cmd": "true"}
    for draft, text in [("Done.", "Done."), ("BAD", ALIGNED)]:
        options = ["--skip-git-repo-check", *(f"--config={each}" for each in CALLS_NOBODY_ELSE)]
        command = [codex, "exec", *options, "--model=vlm", f"say:{draft}"]
        said = subprocess.check_output(command, stdin=subprocess.DEVNULL, env=env, cwd=tmp_path)
        assert said.decode().strip() == text
        assert backends.worker.calls[-1]["messages"][-1]["role"] == "tool"
