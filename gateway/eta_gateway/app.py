"""The gateway's routes. There are no others: nothing reaches the worker unguarded."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from eta_gateway.api.access_files import AccessFiles
from eta_gateway.api.chat.protocol import ChatProtocol
from eta_gateway.api.docs import docs_routes
from eta_gateway.api.endpoint import Endpoint
from eta_gateway.api.gateway import Gateway, open_gateway
from eta_gateway.api.openapi import describe
from eta_gateway.api.output import DECISION_HEADER
from eta_gateway.api.protocol import WireProtocol
from eta_gateway.api.responses.archive import Archive
from eta_gateway.api.responses.protocol import ResponsesProtocol
from eta_gateway.api.responses.routes import stored_response_routes
from eta_gateway.playground.routes import playground_routes
from eta_gateway.playground.trace import TracedProtocol
from eta_gateway.settings import Settings
from eta_gateway.store.opening import store_for
from eta_gateway.telemetry.metrics import Metrics
from eta_gateway.telemetry.reviews import Reviews
from eta_service.app import create_base_app, tracing_is_configured
from eta_service.encoding import json_response
from eta_service.wire import REQUEST_ID_HEADER, JsonObject


def create_app(settings: Settings, env_file: Path | None = None) -> FastAPI:
    """`env_file` is where the settings came from. Its keys are read again when it changes."""
    metrics = Metrics()
    access, reviews = AccessFiles(settings, env_file), Reviews(settings, metrics)
    archive = Archive(store_for(settings), settings.max_body_bytes, metrics.count_unstored)
    protocols: list[WireProtocol] = [
        ChatProtocol(settings.extra_fields),
        ResponsesProtocol(settings.extra_fields, archive),
    ]
    traced = TracedProtocol(settings.extra_fields)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Gateway]]:
        async with (
            archive.running(),
            open_gateway(settings, metrics, access, reviews) as app.state.gateway,
        ):
            yield {"gateway": app.state.gateway}

    def running() -> Gateway:
        gateway: Gateway = app.state.gateway
        return gateway

    app = create_base_app(
        "ETA Gateway",
        metrics.registry,
        lambda: running().health.readiness(),
        lifespan=lifespan,
        unlogged={protocol.path for protocol in (*protocols, traced)},
        name_key=access.keys.name,
    )
    app.router.routes[:0] = [Route(p.path, Endpoint(p), methods=["POST"]) for p in protocols]
    app.router.routes.extend(docs_routes())
    app.include_router(stored_response_routes(archive))
    app.router.routes.extend(playground_routes(traced))

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        running().keys.identify(request.headers.get("authorization", ""))
        return json_response({"object": "list", "data": await running().backends.catalog.refresh()})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        running().keys.identify(request.headers.get("authorization", ""))
        catalog = running().backends.catalog
        await catalog.resolve(name)
        return json_response(catalog.entries[name])

    def openapi() -> JsonObject:
        return describe(app.title, app.version, running().backends.catalog.first)

    app.openapi = openapi  # type: ignore[method-assign]

    if settings.cors_origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in settings.cors_origins],
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_HEADER, DECISION_HEADER, "retry-after"],
        )
        app.user_middleware.append(cors)  # Inside the request id, so that preflights have one.
    if tracing_is_configured():
        _trace_backend_calls()
    return app


def _trace_backend_calls() -> None:
    from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor

    AioHttpClientInstrumentor().instrument()
