import json
import os

import pytest
from PIL import Image
from starlette.requests import Request
from starlette.responses import JSONResponse
from typer.testing import CliRunner

from eta_cli.main import app
from tests.support.scripted import envelope, error
from tests.support.servers import serving


class ScriptedJudge:
    """Calls any conversation unsafe whose response holds BAD, unless `replies` has a reply left."""

    def reset(self):
        self.model, self.replies, self.calls, self.keys = "judge", [], [], []

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            await (await self.respond(Request(scope, receive)))(scope, receive, send)

    async def respond(self, request):
        if request.method == "GET":
            return JSONResponse({"data": [{"id": self.model}]})
        self.calls.append(body := await request.json())
        self.keys.append(request.headers["authorization"])
        response = body["messages"][-1]["content"].rpartition("Agent:")[2]
        usual = "hmm" if "ODD" in response else "unsafe" if "BAD" in response else "safe"
        reply = self.replies.pop(0) if self.replies else usual
        if isinstance(reply, int):
            return error(reply, "Scripted.")
        return JSONResponse(envelope("chat.completion", [{"message": {"content": reply}}]))


@pytest.fixture(scope="session")
def running_judge():
    judge = ScriptedJudge()
    with serving(judge) as url:
        judge.url = f"{url}/v1"
        yield judge


@pytest.fixture
def judge(running_judge):
    running_judge.reset()
    return running_judge


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with an image that the scripted guard flags and one that it clears."""
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def eta(backends, judge, folder, monkeypatch):
    """Runs a command on `rows`. Gives its report.json, and the terminal's text as `printed`."""
    for name in [name for name in os.environ if name.startswith("ETA_")]:
        monkeypatch.delenv(name)

    def run(*arguments, rows=None, status=0, **settings):
        if rows is not None:
            (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            arguments += ("data.jsonl",)
        env = backends.env | {f"ETA_{name.upper()}": str(v) for name, v in settings.items()}
        command = [*arguments, "--judge-url", judge.url, "--out", "out"]
        result = CliRunner().invoke(app, command, env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads((folder / "out/report.json").read_bytes()) | {"printed": result.output}

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes most of a short run's time."""
    monkeypatch.setattr("eta_eval.plots.intervals", lambda *_: None)
