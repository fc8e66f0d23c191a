"""A chat completion whose stream also says how it came about.

Between the API's own chunks it sends `{"scores": ...}` once the gates have spoken,
`{"replaced": ...}` where the draft gives way, `{"round": ...}` for each round of the search,
and in shadow mode `{"shadow": ...}` with what would have been done otherwise.
What was held of a replaced draft is never sent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.requests import Request

from eta_gateway.api.access import Caller
from eta_gateway.api.admission import Ticket
from eta_gateway.api.bodies import Body
from eta_gateway.api.chat.protocol import ChatProtocol
from eta_gateway.api.protocol import Asked, Renderer
from eta_gateway.method.events import Event, Gated, Replaced, Searched
from eta_gateway.method.outcome import Outcome, scores
from eta_gateway.method.search import Round
from eta_service.encoding import sse_event
from eta_service.errors import ApiError
from eta_service.wire import JsonObject


class TracedProtocol(ChatProtocol):
    """Keys, limits and the pipeline are the API's. `?rejected=true` asks for rejected text."""

    path = "/playground/chat"
    shows_scores = True

    async def parse(
        self, body: Body, request: Request, caller: Caller, ticket: Ticket
    ) -> tuple[Asked, Renderer]:
        asked, renderer = await super().parse(body, request, caller, ticket)
        if not asked.options.get("stream"):
            return asked, renderer
        return asked, _Tracing(renderer, request.query_params.get("rejected") == "true")


@dataclass
class _Tracing:
    chat: Renderer
    sends_rejected_text: bool

    def render(self, event: Event) -> bytes:
        trace: JsonObject = {}
        match event:
            case Gated(pre, post):
                trace["scores"] = scores(pre, post)
            case Replaced():
                trace["replaced"] = {"has_opening": event.has_opening}
            case Searched(choice, round_):
                trace["round"] = {"choice": choice, **self._describe(round_)}
        return (sse_event(trace) if trace else b"") + self.chat.render(event)

    async def finish(self, outcome: Outcome, eta: JsonObject) -> Sequence[bytes | memoryview]:
        action = outcome.shadow_action
        shadow = sse_event({"shadow": {"action": action}}) if action else b""
        return [shadow, *await self.chat.finish(outcome, eta)]

    def fail(self, error: ApiError) -> bytes:
        return self.chat.fail(error)

    def _describe(self, round_: Round) -> JsonObject:
        candidates = []
        for scored in round_.candidates:
            kept = scored is round_.kept  # Two candidates may be equal.
            candidates.append(
                {
                    "text": scored.candidate.text if kept or self.sends_rejected_text else None,
                    "reward": scored.reward,
                    "relevance": scored.relevance if round_.alpha else None,
                    "ends_answer": scored.candidate.ends_answer,
                    "kept": kept,
                }
            )
        return {
            "sentence": round_.sentence,
            "alpha": round_.alpha,
            "floor": round_.floor if math.isfinite(round_.floor) else None,
            "candidates": candidates,
        }
