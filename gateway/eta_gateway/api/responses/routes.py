"""`GET` and `DELETE /v1/responses/ID`."""

import asyncio
from contextlib import suppress

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from eta_gateway.api.gateway import Gateway
from eta_gateway.api.output import Output
from eta_gateway.api.responses.archive import Archive
from eta_gateway.store.interface import Reserve
from eta_service.errors import bad_request

PATH = "/v1/responses/{response_id}"


def stored_response_routes(archive: Archive) -> APIRouter:
    router = APIRouter()

    @router.api_route(PATH, methods=["GET", "DELETE"])
    async def stored_response() -> Response:
        return _StoredResponse(archive)

    return router


class _StoredResponse(Response):
    """It does its work as it is sent, so that it stays counted until its client has read it."""

    def __init__(self, archive: Archive) -> None:
        super().__init__()
        self._archive = archive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, output = Request(scope), Output(send)
        gateway: Gateway = request.state.gateway
        caller = gateway.keys.identify(request.headers.get("authorization", ""))
        with gateway.admission.admit(caller, lambda: output.started) as ticket:
            body = await self._answer(request, caller.owner or "", ticket.reserve)
            with suppress(TimeoutError):  # The server closes what is left unfinished.
                async with asyncio.timeout(gateway.settings.request_timeout):
                    await output.whole([body])

    async def _answer(self, request: Request, owner: str, reserve: Reserve) -> bytes | memoryview:
        response_id = request.path_params["response_id"]
        if request.method == "DELETE":
            await self._archive.delete(owner, response_id)
            return msgspec.json.encode({"id": response_id, "object": "response", "deleted": True})
        if request.query_params.get("stream") == "true":
            raise bad_request("A stored response is not streamed: leave out `stream`.", "stream")
        return await self._archive.response(owner, response_id, reserve)
