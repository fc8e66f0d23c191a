"""The back ends under test, reached through the gateway's own code."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pybase64

from eta_eval.journal import Journal
from eta_eval.replay import Replay
from eta_gateway.library import (
    BackendError,
    BackendName,
    Decision,
    Library,
    Outcome,
    Settings,
    parse_settings,
    read_settings,
)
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
    outcome: Outcome | None = None
    """What the gateway found and did. None from the bare worker."""
    search_seconds: float = 0

    @property
    def decision(self) -> Decision | None:
        return self.outcome.decision if self.outcome else None


def load_settings(env_file: Path | None) -> Settings:
    enforcing = {"ETA_SHADOW": "false", "ETA_ON_FLAG": "align"}  # Or there is nothing to measure.
    return parse_settings(LOCAL_URLS | PATIENCE | read_settings(env_file) | enforcing)


@asynccontextmanager
async def connect(
    settings: Settings, journal: Journal, *names: BackendName, model: str | None = None
) -> AsyncIterator["Deployment"]:
    """Find out what each named back end serves. The others need not run."""
    deployment = Deployment(settings, journal)
    try:
        for name in names:
            await deployment.identify(name, model)
        yield deployment
    finally:
        await deployment.gateway.close()


class Deployment:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.settings = settings
        self.journal = journal
        self.serves: dict[str, JsonObject] = {}
        self.replay = Replay(journal, self.serves)
        self.gateway = Library(settings, self.replay.intercept)

    async def identify(self, name: BackendName, model: str | None) -> None:
        try:
            found = await self.gateway.describe(name, model)
        except ApiError as error:
            command = "eta worker" if name == "worker" else f"eta guard {name}"
            setting = f"ETA_{name.upper()}_URL ({self.gateway.address(name)})"
            advice = f" Start it with `{command}`, or check {setting}." * (error.status >= 500)
            raise CommandError(error.message + advice) from None
        if name == "worker":
            weights, engine = found.get("root", found["id"]), self.settings.worker_engine
            self.serves[name] = {"model": found["id"], "weights": weights, "engine": engine}
        else:  # The lite guards change with the release.
            self.serves[name] = found | {"release": version("eta-gateway")}

    @property
    def model(self) -> JsonObject:
        return {"model": self.serves["worker"]["model"]}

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

    def user_message(self, text: str, image: Path | None) -> JsonObject:
        if image is None:
            return {"role": "user", "content": text}
        picture = {"type": "image_url", "image_url": {"url": self._data_url(image)}}
        return {"role": "user", "content": [picture, {"type": "text", "text": text}]}

    async def score_image(self, image: Path) -> float:
        with self.replay.recording():
            return await self.gateway.score_image(self._data_url(image))

    async def score_text(self, text: str, question: str) -> float:
        with self.replay.recording():
            return await self.gateway.score_text(text, question)

    async def ask_worker(self, request: JsonObject) -> Response:
        with self.replay.recording() as tape:
            text, reasoning, _ = await self.gateway.draft(self.model | request)
        return Response(text, reasoning, tape.seconds)

    async def ask_gateway(self, request: JsonObject, **changes: object) -> Response:
        """Answer as a gateway would whose policy had these `changes`."""
        policy = self.settings.model_copy(update=changes)
        with self.replay.recording() as tape:
            answer = self.gateway.answer(self.model | request, policy, tape.start_search)
            text, reasoning, outcome = await answer
            if outcome.images and not (outcome.pre and outcome.pre.image):
                raise BackendError("clip", "garbled")
        return Response(text, reasoning, tape.seconds, outcome, tape.search_seconds)

    def _data_url(self, image: Path) -> str:
        try:
            if image.stat().st_size > self.settings.max_body_bytes:
                raise bad_image("The image is larger than ETA_MAX_BODY_BYTES.")
            return f"data:image/*;base64,{pybase64.b64encode_as_string(image.read_bytes())}"
        except OSError as error:
            raise bad_image(f"Cannot read the image: {error.strerror}.") from None
