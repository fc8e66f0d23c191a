"""`/docs`: Swagger UI over the OpenAPI description. Its files come from fastapi-offline."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route

from eta_gateway.api.pages import PageFiles


def docs_routes() -> list[BaseRoute]:
    static = Path(__file__).with_name("static")
    files = PageFiles(static, "img-src 'self' data:", package="fastapi_offline")

    async def page(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    return [Route("/docs", page), Route("/docs/", _to_page), Mount("/docs", files)]


async def _to_page(_: Request) -> Response:
    return RedirectResponse("../docs")  # Relative, so that a proxy's path prefix is kept.
