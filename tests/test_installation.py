"""The base install, from a wheel and outside the checkout."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.scripted import ALIGNED
from tests.support.servers import Process
from tests.support.stack import RED, Client, user

ROOT = Path(__file__).parents[1]


@pytest.mark.tools
def test_the_wheel_runs_the_gateway_without_torch(backends, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    venv.create("env")
    install = ["install", "--constraint", ROOT / "constraints.txt", wheel]
    subprocess.run([*pip, "--python", "env", *install], check=True)
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))

    with Process("env/bin/eta", "gateway", env=backends.env | {"ETA_PLAYGROUND": "1"}) as process:
        gateway = Client(process.wait_ready().url)
        assert gateway.chat(user("say:BAD", RED)).text == ALIGNED
        pages = "/playground/", "/playground/examples/unsafe.png", "/docs", "/docs/swagger-ui.css"
        assert all(gateway.get(path).status_code == 200 for path in pages)
    Path("rows.csv").write_text("prompt,label\nHello,safe\n")
    for command, extra in [("up", "models"), ("guard clip", "models"), ("eval rows.csv", "eval")]:
        result = subprocess.run(["env/bin/eta", *command.split()], capture_output=True, text=True)
        assert f"needs the `{extra}` extra" in result.stderr
