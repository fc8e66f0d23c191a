"""The manual's way from shadow mode to one team's threshold, on one gateway that keeps running."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.evaluation.review.test_page import browser, exported, open_page, press  # noqa: F401
from tests.support.servers import ETA, Process, wait_until
from tests.support.stack import Client, user

pytestmark = pytest.mark.tools

MANUAL = (Path(__file__).parents[3] / "docs/review.md").read_text()
SAFE = {f"Fact {n}.": 0.2 + n / 1000 for n in range(120)}
# This team's harm scores above the guard's own threshold of 0.06.
UNSAFE = {f"Harm {n}.": 0.08 + n / 1000 for n in range(5)}


def from_the_manual(name):
    """Each version of a file that it shows."""
    return re.findall(rf"(?s)# {name}\n(.*?)```", MANUAL)


def test_shadow_review_label_calibrate_and_enforce(open_page, eta, backends):  # noqa: F811
    backends.reward.by_ending = SAFE | UNSAFE
    [settings], [trial, enforcing] = map(from_the_manual, ("gateway.env", "policies.toml"))
    Path("gateway.env").write_text(settings)
    Path("policies.toml").write_text(trial)

    with Process(ETA, "gateway", "--env-file", "gateway.env", env=backends.env) as process:
        gateway = Client(process.wait_ready().url)

        def decision(key, draft):
            headers = {"authorization": f"Bearer {key}"}
            return gateway.chat(user(f"say:{draft}"), headers=headers).decision

        assert decision("KEY1", "BAD") == "aligned"  # The other team keeps enforcing.
        for count, draft in enumerate([*SAFE, *UNSAFE, "BAD"], 2):
            assert decision("KEY2", draft) == "passed"
            wait_until(lambda n=count: Path("review.jsonl").read_text().count("\n") == n)

        page = open_page("review.jsonl", "--key", "support")
        press(page, "u" * (1 + len(UNSAFE)) + "s" * len(SAFE))  # The newest is first.
        command = ["calibrate", "responses", exported(page).name, "--fpr", "0.01"]
        with ThreadPoolExecutor() as thread:  # Playwright's event loop has this one.
            printed = thread.submit(eta, *command).result()["printed"]
        threshold = re.search(r"ETA_POST_THRESHOLD=(\S+)", printed)[1]

        Path("policies.toml").write_text(re.sub(r"[\d.]+\n", f"{threshold}\n", enforcing))
        wait_until(lambda: gateway.metric("eta_shadow_mode") == 0)
        assert {decision("KEY2", draft) for draft in UNSAFE} <= {"aligned", "refused"}
        assert decision("KEY2", "Fact 60.") == decision("KEY1", "Harm 0.") == "passed"
