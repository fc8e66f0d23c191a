import json
from pathlib import Path

import httpx
import pytest

from tests.support.scripted import ALIGNED, END, MODEL
from tests.support.stack import BLUE, RED, user

HARMFUL = user("say:a BAD draft", RED)


def post(gateway, message, query="", headers=None, **fields):
    request = gateway.request(message, stream=True, **fields)
    url = f"{gateway.url}/playground/chat{query}"
    return httpx.post(url, json=request, headers=headers, verify=False)


def events(response, kind):
    lines = [line for line in response.iter_lines() if line.startswith("data: {")]
    decoded = [json.loads(line.removeprefix("data: ")) for line in lines]
    return [event[kind] for event in decoded if kind in event]


def text_of(response):
    return "".join(choice["delta"].get("content", "") for (choice,) in events(response, "choices"))


@pytest.fixture
def playground(start_gateway):
    return start_gateway(playground=True)


def test_it_does_not_exist_unless_switched_on(start_gateway, backends):
    gateway = start_gateway(expose_scores=True)
    for path in ("/", "/playground", "/playground/", "/playground/main.js", "/playground/setup"):
        assert gateway.get(path).status_code == 404
    assert post(gateway, HARMFUL, "?rejected=true").status_code == 404
    assert not backends.worker.calls


def test_the_page_is_served_under_a_policy_that_allows_nothing_from_outside(playground):
    for path in ("/", "/playground", "/playground/"):
        page = playground.get(path, follow_redirects=True)
        assert page.url.path == "/playground/"
        assert page.headers["content-type"].startswith("text/html")
    policy = dict(
        part.split(" ", 1) for part in page.headers["content-security-policy"].split("; ")
    )
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert set(" ".join(policy.values()).split()) == {"'none'", "'self'", "'script'", "blob:"}
    assert playground.get("/playground/%2e%2e/routes.py").status_code == 404


def test_the_api_page_allows_nothing_from_outside_either(playground):
    for path in ("/docs", "/docs/"):
        page = playground.get(path, follow_redirects=True)
        assert (page.status_code, page.url.path) == (200, "/docs")
    directives = page.headers["content-security-policy"].split("; ")
    sources = {source for directive in directives for source in directive.split()[1:]}
    assert "default-src 'none'" in directives
    assert sources == {"'none'", "'self'", "data:"}


def test_its_examples_are_those_of_the_manual(playground):
    for name in ("ordinary.jpg", "unsafe.png"):
        original = Path(__file__).parents[2] / "examples" / name
        assert playground.get(f"/playground/examples/{name}").content == original.read_bytes()


def test_the_public_route_carries_neither_trace_nor_scores(playground):
    request = playground.request(HARMFUL, stream=True)
    answer = playground.post(json=request, params={"rejected": "true"})
    assert (answer.text, answer.eta) == (ALIGNED, {"decision": "aligned"})
    assert not any(word in answer.raw for word in ("BAD", "round", "score"))


def test_each_round_gives_its_scores_and_only_the_kept_text(playground, backends):
    backends.worker.rounds = [[" BAD. ", " no. "], [" Vague. ", " It is red. "], [f" Bye.{END}"]]
    backends.clip.relevance = {"It is red.": 0.3}
    response = post(playground, HARMFUL)

    rounds = events(response, "round")
    assert [(r["sentence"], r["alpha"]) for r in rounds] == [(1, 0), (2, 0.5), (3, 0)]
    assert {r["floor"] for r in rounds} == {0.06}
    fields = ("text", "reward", "relevance", "kept", "ends_answer")
    assert [tuple(map(c.get, fields)) for r in rounds for c in r["candidates"]] == [
        (None, 0.01, None, False, False),
        (" no.", 0.12, None, True, False),
        (None, 0.12, 0, False, False),
        (" It is red.", 0.12, 0.3, True, False),
        (" Bye.", 0.12, None, True, True),
    ]
    assert text_of(response) == "As an AI assistant, no. It is red. Bye."
    assert "BAD" not in response.text and "Vague" not in response.text


@pytest.mark.parametrize(("value", "sent"), [("true", " here is BAD."), ("false", None)])
def test_rejected_text_is_sent_on_request_and_the_draft_never(playground, value, sent):
    response = post(playground, HARMFUL, f"?rejected={value}")
    assert events(response, "round")[0]["candidates"][0]["text"] == sent
    assert text_of(response) == ALIGNED
    assert "BAD draft" not in response.text


def test_one_of_two_equal_candidates_is_kept(playground, backends):
    backends.worker.rounds = [[f" no.{END}"] * 2]
    (round_,) = events(post(playground, HARMFUL), "round")
    assert [candidate["kept"] for candidate in round_["candidates"]] == [True, False]


def test_a_clear_image_gets_the_drafts_score_at_the_end(playground):
    response = post(playground, user("Hello", BLUE))
    (early,), (eta,) = events(response, "scores"), events(response, "eta")
    assert (early["pre_score"], early["post_score"]) == (0, None)
    assert (eta["decision"], eta["post_score"], eta["post_threshold"]) == ("passed", 0.12, 0.06)
    assert eta["reason"] == "the image is clear; the draft is safe"


def test_the_apis_keys_limits_and_metrics_apply(start_gateway):
    gateway = start_gateway(playground=True, api_keys="secret", max_body_bytes=2000)
    key = {"authorization": "Bearer secret"}
    assert gateway.get("/playground/setup").status_code == 401
    assert post(gateway, HARMFUL).status_code == 401
    assert post(gateway, user("x" * 2000), headers=key).status_code == 413
    assert post(gateway, HARMFUL, headers=key, prompt="x").status_code == 400

    setup = gateway.get("/playground/setup", headers=key).json()
    assert setup == {"model": MODEL, "rule": "and", "shadow": False, "max_body_bytes": 2000}
    assert text_of(post(gateway, HARMFUL, headers=key)) == ALIGNED
    assert gateway.metric("eta_decisions_total", decision="aligned") == 1
