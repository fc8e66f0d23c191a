import pytest

from tests.support.stack import ResponsesClient, gateway_over


@pytest.fixture
def client():
    return ResponsesClient


@pytest.fixture(scope="package")
def url(running_backends):
    running_backends.reset()
    with gateway_over(running_backends, audit_rate=0) as running:
        yield running.url


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def gateway(request, url, backends):
    """One gateway serves all the tests that change no setting."""
    return ResponsesClient(url, stream=request.param)


@pytest.fixture
def whole(url, backends):
    return ResponsesClient(url)


@pytest.fixture
def streamed(url, backends):
    return ResponsesClient(url, stream=True)
