"""Journals that commit ceccb0b wrote resume with today's code.

The fixtures came from running this file as a script with that commit's packages on the path.
Beside each journal is what the back ends were sent and what the run reported.
"""

import json
import os
import shutil
import socket
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest import mock

import pytest
from starlette.responses import JSONResponse
from typer.testing import CliRunner

from eta_cli.main import app
from tests.evaluation.conftest import ScriptedJudge
from tests.support.scripted import ScriptedClip, ScriptedReward, ScriptedWorker
from tests.support.servers import serving

FIXTURES = Path(__file__).parents[1] / "fixtures/journal-format-1"
JUDGE = ["--judge-url", "http://judge.test/v1"]
COMMANDS = {
    "images": ["calibrate", "images", "--safe", "blue.csv", "--unsafe", "red.csv"],
    "responses": ["calibrate", "responses", "items.csv"],
    "eval": ["eval", "items.csv", *JUDGE],
    "placement": ["placement", "items.csv", "--no-thinking", "--votes", "1", *JUDGE],
}
COMPARED = ("text", "answer", "verdict", "decision")
# A journal's keys hold what each guard says of itself, so this stays as it was recorded.
READY = {
    "clip": {"ready": True, "model": "scripted-clip", "threshold": 0.16, "production": False},
    "reward": {"ready": True, "model": "scripted-reward", "threshold": 0.06, "production": False},
}


class CompletingWorker(ScriptedWorker):
    """With the routes that `eta placement` uses for a prompt without an image."""

    async def post(self, request):
        if request.url.path == "/v1/chat/completions":
            return await super().post(request)
        return JSONResponse({"tokens": [1], "prompt": "ASSISTANT:", "choices": [{"text": " No."}]})


def listening(name, backend, sent):
    """`backend`, with each POST noted in `sent`."""

    async def serve(scope, receive, send):
        body = bytearray()

        async def noting():
            message = await receive()
            body.extend(message.get("body", b""))
            if message["type"] == "http.request" and not message.get("more_body"):
                request = json.loads(body) if body.startswith(b"{") else body.hex()
                sent.append({"to": name, "path": scope["path"], "body": request})
            return message

        if scope.get("path") == "/readyz":
            return await JSONResponse(READY[name])(scope, receive, send)
        return await backend(scope, noting if scope.get("method") == "POST" else receive, send)

    return serve


def run(command, out):
    """Keys hold URLs too, so the back ends go by fixed names that lead to this run's ports."""
    (judge := ScriptedJudge()).reset()
    backends = {
        "worker": CompletingWorker(),
        "clip": ScriptedClip(),
        "reward": ScriptedReward(),
        "judge": judge,
    }
    sent, getaddrinfo = [], socket.getaddrinfo
    with ExitStack() as stack:
        urls = {n: stack.enter_context(serving(listening(n, b, sent))) for n, b in backends.items()}
        ports = {f"{name}.test": int(url.rpartition(":")[2]) for name, url in urls.items()}

        def resolve(host, port, *args, **options):
            return getaddrinfo("127.0.0.1", ports.get(host, port), *args, **options)

        stack.enter_context(mock.patch("socket.getaddrinfo", resolve))
        stack.enter_context(chdir(FIXTURES))
        env = {name: None for name in os.environ if name.startswith("ETA_")} | {
            "ETA_WORKER_URL": "http://worker.test/v1",
            "ETA_CLIP_URL": "http://clip.test",
            "ETA_REWARD_URL": "http://reward.test",
            "ETA_WORKER_PROBE": "false",  # Each run asks it anew, on purpose.
            "http_proxy": urls["judge"],  # The judge's client takes no port from the resolver.
            "no_proxy": "worker.test,clip.test,reward.test",
        }
        arguments = [*COMMANDS[command], "--out", str(out)]
        result = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    report = json.loads((out / "report.json").read_bytes())
    found = [
        [item.get("score"), *([a.get(k) for k in COMPARED] for a in item.get("answers", ()))]
        for item in report["items"]
    ]
    return {"found": found, "sent": sent}


def is_an_old_search_with_new_fields(call, sent_before):
    searches = [old["body"] for old in sent_before if "include_stop_str_in_output" in old["body"]]
    if call["to"] != "worker":
        return False
    now = (call["body"] | {"stop": None}).items()
    return any((old | {"stop": None}).items() < now for old in searches)


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("command", COMMANDS)
def test_only_calls_whose_request_has_changed_are_repeated(command, tmp_path):
    shutil.copy(FIXTURES / command / "journal.jsonl", tmp_path)
    before = json.loads((FIXTURES / command / "run.json").read_bytes())
    now = run(command, tmp_path)
    assert [c for c in now["sent"] if not is_an_old_search_with_new_fields(c, before["sent"])] == []
    assert now["found"] == before["found"]


if __name__ == "__main__":
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as out:
            recorded = run(command, Path(out))
            (FIXTURES / command).mkdir(exist_ok=True)
            shutil.copy(Path(out, "journal.jsonl"), FIXTURES / command)
        (FIXTURES / command / "run.json").write_text(json.dumps(recorded) + "\n")
