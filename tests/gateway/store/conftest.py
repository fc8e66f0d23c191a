import pytest

from tests.support.valkey import ValkeyServer


@pytest.fixture(scope="session")
def running_valkey():
    with ValkeyServer() as server:
        yield server


@pytest.fixture
def valkey(running_valkey):
    running_valkey.client.flushall()
    return running_valkey
