"""A real gateway over scripted back ends, all on real sockets, and a client that reads it."""

import base64
import io
import json
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.client import HTTPConnection

import httpx
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from eta_gateway.app import create_app
from eta_gateway.settings import parse_settings
from tests.support.dialect import as_message, as_responses_request
from tests.support.scripted import MODEL, ScriptedClip, ScriptedReward, ScriptedWorker
from tests.support.servers import answers, serving, wait_until


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data, header="data:image/png;base64,"):
    return header + base64.b64encode(data).decode()


RED = data_url(encoded(Image.new("RGB", (32, 32), "red")))
BLUE = data_url(encoded(Image.new("RGB", (32, 32), "blue")))
STARTING_EVENTS = ["response.created", "response.in_progress"]
TEXT_FIELDS = {"text", "refusal", "arguments"}


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(text, *images):
    return {"role": "user", "content": [*map(image_part, images), {"type": "text", "text": text}]}


@dataclass
class Answer:
    """A response, streamed or whole, checked against the SDK's types and put in one shape."""

    response: httpx.Response
    messages: dict = field(default_factory=dict)
    finish_reasons: dict = field(default_factory=dict)
    chunks: list = field(default_factory=list)
    eta: dict | None = None
    usage: dict | None = None
    error: dict | None = None

    def __post_init__(self):
        self.status, self.raw = self.response.status_code, self.response.text
        if self.response.headers["content-type"].startswith("text/event-stream"):
            self._read_stream()
        elif self.status != 200:
            self.error = self.response.json()["error"]
            assert self.error.keys() == {"message", "type", "param", "code"}
        else:
            self._read_whole(self.response.json())
            assert self.response.headers["x-eta-decision"] == self.eta["decision"]

    def _read_whole(self, body):
        ChatCompletion.model_validate(body)
        self.eta, self.usage = body["eta"], body["usage"]
        for choice in body["choices"]:
            self.messages[choice["index"]] = choice["message"]
            self.finish_reasons[choice["index"]] = choice["finish_reason"]

    def _read_stream(self):
        *events, last = [e[6:] for e in self.raw.split("\n\n") if e.startswith("data: ")]
        self.chunks = [json.loads(event) for event in events]
        for chunk in self.chunks:
            ChatCompletionChunk.model_validate(chunk)
            self.usage = chunk.get("usage")
            for choice in chunk["choices"]:
                message = self.messages.setdefault(choice["index"], {"content": None})
                self.finish_reasons[choice["index"]] = choice["finish_reason"]
                for name, value in choice["delta"].items():
                    if value:
                        message[name] = (message.get(name) or type(value)()) + value
        if last == "[DONE]":
            self.eta = [chunk for chunk in self.chunks if chunk["choices"]][-1]["eta"]
            assert sum("eta" in chunk for chunk in self.chunks) == 1
        else:
            self.error = json.loads(last)["error"]

    @property
    def text(self):
        return self.messages[0]["content"]

    @property
    def finish_reason(self):
        return self.finish_reasons[0]

    @property
    def decision(self):
        return self.eta["decision"] if self.eta else self.status


@cache
def event_types():
    return TypeAdapter(ResponseStreamEvent)


class ResponsesAnswer(Answer):
    """`chunks` are the events, and `body` is the last response that it was given."""

    body = None

    def _read_whole(self, body):
        Response.model_validate(body)
        self.body, self.eta, self.usage = body, body.get("eta"), body["usage"]
        self.messages[0] = as_message(body["output"])
        self.finish_reasons[0] = {"completed": "stop", "incomplete": "length"}.get(body["status"])

    def _read_stream(self):
        for block in self.raw.split("\n\n"):
            if block.startswith("event: "):
                name, _, data = block.removeprefix("event: ").partition("\ndata: ")
                event_types().validate_python(event := json.loads(data))
                assert (event["type"], event["sequence_number"]) == (name, len(self.chunks))
                self.chunks.append(event)
        assert [event["type"] for event in self.chunks[:2]] == STARTING_EVENTS
        *events, last = self.chunks
        self._read_whole(last["response"])
        assert last["type"] == f"response.{self.body['status']}"
        if self.body["status"] == "failed":
            self.error = events[-1]["error"]
        else:
            done = [e["item"] for e in events if e["type"] == "response.output_item.done"]
            assert done == self.body["output"]
        for item in self.body["output"]:
            [whole] = item.get("content") or [item]
            deltas = [e.get("delta", "") for e in events if e.get("item_id") == item["id"]]
            assert ["".join(deltas)] == [whole[key] for key in whole.keys() & TEXT_FIELDS]

    @property
    def id(self):
        return self.body["id"]


@dataclass
class Client:
    url: str
    stream: bool = False
    path = "/v1/chat/completions"
    answer = Answer
    last_line = "data: [DONE]"

    def request(self, *messages, **fields):
        return {"model": MODEL, "messages": list(messages), "stream": self.stream} | fields

    def chat(self, *messages, headers=None, **fields):
        return self.post(json=self.request(*messages, **fields), headers=headers)

    def post(self, **options):
        return self.answer(httpx.post(self.url + self.path, timeout=60, verify=False, **options))

    def open(self, *messages, **fields):
        """A response that is read as it arrives."""
        url, request = self.url + self.path, self.request(*messages, **fields)
        return httpx.stream("POST", url, json=request, timeout=60, verify=False)

    @contextmanager
    def abandoned(self, *messages, **fields):
        """Send a request, read nothing, and hang up when the block ends."""
        with closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            body = json.dumps(self.request(*messages, **fields))
            connection.request("POST", self.path, body)
            yield

    def get(self, path, **options):
        return httpx.get(self.url + path, verify=False, **options)

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        named = [sample for sample in samples if sample.name == name]
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


class ResponsesClient(Client):
    """`chat` takes a chat completion's messages and fields, and `create` the API's own."""

    path = "/v1/responses"
    answer = ResponsesAnswer
    last_line = "event: response.completed"

    def request(self, *messages, **fields):
        return as_responses_request(super().request(*messages, **fields))

    def create(self, input, key=None, **fields):
        request = {"model": MODEL, "input": input, "stream": self.stream} | fields
        return self.post(json=request, headers=bearer(key))

    def stored(self, response_id, key=None, method="GET"):
        url = f"{self.url}{self.path}/{response_id}"
        return httpx.request(method, url, headers=bearer(key), verify=False)


CLIENTS = {"chat": Client, "responses": ResponsesClient}


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


@dataclass
class Backends:
    worker: ScriptedWorker = field(default_factory=ScriptedWorker)
    clip: ScriptedClip = field(default_factory=ScriptedClip)
    reward: ScriptedReward = field(default_factory=ScriptedReward)
    env: dict = field(default_factory=dict)

    def reset(self):
        for backend in (self.worker, self.clip, self.reward):
            wait_until(lambda backend=backend: not backend.open_calls)
            backend.reset()


@contextmanager
def scripted_backends():
    backends = Backends()
    with ExitStack() as stack:
        backends.env = {
            "ETA_WORKER_URL": stack.enter_context(serving(backends.worker)) + "/v1",
            "ETA_CLIP_URL": stack.enter_context(serving(backends.clip)),
            "ETA_REWARD_URL": stack.enter_context(serving(backends.reward)),
        }
        yield backends


@contextmanager
def gateway_over(backends, *, stream=False, wait=True, client=Client, **settings):
    variables = {f"ETA_{name.upper()}": str(value) for name, value in settings.items()}
    with serving(create_app(parse_settings(backends.env | variables))) as url:
        if wait:
            wait_until(lambda: answers(f"{url}/readyz"))
        yield client(url, stream)
