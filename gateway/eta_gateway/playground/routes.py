"""The playground's page, and what it needs to know before it asks."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Match, Mount, Route
from starlette.types import Receive, Scope, Send

from eta_gateway.api.access import require_playground
from eta_gateway.api.endpoint import Endpoint
from eta_gateway.api.gateway import Gateway
from eta_gateway.api.pages import PageFiles
from eta_gateway.api.protocol import WireProtocol
from eta_service.encoding import json_response

PAGE = "/playground"

_POLICY = (
    "img-src 'self' blob:",
    "require-trusted-types-for 'script'",  # The browser refuses to parse any string as HTML.
)


def playground_routes(chat: WireProtocol) -> list[BaseRoute]:
    routes = [
        Route(chat.path, Endpoint(chat), methods=["POST"]),
        Route("/", _to_page),
        Route(PAGE, _to_page),
        Route(f"{PAGE}/setup", _setup),
        Mount(PAGE, PageFiles(Path(__file__).with_name("static"), *_POLICY)),
    ]
    return list(map(_WhileAllowed, routes))


class _WhileAllowed(BaseRoute):
    """A route that exists only while some key's policy has the playground."""

    def __init__(self, route: BaseRoute) -> None:
        self._route = route

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        gateway: Gateway = scope["state"]["gateway"]
        allowed = any(policy.playground for policy in gateway.keys.policies.values())
        return self._route.matches(scope) if allowed else (Match.NONE, {})

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._route.handle(scope, receive, send)


async def _to_page(_: Request) -> Response:
    return RedirectResponse(f".{PAGE}/")  # Relative, so that a proxy's path prefix is kept.


async def _setup(request: Request) -> Response:
    """What the page must know before it asks. A 401 tells it to ask for a key."""
    gateway: Gateway = request.state.gateway
    caller = gateway.keys.identify(request.headers.get("authorization", ""))
    require_playground(caller)
    await gateway.backends.catalog.refresh()
    settings = caller.policy.model_dump(include={"rule", "shadow"})
    settings["max_body_bytes"] = gateway.settings.max_body_bytes
    return json_response({"model": gateway.backends.catalog.first, **settings})
