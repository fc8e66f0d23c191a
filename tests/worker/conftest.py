from contextlib import contextmanager

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from eta_worker.app import load_app
from tests.support import tiny_vlm
from tests.support.servers import serving


class Worker:
    def __init__(self, url, model, http):
        self.url, self.model, self.http = url, model, http
        self.sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    def post(self, messages="Hi", **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        body = {"model": self.model, "messages": messages, "max_tokens": 16, "seed": 1} | fields
        return self.http.post("/v1/chat/completions", json=body)

    def complete(self, messages="Hi", **fields):
        response = self.post(messages, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def texts(self, messages="Hi", **fields):
        return [c["message"]["content"] for c in self.complete(messages, **fields)["choices"]]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return next(s.value for s in samples if (s.name, s.labels) == (name, labels))


@pytest.fixture(scope="session")
def start_worker():
    @contextmanager
    def start(model, dtype="float32"):
        with (
            serving(load_app(model, "cpu", dtype)) as url,
            httpx.Client(base_url=url, timeout=120) as http,
        ):
            yield Worker(url, model, http)

    return start


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    return tiny_vlm.save_llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def worker(start_worker, llava):
    with start_worker(llava) as running:
        yield running
