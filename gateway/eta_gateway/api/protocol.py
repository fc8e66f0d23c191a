"""What a wire protocol is: one parser and one renderer, behind the same endpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from starlette.requests import Request

from eta_gateway.api.access import Caller
from eta_gateway.api.admission import Ticket
from eta_gateway.api.bodies import Body
from eta_gateway.method.events import Event
from eta_gateway.method.outcome import Outcome
from eta_service.errors import ApiError
from eta_service.wire import JsonObject


class Keeper(Protocol):
    """Keeps a request for later ones to build on."""

    async def keep_input(self, reserve: Callable[[int], None]) -> None:
        """Called once each picture stands in the place of its URL."""

    def discard(self) -> None:
        """Called if the request ends without an answer."""


@dataclass(slots=True)
class Asked:
    """A well-formed request in the worker's dialect. `Intake` makes a `Turn` of it."""

    model: str
    messages: list[JsonObject]
    """Each image is a part `{"type": "image_url", "image_url": {"url": URL}}`."""
    options: JsonObject
    large: bool
    messages_param: str = "messages"
    image_params: Mapping[int, str] = field(default_factory=dict)
    """Where the client put each `image_url` object, by its `id()`, if not in the same place."""
    keeper: Keeper | None = None


class Renderer(Protocol):
    """Turns events into bytes, and sends nothing itself."""

    def render(self, event: Event) -> bytes:
        """Whole server-sent events that can go out now, if any."""

    async def finish(self, outcome: Outcome, eta: JsonObject) -> Sequence[bytes | memoryview]:
        """The rest of a stream, or all of a whole response. `eta` is its field of that name."""

    def fail(self, error: ApiError) -> bytes:
        """The end of a stream that has begun."""


class WireProtocol(Protocol):
    path: str
    shows_scores: bool
    """Whether `eta` always has them, and the end of the response waits for them."""

    async def parse(
        self, body: Body, request: Request, caller: Caller, ticket: Ticket
    ) -> tuple[Asked, Renderer]:
        """The renderer outlives the request's conversation, so it should keep none of it."""
