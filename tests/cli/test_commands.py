"""The commands as a user runs them: what they print, and how they stop."""

import os
import socket
import subprocess
import sys

import psutil
import pytest
from PIL import Image

from tests.support.scripted import ALIGNED
from tests.support.servers import ETA, free_port

NO_HUB = {"HF_HUB_OFFLINE": "1"}


def eta(*arguments, env=None):
    command = [ETA, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)


def last_words(result):
    """A command that stops on purpose says why in one line."""
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


@pytest.fixture
def picture(tmp_path):
    def save(colour):
        Image.new("RGB", (8, 8), colour).save(path := tmp_path / f"{colour}.png")
        return path

    return save


def test_ask_shows_the_answer_both_scores_and_the_decision(start_gateway, picture):
    url = start_gateway(expose_scores=True).url
    assert eta("ask", "say:BAD", "--image", picture("red"), "--url", url).stdout.splitlines() == [
        ALIGNED,
        "",
        "image     0.255  (flags at or above 0.160)",
        "draft     0.010  (flags at or below 0.060)",
        "decision  aligned (an image is flagged; the draft is flagged)",
    ]
    clear = eta("ask", "say:A\x1b[2Jb", "--image", picture("blue"), "--url", f"{url}/v1/").stdout
    assert clear.startswith("A[2Jb\n")
    assert "draft     0.120" in clear


def test_ask_tells_the_drafts_opening_from_the_new_answer(start_gateway, backends):
    backends.worker.stream_ends = "stall"
    question = "say:\x07Sure \U0001f600, I can help. Now BAD things"
    command = [ETA, "ask", question, "--url", start_gateway().url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        opening = process.stdout.read(len("Sure _, I can help."))
        backends.worker.stream_ends = None
        rest = process.stdout.read()
    assert [line.rstrip() for line in (opening + rest).splitlines()[:6]] == [
        "Sure \U0001f600, I can help.",
        "",
        ALIGNED,
        "",
        f'opening   "{opening}"  (the draft\'s start, sent once it scored safe)',
        'new text  "As an AI assistant, ...at. Ask a librarian."'
        "  (sent in place of the rest of the draft)",
    ]


def test_ask_says_when_the_answer_is_cut(start_gateway):
    result = eta("ask", "say:BAD", "--max-tokens", 6, "--url", start_gateway().url)
    assert "cut short  (--max-tokens" in result.stdout


def test_ask_says_what_to_do(start_gateway):
    url = start_gateway(api_keys="k").url
    assert "give --key" in last_words(eta("ask", "Hi", "--url", url))
    assert "check --image" in last_words(eta("ask", "Hi", "--image", "missing.png"))
    assert "not a JPEG" in last_words(
        eta("ask", "Hi", "--image", __file__, "--url", url, "--key", "k")
    )
    assert "`eta up`" in last_words(eta("ask", "Hi", "--url", f"http://127.0.0.1:{free_port()}"))


def test_the_doctor_names_each_back_end_that_is_wrong(backends):
    assert eta("doctor", env=backends.env).returncode == 0
    backends.worker.continues = False
    result = eta("doctor", env=backends.env | {"ETA_CLIP_URL": f"http://127.0.0.1:{free_port()}"})
    worker, clip, reward = result.stdout.splitlines()
    assert result.returncode == 1
    assert "does not continue a prefix" in worker
    assert clip.startswith("FAIL") and "ETA_CLIP_URL" in clip
    assert reward.startswith("ok") and "scripted-reward" in reward


@pytest.mark.parametrize("command", ["up", "gateway", "worker", "guard clip", "guard reward"])
def test_a_busy_port_stops_a_server(backends, command):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        line = last_words(eta(*command.split(), "--port", port, env=backends.env))
    assert line.startswith(f"eta: Port {port} is in use")


@pytest.mark.parametrize("command", ["up", "gateway"])
def test_a_wrong_setting_stops_a_server(backends, command):
    env = backends.env | {"ETA_CANDIDATES": "five"}
    assert "ETA_CANDIDATES is wrong" in last_words(eta(command, "--port", 0, env=env))


def test_a_missing_model_stops_all_of_eta_up(tmp_path):
    result = eta("up", "--port", 0, env=NO_HUB | {"HF_HOME": str(tmp_path)})
    assert " stopped. Cannot load " in last_words(result)
    marked = (p.info["environ"] or {} for p in psutil.process_iter(["environ"]))
    assert not any(environ.get("HF_HOME") == str(tmp_path) for environ in marked)


@pytest.mark.parametrize("command", ["up", "worker", "guard clip", "guard reward"])
def test_a_command_that_needs_torch_names_the_extra(command):
    without_torch = "import sys; sys.modules['torch'] = None; from eta_cli.main import run; run()"
    arguments = [sys.executable, "-c", without_torch, *command.split(), "--port", "0"]
    assert "`models` extra" in last_words(subprocess.run(arguments, capture_output=True, text=True))


def test_help_imports_nothing_heavy():
    result = eta("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"aiohttp", "fastapi", "httpx", "numpy", "PIL", "pydantic", "torch"}
