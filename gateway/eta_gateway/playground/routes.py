"""The playground's page, and what it needs to know before it asks."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route

from eta_gateway.api.gateway import Gateway
from eta_gateway.api.pages import PageFiles
from eta_service.wire import json_response

PAGE = "/playground"

_POLICY = (
    "img-src 'self' blob:",
    "require-trusted-types-for 'script'",  # The browser refuses to parse any string as HTML.
)


def playground_routes() -> list[BaseRoute]:
    return [
        Route("/", _to_page),
        Route(PAGE, _to_page),
        Route(f"{PAGE}/setup", _setup),
        Mount(PAGE, PageFiles(Path(__file__).with_name("static"), *_POLICY)),
    ]


async def _to_page(_: Request) -> Response:
    return RedirectResponse(f".{PAGE}/")  # Relative, so that a proxy's path prefix is kept.


async def _setup(request: Request) -> Response:
    """What the page must know before it asks. A 401 tells it to ask for a key."""
    gateway: Gateway = request.state.gateway
    gateway.keys.identify(request.headers.get("authorization", ""))
    await gateway.backends.catalog.refresh()
    settings = gateway.settings.model_dump(include={"rule", "shadow", "max_body_bytes"})
    return json_response({"model": gateway.backends.catalog.first, **settings})
