"""The one endpoint behind every protocol: admit a request, run the pipeline, account for the end.

It is plain ASGI, since it needs to hold back headers and to hear a hang-up.
"""

import asyncio
import logging
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from eta_gateway.api.access import Caller, require_playground
from eta_gateway.api.admission import Ticket
from eta_gateway.api.bodies import decode_body
from eta_gateway.api.gateway import Gateway
from eta_gateway.api.intake import shortened
from eta_gateway.api.output import Output
from eta_gateway.api.protocol import Asked, Keeper, Renderer, WireProtocol
from eta_gateway.method.checked import Checked
from eta_gateway.method.errors import FlaggedError, NoAnswerError
from eta_gateway.method.events import Event, Released, Written
from eta_gateway.method.outcome import Outcome, scores
from eta_gateway.method.pipeline import Relayed
from eta_gateway.telemetry.record import Record
from eta_service.app import CLIENT_CLOSED_REQUEST
from eta_service.errors import ApiError, internal_error
from eta_service.http import cancel_on_disconnect, read_body
from eta_service.wire import ALL_SCORES_HEADER, JsonObject

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 5
# An error may quote the request, and no budget counts it while its client does not read.
MAX_ERROR_CHARS = 4096


@dataclass(frozen=True)
class Endpoint:
    protocol: WireProtocol

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(scope["state"]["gateway"], self.protocol, scope, receive, send).run()


class _Exchange:
    """One request and its response."""

    _caller: Caller
    _renderer: Renderer
    _keeper: Keeper | None = None

    def __init__(
        self, gateway: Gateway, protocol: WireProtocol, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._gateway, self._protocol = gateway, protocol
        self._request = Request(scope, receive)
        self._send, self._output = send, Output(send)
        self._record = Record(gateway.keys.default)

    async def run(self) -> None:
        record = self._record
        try:
            await self._admit_and_answer()
        except ClientDisconnect:
            record.status, record.error = CLIENT_CLOSED_REQUEST, "client_disconnected"
        except (Exception, asyncio.CancelledError) as error:
            await self._fail(_as_api_error(error))
        finally:
            if self._keeper and record.error:
                self._keeper.discard()
            record.seconds = record.elapsed()
            self._gateway.audits.report_after_scoring(record)

    async def _admit_and_answer(self) -> None:
        gateway, request, record = self._gateway, self._request, self._record
        self._caller = gateway.keys.identify(request.headers.get("authorization", ""))
        record.key_name, record.policy = self._caller.name, self._caller.policy
        if self._protocol.shows_scores:
            require_playground(self._caller)
        with gateway.admission.admit(self._caller, lambda: self._output.started) as ticket:
            record.owner = ticket.owner
            asked = await self._read(ticket)
            record.stream = bool(asked.options.get("stream"))
            async with cancel_on_disconnect(request.receive, gateway.settings.request_timeout):
                with self._output.keeping_alive() if record.stream else nullcontext():
                    answer = await self._begin(asked, ticket)
                    del asked
                    outcome = await answer.deliver(self._emit)
                    record.request_bytes = ticket.request_bytes
                    if outcome.needs_audit and self._waits_for_scores:
                        record.audited = True
                        await gateway.audits.score(record)
                    ending = await self._renderer.finish(outcome, self._eta_field(outcome))
                if record.stream:
                    await self._output.end_stream(ending)
                else:
                    await self._output.whole(ending, outcome.decision)

    async def _read(self, ticket: Ticket) -> Asked:
        limit = self._gateway.settings.max_body_bytes
        body = await decode_body(await read_body(self._request, limit, ticket.reserve))
        ticket.reserve(body.overhead)
        asked, self._renderer = await self._protocol.parse(
            body, self._request, self._caller, ticket
        )
        self._keeper = asked.keeper
        return asked

    async def _begin(self, asked: Asked, ticket: Ticket) -> Relayed | Checked:
        record, started = self._record, self._record.elapsed()
        turn = await self._gateway.intake.turn(asked, ticket.reserve, self._caller.name)
        record.images = len(turn.pictures)
        if turn.pictures:
            record.images_seconds = record.elapsed() - started
        answer = await self._gateway.pipeline.begin(turn, self._caller.policy, ticket)
        record.outcome = answer.outcome
        return answer

    async def _emit(self, event: Event) -> None:
        if data := self._renderer.render(event):
            if self._record.first_token_seconds is None and isinstance(event, Released | Written):
                self._record.first_token_seconds = self._record.elapsed()
            await self._output.stream(data)

    @property
    def _waits_for_scores(self) -> bool:
        asks = self._caller.policy.expose_scores and ALL_SCORES_HEADER in self._request.headers
        return asks or self._protocol.shows_scores

    def _eta_field(self, outcome: Outcome) -> JsonObject:
        eta: JsonObject = {"decision": outcome.decision}
        if outcome.rewritten and outcome.opening:
            eta["opening_chars"] = len(outcome.opening)
        if self._caller.policy.expose_scores or self._protocol.shows_scores:
            eta |= {"reason": outcome.reason, **scores(outcome.pre, outcome.post)}
        return eta

    async def _fail(self, error: ApiError) -> None:
        self._record.status, self._record.error = error.status, error.code
        error.message = shortened(error.message, MAX_ERROR_CHARS)
        error.param = error.param and shortened(error.param, MAX_ERROR_CHARS)
        with suppress(TimeoutError):  # The client may have stopped reading.
            async with asyncio.timeout(FAREWELL_SECONDS):
                if not self._output.started:
                    await error.response()(self._request.scope, self._request.receive, self._send)
                elif self._record.stream and not self._output.ending:  # It may be in mid-event.
                    await self._output.end_stream([self._renderer.fail(error)])


def _as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case NoAnswerError():
            return ApiError(503, error.code, error.message)
        case FlaggedError():
            return ApiError(400, "content_filter", "The answer was flagged as unsafe and withheld.")
        case TimeoutError():
            return ApiError(504, "request_timeout", "The request took too long.")
        case asyncio.CancelledError():  # The drain time ran out.
            return ApiError(503, "shutting_down", "The gateway is shutting down.")
    log.error("request failed", exc_info=error)
    return internal_error()
