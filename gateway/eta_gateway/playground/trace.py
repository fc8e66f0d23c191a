"""A chat completion whose stream also says how it came about.

Between the API's own chunks it sends `{"scores": ...}` once the gates have spoken, and
`{"round": ...}` for each round of the search. A replaced draft is never sent.
"""

from collections.abc import Collection

from starlette.types import Receive, Scope, Send

from eta_gateway.api.completions import Completion
from eta_gateway.api.stream import StreamReply
from eta_gateway.draft import Draft
from eta_gateway.reporting import reason
from eta_gateway.search import Round
from eta_service.wire import JsonObject, sse_event


class TracedReply(StreamReply):
    sends_rejected_text = False

    async def relay(self, draft: Draft) -> None:
        await self._send_scores()
        await super().relay(draft)

    async def release(self, draft: Draft, replaced: Collection[int]) -> None:
        await self._send_scores()
        await super().release(draft, replaced)

    async def watch(self, choice: int, round_: Round) -> None:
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
        trace = {"choice": choice, "sentence": round_.sentence, "alpha": round_.alpha}
        await self._emit(sse_event({"round": trace | {"candidates": candidates}}))

    async def _send_scores(self) -> None:
        await self._emit(sse_event({"scores": self._record.scores()}))


class FullyTracedReply(TracedReply):
    sends_rejected_text = True


class TracedCompletion(Completion):
    """Keys, limits and the pipeline are the API's. `?rejected=true` asks for rejected text."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope, receive, send)
        wants_rejected = self._request.query_params.get("rejected") == "true"
        self.stream_reply = FullyTracedReply if wants_rejected else TracedReply

    @property
    def _waits_for_scores(self) -> bool:
        return True

    def _eta_field(self) -> JsonObject:
        return super()._eta_field() | {"reason": reason(self._record), **self._record.scores()}
