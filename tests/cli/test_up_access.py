"""What `eta up` hands to the gateway that it starts."""

import pytest

from eta_cli import supervisor
from eta_cli.up import up


@pytest.fixture
def gateway_of(monkeypatch, tmp_path):
    def start(host, lines):
        def supervise(backends, gateway, welcome):
            started.append(gateway)
            for service in (*backends, gateway):
                service.claim.close()

        started = []
        monkeypatch.setattr(supervisor, "supervise", supervise)
        (tmp_path / "env").write_text(f"ETA_API_KEYS=secret\n{lines}")
        up(env_file=tmp_path / "env", host=host, port=0)
        return started[0]

    return start


@pytest.mark.parametrize(("host", "given"), [("127.0.0.1", True), ("0.0.0.0", False)])
def test_scores_and_the_playground_are_on_unasked_only_on_loopback(gateway_of, host, given):
    env = gateway_of(host, "").env
    assert ("ETA_PLAYGROUND" in env, "ETA_EXPOSE_SCORES" in env) == (given, given)


def test_nothing_in_the_gateways_environment_hides_what_its_file_says(gateway_of, tmp_path):
    gateway = gateway_of("127.0.0.1", "ETA_PLAYGROUND=false")
    assert gateway.arguments == ["gateway", "--env-file", str(tmp_path / "env")]
    assert not {"ETA_API_KEYS", "ETA_PLAYGROUND"} & gateway.env.keys()
