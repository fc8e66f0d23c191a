from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.stack import Client, gateway_over, scripted_backends

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    engines = ["embedded", *(path.stem for path in Path(__file__).parent.glob("engines/*.sh"))]
    parser.addoption("--engine", choices=engines, default="embedded", help="real-weights worker")


@pytest.fixture(scope="session")
def running_backends():
    with scripted_backends() as backends:
        yield backends


@pytest.fixture
def backends(running_backends):
    running_backends.reset()
    return running_backends


@pytest.fixture
def client():
    """The protocol that a gateway is called in."""
    return Client


@pytest.fixture
def start_gateway(backends, client):
    """Starts a gateway over the scripted back ends, with the given settings."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            gateway_over(backends, client=client, **settings)
        )


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def start(request, start_gateway):
    """Like `start_gateway`, but the test runs twice: with whole and with streamed answers."""
    return lambda **settings: start_gateway(stream=request.param, **settings)


@pytest.fixture
def gateway(start):
    return start()
