"""`GET` and `DELETE /v1/responses/ID`."""

from fastapi import APIRouter, Request, Response

from eta_gateway.api.gateway import Gateway
from eta_gateway.api.responses.archive import Archive
from eta_service.encoding import json_response
from eta_service.errors import bad_request

PATH = "/v1/responses/{response_id}"


def stored_response_routes(archive: Archive) -> APIRouter:
    router = APIRouter()

    @router.api_route(PATH, methods=["GET", "DELETE"])
    async def stored_response(response_id: str, request: Request) -> Response:
        gateway: Gateway = request.state.gateway
        caller = gateway.keys.identify(request.headers.get("authorization", ""))
        owner = caller.owner or ""
        with gateway.admission.admit(caller) as ticket:
            if request.method == "DELETE":
                await archive.delete(owner, response_id)
                return json_response({"id": response_id, "object": "response", "deleted": True})
            if request.query_params.get("stream") == "true":
                raise bad_request(
                    "A stored response is not streamed: leave out `stream`.", "stream"
                )
            stored = await archive.response(owner, response_id, ticket.reserve)
            return Response(stored, media_type="application/json")

    return router
