"""`POST /v1/responses`."""

from collections.abc import Collection

from starlette.requests import Request

from eta_gateway.api.access import Caller
from eta_gateway.api.admission import Ticket
from eta_gateway.api.bodies import Body, work_on
from eta_gateway.api.protocol import Asked, Renderer
from eta_gateway.api.responses import ids
from eta_gateway.api.responses.archive import Archive, History, NewEntry
from eta_gateway.api.responses.conversation import ItemReader, arrange
from eta_gateway.api.responses.parse import Parsed, parse_request
from eta_gateway.api.responses.render import ResponseRenderer
from eta_service.errors import bad_request
from eta_service.wire import JsonObject


class ResponsesProtocol:
    path = "/v1/responses"
    shows_scores = False

    def __init__(self, extra_fields: Collection[str], archive: Archive) -> None:
        self._extra_fields = extra_fields
        self._archive = archive

    async def parse(
        self, body: Body, request: Request, caller: Caller, ticket: Ticket
    ) -> tuple[Asked, Renderer]:
        parsed = await work_on(body.large, parse_request, body.json, self._extra_fields)
        archive, owner = self._archive, caller.owner or ""
        previous = parsed.request.previous_response_id
        history = await archive.recall(owner, previous, parsed.references, ticket.reserve)
        large = body.large or history.large
        asked, added = await work_on(large, _conversation, parsed, history, large)
        response_id, entry = ids.new_response_id(), None
        if parsed.request.store and archive.store:
            asked.keeper = entry = NewEntry(archive, owner, response_id, added, history, large)
        return asked, ResponseRenderer(response_id, parsed, entry, ticket.hold)


def _conversation(parsed: Parsed, history: History, large: bool) -> tuple[Asked, list[JsonObject]]:
    """All of it, and the messages that this request adds. They share their `image_url` objects."""
    reader, earlier = ItemReader(), []
    for messages, output in history.turns:
        earlier += messages + reader.read(output, {})
    reader.name_images(earlier, "previous_response_id")
    added = reader.read(parsed.items, history.items)
    if not (messages := arrange(parsed.request.instructions, earlier + added)):
        raise bad_request("`input` holds no message.", "input")
    asked = Asked(
        parsed.request.model, messages, parsed.options, large, "input", reader.image_params
    )
    return asked, added
