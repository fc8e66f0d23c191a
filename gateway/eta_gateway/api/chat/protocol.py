"""`POST /v1/chat/completions`."""

from collections.abc import Collection

from starlette.requests import Request

from eta_gateway.api.access import Caller
from eta_gateway.api.admission import Ticket
from eta_gateway.api.bodies import Body, work_on
from eta_gateway.api.chat.parse import parse_chat
from eta_gateway.api.chat.render import StreamRenderer, WholeRenderer
from eta_gateway.api.protocol import Asked, Renderer


class ChatProtocol:
    path = "/v1/chat/completions"
    shows_scores = False

    def __init__(self, extra_fields: Collection[str]) -> None:
        self._extra_fields = extra_fields

    async def parse(
        self, body: Body, request: Request, caller: Caller, ticket: Ticket
    ) -> tuple[Asked, Renderer]:
        asked = await self.read(body)
        if not asked.options.get("stream"):
            return asked, WholeRenderer()
        include_usage = asked.options.get("stream_options", {}).get("include_usage", False)
        return asked, StreamRenderer(include_usage)

    async def read(self, body: Body) -> Asked:
        fields = await work_on(body.large, parse_chat, body.json, self._extra_fields)
        return Asked(fields.pop("model"), fields.pop("messages"), fields, body.large)
