"""JSON on its way to a client: as a whole response, or as a server-sent event."""

from collections.abc import Mapping

import msgspec
from starlette.responses import Response

SSE_DONE = b"data: [DONE]\n\n"


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def sse_event(content: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)
