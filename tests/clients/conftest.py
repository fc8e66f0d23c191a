import json
import subprocess

import pytest


@pytest.fixture(scope="session")
def npm_install(tmp_path_factory):
    def install(*packages):
        folder = tmp_path_factory.mktemp("npm")
        quiet = ["--silent", "--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run(["npm", "install", *quiet, "--prefix", folder, *packages], check=True)
        return folder

    return install


@pytest.fixture
def agent_gateway(start_gateway, backends, monkeypatch):
    """The usual variables name it. Its worker calls the first tool, then answers as it is told."""
    worker, answer = backends.worker, backends.worker.post

    async def post(request):
        body, worker.drafts = await request.json(), None
        if body.get("tools") and body["messages"][-1]["role"] != "tool":
            name = body["tools"][0]["function"]["name"]
            function = {"name": name, "arguments": json.dumps(post.arguments)}
            worker.drafts = [{"tool_calls": [{"id": "c1", "function": function}]}]
        return await answer(request)

    post.arguments = {"city": "Oslo"}
    monkeypatch.setattr(worker, "post", post)
    gateway = start_gateway(api_keys="key")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{gateway.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    yield gateway
    assert gateway.metric("eta_http_requests_total", route="/v1/responses", status="200")
    assert not gateway.metric("eta_http_requests_total", route="/v1/chat/completions")
    assert not gateway.metric("eta_request_errors_total")
