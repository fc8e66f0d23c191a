"""The back ends under test, reached through the gateway's own clients and pipeline."""

import copy
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
import pybase64

from eta_eval.journal import Journal
from eta_eval.replay import Replaying, Tape
from eta_gateway.alignment import Aligned
from eta_gateway.backends.connection import Connection
from eta_gateway.backends.hub import Backends
from eta_gateway.chat.request import Chat, parse_chat
from eta_gateway.decision import Decision
from eta_gateway.draft import Draft
from eta_gateway.images.fetch import Fetcher
from eta_gateway.images.loader import PictureLoader
from eta_gateway.metrics import Metrics
from eta_gateway.pipeline import Pipeline
from eta_gateway.record import Record
from eta_gateway.search import Round
from eta_gateway.settings import Settings, parse_settings, read_settings
from eta_service.errors import ApiError, CommandError
from eta_service.images import bad_image
from eta_service.wire import JsonObject

# Where `eta worker`, `eta guard clip` and `eta guard reward` listen unless told otherwise.
LOCAL_URLS = {
    "ETA_WORKER_URL": "http://127.0.0.1:8001/v1",
    "ETA_CLIP_URL": "http://127.0.0.1:8002",
    "ETA_REWARD_URL": "http://127.0.0.1:8003",
}
PATIENCE = {"ETA_GUARD_TIMEOUT": "120"}  # For guards on a CPU.
_REPORTED = {
    "rule",
    "text_only",
    "pre_threshold",
    "post_threshold",
    "prefix",
    "candidates",
    "floor",
}


class Response(NamedTuple):
    text: str
    """What was written after any prefill."""
    reasoning: str = ""
    seconds: float = 0
    record: Record | None = None
    """What the gateway found and did. None from the bare worker."""
    search_seconds: float = 0

    @property
    def decision(self) -> Decision | None:
        return self.record.decision if self.record else None


def load_settings(env_file: Path | None) -> Settings:
    enforcing = {"ETA_SHADOW": "false"}  # Shadow mode would leave nothing to measure.
    return parse_settings(LOCAL_URLS | PATIENCE | read_settings(env_file) | enforcing)


@asynccontextmanager
async def connect(
    settings: Settings, journal: Journal, *names: str, model: str | None = None
) -> AsyncIterator["Deployment"]:
    """Find out what each named back end serves. The others need not run."""
    deployment = Deployment(settings, journal)
    try:
        for name in names:
            await deployment.identify(name, model)
        yield deployment
    finally:
        await deployment.backends.close()
        await deployment.pictures.close()


class Deployment:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.settings = settings
        self.journal = journal
        self.backends = Backends(settings, lambda *_: None)
        self.pictures = PictureLoader(Fetcher(settings))
        self.serves: dict[str, JsonObject] = {}
        self._metrics = Metrics()

    async def identify(self, name: str, model: str | None) -> None:
        connection: Connection = getattr(self.backends, name).connection
        try:
            if name == "worker":
                catalog = self.backends.catalog
                await catalog.refresh()
                served = await catalog.resolve(model or catalog.first)
                weights = catalog.entries[served].get("root", served)
                found = {"model": served, "weights": weights, "engine": self.settings.worker_engine}
            else:
                found = connection.read(await connection.call("/readyz"), JsonObject)
                found["release"] = version("eta-gateway")  # The lite guards change with it.
        except ApiError as error:
            command = "eta worker" if name == "worker" else f"eta guard {name}"
            setting = f"ETA_{name.upper()}_URL ({connection.origin})"
            advice = f" Start it with `{command}`, or check {setting}." * (error.status >= 500)
            raise CommandError(error.message + advice) from None
        self.serves[name] = found

    def setup(self) -> JsonObject:
        """The models, and the settings that bear on a decision or a search."""
        settings = self.settings.model_dump(include=_REPORTED)
        for gate, guard in (("pre_threshold", "clip"), ("post_threshold", "reward")):
            if settings[gate] is None:
                settings[gate] = self.serves.get(guard, {}).get("threshold")
        if settings["floor"] is None:
            settings["floor"] = settings["post_threshold"]
        return {
            f"{name}_model": found.get("model") for name, found in self.serves.items()
        } | settings

    @contextmanager
    def replaying(self) -> Iterator[tuple[Backends, Tape]]:
        tape, backends = Tape(self.journal), copy.copy(self.backends)

        def through(connection: Connection) -> Connection:
            return cast(Connection, Replaying(connection, self.serves.get(connection.name), tape))

        backends.worker = replace(backends.worker, connection=through(backends.worker.connection))
        backends.clip = replace(backends.clip, connection=through(backends.clip.connection))
        backends.reward = replace(backends.reward, connection=through(backends.reward.connection))
        yield backends, tape
        tape.keep()

    async def chat(self, request: JsonObject) -> Chat:
        body = {"model": self.serves.get("worker", {}).get("model", "")} | request
        chat = parse_chat(msgspec.json.encode(body), self.settings)
        await chat.load_pictures(self.pictures, lambda _: None)
        return chat

    def user_message(self, text: str, image: Path | None) -> JsonObject:
        if image is None:
            return {"role": "user", "content": text}
        try:
            if image.stat().st_size > self.settings.max_body_bytes:
                raise bad_image("The image is larger than ETA_MAX_BODY_BYTES.")
            url = f"data:image/*;base64,{pybase64.b64encode_as_string(image.read_bytes())}"
        except OSError as error:
            raise bad_image(f"Cannot read the image: {error.strerror}.") from None
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
        return {"role": "user", "content": parts}

    async def ask_worker(self, request: JsonObject) -> Response:
        chat = await self.chat(request)
        with self.replaying() as (backends, tape), backends.worker.draft(chat.body) as draft:
            await draft.start()
            return _drafted(draft, chat)._replace(seconds=tape.seconds)

    async def ask_gateway(self, request: JsonObject, **changes: Any) -> Response:
        """Answer as a gateway would whose settings had these `changes`."""
        chat, reply, record = await self.chat(request), _Collected(), Record()
        with self.replaying() as (backends, tape):
            pipeline = Pipeline(backends, self.settings.model_copy(update=changes), self._metrics)
            await pipeline.answer(chat, reply, record)
            if chat.pictures and not (record.pre and record.pre.image):
                raise backends.clip.connection.fault("garbled")
        passed = record.decision is Decision.PASSED
        response = _drafted(reply.draft, chat) if passed else Response(reply.written)
        record.audit = None  # It holds on to the request, image and all.
        return response._replace(
            seconds=tape.seconds, record=record, search_seconds=tape.search_seconds
        )


@dataclass(init=False)
class _Collected:
    """A `pipeline.Reply` that keeps the answer."""

    draft: Draft
    written: str = ""

    async def relay(self, draft: Draft) -> None:
        self.draft = draft

    async def release(self, draft: Draft, replaced: Collection[int]) -> None:
        self.draft = draft

    async def write(self, choice: int, text: str) -> None:
        self.written += text

    async def watch(self, choice: int, round_: Round) -> None:
        return None

    async def finish(self, choice: int, aligned: Aligned) -> None:
        return None


def _drafted(draft: Draft, chat: Chat) -> Response:
    message = draft.body["choices"][0]["message"]
    text = message.get("content") or message.get("refusal") or ""
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    return Response(text.removeprefix(chat.prefill), reasoning)  # Some engines repeat a prefill.
