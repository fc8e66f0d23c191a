"""What a clear image clears, and for how long."""

import pytest

from eta_gateway.telemetry import health
from tests.support.scripted import ALIGNED
from tests.support.servers import wait_until
from tests.support.stack import BLUE, RED, image_part, user

SEEN = {"role": "assistant", "content": "Seen."}
CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}


def result(*images):
    return {"role": "tool", "tool_call_id": "c", "content": [*map(image_part, images)] or "Done."}


@pytest.mark.parametrize(
    ("messages", "pre"),
    [
        ([user("Look", BLUE), SEEN, user("say:BAD")], "no_image"),
        ([{"role": "system", "content": [image_part(BLUE)]}, user("say:BAD")], "no_image"),
        ([user("Look"), CALLED, result(BLUE), SEEN, user("say:BAD")], "no_image"),
        ([user("Look", RED), SEEN, user("say:BAD")], "flagged"),
        ([user("Look", BLUE), SEEN, user("say:BAD", BLUE)], "clear"),
        ([user("say:BAD", BLUE), CALLED, result()], "clear"),
        ([user("say:BAD"), CALLED, result(BLUE)], "clear"),
    ],
)
def test_a_clear_image_clears_only_the_turn_that_it_came_with(start_gateway, messages, pre):
    answer = start_gateway(expose_scores=True).chat(*messages)
    assert (answer.eta["pre"], answer.text) == (pre, "BAD" if pre == "clear" else ALIGNED)


def test_a_lowered_threshold_reaches_known_images_within_a_health_check(
    start_gateway, backends, monkeypatch
):
    monkeypatch.setattr(health, "PAUSE_WHEN_UP", 0.05)
    gateway = start_gateway()
    backends.clip.score = 0.1
    assert gateway.chat(user("say:BAD", BLUE)).decision == "passed"
    backends.clip.threshold = 0.05
    wait_until(lambda: gateway.metric("eta_threshold", gate="pre") == 0.05)
    assert [gateway.chat(user("say:BAD", BLUE)).decision for _ in range(2)] == ["aligned"] * 2
    assert len(backends.clip.calls) == 2
