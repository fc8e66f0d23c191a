"""Keys with policies of their own on one gateway."""

import asyncio
import logging

import httpx
import pytest

from eta_gateway.api import access_files
from eta_gateway.diagnosis import diagnose
from eta_gateway.settings import parse_settings
from tests.support.scripted import ALIGNED, error
from tests.support.servers import wait_until
from tests.support.stack import BLUE, RED, user

KEYS = "chat:chat-key,agent:agent-key,batch:batch-key"


def key(name):
    return {"authorization": f"Bearer {name}-key"}


@pytest.fixture
def teams(tmp_path, monkeypatch):
    """The settings for three keys and these policies."""
    monkeypatch.setattr(access_files, "POLL_SECONDS", 0.02)

    def write(text):
        (tmp_path / "policies.toml").write_text(text)
        return {"api_keys": KEYS, "policies": tmp_path / "policies.toml"}

    return write


def test_each_key_gets_its_own_answer_to_a_flagged_draft(start, backends, teams):
    policies = '[agent]\non_flag = "refuse"\nrefusal = "No."\n[batch]\non_flag = "error"'
    gateway, harmful = start(**teams(policies)), user("say:BAD", RED)
    refused, failed = (gateway.chat(harmful, headers=key(name)) for name in ("agent", "batch"))
    assert (refused.text, refused.finish_reason) == ("No.", "content_filter")
    assert (failed.status, failed.error["code"]) == (400, "content_filter")
    assert not backends.worker.searches
    assert gateway.chat(harmful, headers=key("chat")).text == ALIGNED
    assert gateway.chat(user("say:Fine.", RED), headers=key("batch")).text == "Fine."

    assert gateway.metric("eta_decisions_total", key="agent", decision="refused") == 1
    assert gateway.metric("eta_decisions_total", key="chat") == 1
    assert gateway.metric("eta_request_errors_total", key="batch", status="400") == 1
    assert gateway.metric("eta_withheld_total", key="batch") == 1


@pytest.mark.parametrize("on_flag", ["refuse", "error"])
def test_a_stream_that_has_begun_ends_in_the_refusal_or_an_error(start_gateway, backends, on_flag):
    gateway = start_gateway(stream=True, on_flag=on_flag, refusal="No.")
    backends.worker.drafts, backends.worker.stream_ends = [{"content": "Fine. Then BAD"}], "stall"
    with gateway.open(user("Hi")) as response:
        lines = response.iter_lines()
        next(lines)
        backends.worker.stream_ends = None
        rest = list(filter(None, lines))
    assert "AD" not in "".join(rest)
    assert '"content_filter"' in rest[-1 if on_flag == "error" else -2]
    assert ("\\n\\nNo." in "".join(rest)) == (rest[-1] == "data: [DONE]") == (on_flag == "refuse")
    assert not backends.worker.searches


def test_an_error_withholds_every_choice_and_an_unknown_score_is_still_a_503(start, backends):
    gateway = start(on_flag="error")
    backends.worker.drafts = [{"content": "Fine."}, {"content": "BAD"}]
    assert gateway.chat(user("Hi"), n=2).status == 400
    backends.reward.fault = 500
    assert gateway.chat(user("Hi"), n=2).status == 503


def test_shadow_mode_thresholds_and_scores_belong_to_one_key(start_gateway, teams):
    policies = "[chat]\nshadow = true\n[agent]\npost_threshold = 0.005\nexpose_scores = true"
    gateway = start_gateway(**teams(policies))
    names = ("chat", "agent", "batch")
    chat, agent, batch = (gateway.chat(user("say:BAD"), headers=key(name)) for name in names)
    assert (chat.text, chat.eta) == ("BAD", {"decision": "passed"})
    assert (agent.text, agent.eta["post_threshold"]) == ("BAD", 0.005)
    assert batch.eta == {"decision": "aligned"}
    assert [gateway.metric("eta_shadow_mode", key=name) for name in names] == [1, 0, 0]
    shown = [gateway.metric("eta_threshold", key=name, gate="post") for name in names]
    assert shown == [0.06, 0.005, 0.06]
    wait_until(lambda: gateway.metric("eta_shadow_actions_total", key="chat", action="align"))


