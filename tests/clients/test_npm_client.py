import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.scripted import ALIGNED, MODEL
from tests.support.stack import BLUE, RED, user

pytestmark = pytest.mark.tools

PACKAGES = ["openai@7.83.0", "ai@6.0.347", "@ai-sdk/openai@3.0.141", "zod@4.6.7"]


@pytest.fixture(scope="module")
def folder(npm_install):
    return npm_install(*PACKAGES)


def test_the_vercel_ai_sdk(agent_gateway, folder, backends):
    script = shutil.copy(Path(__file__).with_name("vercel.mjs"), folder)
    assert json.loads(subprocess.check_output(["node", script, MODEL, BLUE, RED])) == {
        "image": "Blue.",
        "secondTurn": "Still blue.",
        "aligned": [ALIGNED, "stop"],
        "toolLoops": ["It rains."] * 2,
    }
    assert backends.worker.calls[1]["messages"][1] == {"role": "assistant", "content": "Blue."}
    assert backends.worker.calls[-1]["messages"][-1]["content"] == "Rain in Oslo."


def test_the_openai_npm_package(start_gateway, folder):
    script = shutil.copy(Path(__file__).with_name("client.mjs"), folder)
    messages = json.dumps([user("say:Fine.", BLUE), user("say:BAD", RED)])
    command = ["node", script, f"{start_gateway(api_keys='key').url}/v1", MODEL, messages]
    assert json.loads(subprocess.check_output(command)) == [["Fine."] * 3, [ALIGNED] * 3]
