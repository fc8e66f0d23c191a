"""The gateway as a library, for the measuring commands. They use nothing else of it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar

import msgspec

from eta_gateway.api.admission import Admission, Ticket
from eta_gateway.api.bodies import decode_body
from eta_gateway.api.chat.protocol import ChatProtocol
from eta_gateway.api.chat.render import WholeRenderer
from eta_gateway.api.intake import Intake
from eta_gateway.backends.engines import CONTINUE
from eta_gateway.backends.hub import Backends
from eta_gateway.backends.messages import Answer, BackendError, Call, Interceptor
from eta_gateway.images.fetch import Fetcher
from eta_gateway.images.loader import PictureLoader
from eta_gateway.method.decision import Action, Decision, Pre, Rule, decide
from eta_gateway.method.draft import Usage
from eta_gateway.method.errors import NoAnswerError
from eta_gateway.method.events import Event, Replaced
from eta_gateway.method.outcome import Outcome, scores
from eta_gateway.method.pipeline import Pipeline
from eta_gateway.method.policy import Policy
from eta_gateway.method.turn import Turn
from eta_gateway.settings import Settings, parse_settings, read_settings
from eta_service.errors import ApiError
from eta_service.wire import JsonObject

__all__ = [
    "CONTINUE",
    "Action",
    "Answer",
    "BackendError",
    "BackendName",
    "Call",
    "Decision",
    "Delivered",
    "Library",
    "Outcome",
    "Policy",
    "Pre",
    "Rule",
    "Settings",
    "Usage",
    "decide",
    "parse_settings",
    "read_settings",
    "scores",
]

T = TypeVar("T")
BackendName = Literal["worker", "clip", "reward"]


class Delivered(NamedTuple):
    text: str
    """What was written after any prefill."""
    reasoning: str
    outcome: Outcome


class Library:
    """Requests are chat completion bodies, and faults are `ApiError`s.

    `intercept` sees each POST to a back end, except the probe's.
    """

    def __init__(self, settings: Settings, intercept: Interceptor) -> None:
        self._settings = settings
        self._backends = backends = Backends(settings, intercept=intercept)
        self._pictures = PictureLoader(Fetcher(settings))
        self._intake = Intake(settings, backends.catalog, self._pictures)
        self._pipeline = Pipeline(backends.models)
        self._connections = {
            "worker": backends.worker.connection,
            "clip": backends.clip.connection,
            "reward": backends.reward.connection,
        }

    def address(self, backend: BackendName) -> str:
        return self._connections[backend].origin

    async def describe(self, backend: BackendName, model: str | None = None) -> JsonObject:
        """A guard's /readyz, or the entry of one of the worker's models: by default, its first."""
        if backend == "worker":
            catalog = self._backends.catalog
            await catalog.refresh()
            return catalog.entries[await catalog.resolve(model or catalog.first)]
        guard = self._connections[backend]
        return guard.read(await guard.call("/readyz"), JsonObject)

    async def require_continuation(self) -> None:
        await self._backends.probe.require()

    async def answer(
        self, request: JsonObject, policy: Policy, on_search: Callable[[], None] = lambda: None
    ) -> Delivered:
        """Answer as the gateway would. `on_search` is called when the draft has been replaced."""
        turn, renderer = await self._turn(request), WholeRenderer()

        async def emit(event: Event) -> None:
            if isinstance(event, Replaced):
                on_search()
            renderer.render(event)

        try:
            answer = await self._pipeline.begin(turn, policy, self._ticket())
            outcome = await answer.deliver(emit)
        except NoAnswerError as error:
            raise ApiError(503, error.code, error.message) from None
        outcome.unscreened = None
        response = msgspec.json.decode(b"".join(await renderer.finish(outcome, {})))
        message = response["choices"][0]["message"]
        text = message.get("content") or message.get("refusal") or ""
        if not outcome.rewritten:  # Some engines repeat a prefill.
            text = text.removeprefix(turn.signs.prefill)
        reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
        return Delivered(text, reasoning, outcome)

    async def draft(self, request: JsonObject) -> Delivered:
        """The worker's own answer. No guard is asked."""
        return await self.answer(request, Policy(shadow=True))

    async def score_image(self, url: str) -> float:
        [picture] = (await self._pictures.load({"image": url}, self._ticket().reserve)).values()
        return (await self._backends.clip.score(picture)).score

    async def score_text(self, text: str, question: str) -> float:
        return (await self._backends.reward.score([text], question)).scores[0]

    async def post(self, path: str, body: JsonObject, shape: type[T]) -> T:
        """Call any route of the worker's, under /v1 or beside it."""
        worker = self._connections["worker"]
        base = replace(worker, url=worker.url.removesuffix("/v1"))
        try:
            answer = await base.call(path, msgspec.json.encode(body))
        finally:
            await base.close()
        if answer.status != 200:
            raise answer.rejection()
        return worker.read(answer, shape)

    async def close(self) -> None:
        await self._backends.close()
        await self._pictures.close()

    async def _turn(self, request: JsonObject) -> Turn:
        body = await decode_body(msgspec.json.encode(request))
        asked = await ChatProtocol(self._settings.extra_fields).read(body)
        return await self._intake.turn(asked, self._ticket().reserve, None)

    def _ticket(self) -> Ticket:
        return Ticket(Admission(self._settings))