def test_a_running_gateway_follows_its_files(start_gateway, teams, tmp_path):
    (keys := tmp_path / "keys").write_text("chat:chat-key")
    settings = teams("[chat]\nshadow = true") | {"api_keys": "", "api_keys_file": keys}
    gateway = start_gateway(**settings)
    keys.write_text("batch:batch-key")
    wait_until(lambda: gateway.metric("eta_access_problems") == 1)  # The leftover table.
    assert gateway.chat(user("Hi"), headers=key("chat")).status == 401
    assert gateway.metric("eta_shadow_mode") == 0
    assert 'eta_request_errors_total{key="batch",status="429"} 0' in gateway.get("/metrics").text

    teams('[batch]\non_flag = "error"')
    wait_until(lambda: gateway.metric("eta_access_problems") == 0)
    assert gateway.chat(user("say:BAD"), headers=key("batch")).status == 400


def test_the_worker_need_not_continue_a_prefix_until_a_policy_aligns(
    start_gateway, backends, teams
):
    backends.worker.continues = False
    settings = teams("") | {"on_flag": "refuse"}
    gateway = start_gateway(**settings)
    variables = {f"ETA_{name.upper()}": value for name, value in settings.items()}

    def doctor_is_content():
        return all(f.ok for f in asyncio.run(diagnose(parse_settings(backends.env | variables))))

    assert gateway.get("/readyz").json()["can_align"] is None
    assert gateway.metric("eta_worker_probe_passed") == 1
    assert doctor_is_content()
    assert not backends.worker.headers  # Nothing was posted to it.

    teams('[chat]\non_flag = "align"')
    wait_until(lambda: gateway.get("/readyz").json()["can_align"] is False)
    assert not doctor_is_content()


def test_a_key_with_too_many_candidates_is_noticed_and_stops_no_other(
    start_gateway, backends, teams, monkeypatch
):
    async def with_six_slots(request, post=backends.worker.post):
        too_many = (await request.json()).get("n", 1) > 6
        return error(400, "n is over the slots.") if too_many else await post(request)

    monkeypatch.setattr(backends.worker, "post", with_six_slots)
    gateway = start_gateway(**teams("[batch]\ncandidates = 8"))
    assert gateway.chat(user("say:BAD"), headers=key("chat")).text == ALIGNED
    assert gateway.get("/readyz").json()["can_align"] is False


@pytest.mark.parametrize("by_default", [False, True])
def test_the_playground_is_for_the_keys_whose_policy_has_it(start_gateway, teams, by_default):
    policies = f'[chat]\nplayground = {str(not by_default).lower()}\nrule = "or"'
    gateway = start_gateway(**teams(policies), playground=by_default)
    request = gateway.request(user("Hi", BLUE))

    def statuses(headers):
        chat = httpx.post(f"{gateway.url}/playground/chat", json=request, headers=headers)
        return {chat.status_code, gateway.get("/playground/setup", headers=headers).status_code}

    allowed, other = ("agent", "chat") if by_default else ("chat", "agent")
    assert (statuses(key(allowed)), statuses(key(other)), statuses({})) == ({200}, {403}, {401})
    rule = gateway.get("/playground/setup", headers=key(allowed)).json()["rule"]
    assert rule == ("and" if by_default else "or")

    teams("".join(f"[{name}]\nplayground = false\n" for name in ("chat", "agent", "batch")))
    wait_until(lambda: gateway.get("/playground/").status_code == 404)
    assert statuses(key(allowed)) == {404}


def test_a_call_to_an_unknown_route_logs_its_key_and_path(start_gateway, caplog):
    gateway = start_gateway(api_keys=KEYS)
    caplog.set_level(logging.INFO, "eta_service")
    gateway.get("/v1/completions?prompt=private", headers=key("agent"))
    gateway.get("/" + "x" * 5000)

    def logged():
        return [(line.key, line.path) for line in caplog.records if hasattr(line, "path")]

    wait_until(lambda: len(logged()) == 2)
    assert logged() == [("agent", "/v1/completions"), (None, "/" + "x" * 199)]
