"""`POST /v1/chat/completions`: admits a request, runs the pipeline, and accounts for the end."""

import asyncio
import logging
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from eta_gateway.api.reply import HttpReply
from eta_gateway.api.stream import StreamReply
from eta_gateway.api.whole import WholeReply
from eta_gateway.chat.request import Chat, parse_chat
from eta_gateway.gateway import Gateway
from eta_gateway.record import Record
from eta_gateway.reporting import reason
from eta_service.app import CLIENT_CLOSED_REQUEST
from eta_service.errors import ApiError, internal_error
from eta_service.http import cancel_on_disconnect, read_body
from eta_service.wire import ALL_SCORES_HEADER, JsonObject

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 5


class Completion:
    """One request, as an ASGI endpoint: it needs to hold back headers and to hear a hang-up."""

    stream_reply = StreamReply

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._gateway: Gateway = scope["state"]["gateway"]
        self._request = Request(scope, receive)
        self._send = send
        self._record = Record()
        self._reply: HttpReply | None = None

    def __await__(self) -> Generator[Any, None, None]:
        return self._run().__await__()

    async def _run(self) -> None:
        record = self._record
        try:
            await self._admit_and_answer()
        except ClientDisconnect:
            record.status, record.error = CLIENT_CLOSED_REQUEST, "client_disconnected"
        except asyncio.CancelledError:  # The drain time ran out.
            await self._fail(ApiError(503, "shutting_down", "The gateway is shutting down."))
        except ApiError as error:
            await self._fail(error)
        except TimeoutError:
            await self._fail(ApiError(504, "request_timeout", "The request took too long."))
        except Exception:
            log.exception("request failed")
            await self._fail(internal_error())
        finally:
            self._gateway.reporter.report(record)

    async def _admit_and_answer(self) -> None:
        gateway, request, settings = self._gateway, self._request, self._gateway.settings
        self._record.key_name = gateway.keys.identify(request.headers.get("authorization", ""))
        with gateway.admission.admit() as ticket:
            chat = parse_chat(
                await read_body(request, settings.max_body_bytes, ticket.reserve), settings
            )
            chat.on_unload = ticket.release
            async with cancel_on_disconnect(request.receive, settings.request_timeout):
                await self._answer(chat, ticket.reserve)

    async def _answer(self, chat: Chat, reserve: Callable[[int], None]) -> None:
        gateway, record = self._gateway, self._record
        record.stream, record.images = bool(chat.fields.stream), len(chat.image_urls)
        rendering = self.stream_reply if record.stream else WholeReply
        self._reply = reply = rendering(self._send, chat, record)
        with reply.keeping_alive():
            chat.body["model"] = await gateway.backends.catalog.resolve(chat.fields.model)
            if chat.image_urls:
                with record.timing("images"):
                    await chat.load_pictures(gateway.pictures, reserve)
            await gateway.pipeline.answer(chat, reply, record)
            if record.audit and self._waits_for_scores:
                audit, record.audit = record.audit, None
                await audit()
        await reply.close(self._eta_field())

    @property
    def _waits_for_scores(self) -> bool:
        return self._gateway.settings.expose_scores and ALL_SCORES_HEADER in self._request.headers

    def _eta_field(self) -> JsonObject:
        record = self._record
        if not self._gateway.settings.expose_scores:
            return {"decision": record.decision}
        return {"decision": record.decision, "reason": reason(record), **record.scores()}

    async def _fail(self, error: ApiError) -> None:
        self._record.status, self._record.error = error.status, error.code
        with suppress(TimeoutError):  # The client may have stopped reading.
            async with asyncio.timeout(FAREWELL_SECONDS):
                if not (self._reply and self._reply.started):
                    await error.response()(self._request.scope, self._request.receive, self._send)
                elif isinstance(self._reply, StreamReply):
                    await self._reply.fail(error)
