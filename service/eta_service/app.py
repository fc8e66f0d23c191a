"""The base of every server: health, metrics, request ids, traces and errors in one shape."""

import logging
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    ProcessCollector,
    generate_latest,
)
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Lifespan, Message, Receive, Scope, Send

from eta_service.encoding import json_response
from eta_service.errors import ApiError, internal_error
from eta_service.logs import request_id
from eta_service.wire import REQUEST_ID_HEADER

log = logging.getLogger(__name__)

Readiness = Callable[[], tuple[bool, Mapping[str, object]]]
"""Whether to send the process traffic, and details for whoever asks why."""

OPERATIONS_PATHS = frozenset({"/healthz", "/readyz", "/metrics"})
CLIENT_CLOSED_REQUEST = 499
LOGGED_PATH_CHARS = 200

_UNKNOWN = "eta.unknown_route"  # In the scope: what to log of such a call.
_ID_HEADER = REQUEST_ID_HEADER.encode()
_USABLE_ID = re.compile(rb"[\w.:-]{1,128}")


def create_base_app(
    title: str,
    registry: CollectorRegistry,
    readiness: Readiness,
    *,
    lifespan: Lifespan[FastAPI] | None = None,
    unlogged: Collection[str] = (),
    name_key: Callable[[str], str | None] = lambda _: None,
) -> FastAPI:
    """`unlogged` names the routes that write their own log line, or are polled.

    `name_key` gives the name of the key in an Authorization header.
    """

    async def answer_unknown_route(request: Request, error: HTTPException) -> Response:
        method, path = request.method, request.scope["path"]
        key = name_key(request.headers.get("authorization", ""))
        request.scope[_UNKNOWN] = {"key": key, "method": method, "path": path[:LOGGED_PATH_CHARS]}
        refusal = ApiError(error.status_code, "unknown_route", f"{error.detail}: {method} {path}")
        refusal.headers.update(error.headers or {})
        return refusal.response()

    traced = tracing_is_configured()
    app = FastAPI(
        title=title,
        version=version("eta-gateway"),
        lifespan=lifespan,
        docs_url=None,  # FastAPI's two pages load their scripts from a CDN.
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={ApiError: _answer_error, HTTPException: answer_unknown_route},
        telemetry={
            "auto_configure": traced,
            "tracing": traced,
            "metrics": False,
            "logs": False,  # They would quote exception messages, which may hold prompts.
            "operation_spans": False,
            "exclude": lambda scope: scope["path"] in OPERATIONS_PATHS,
        },
    )
    app.add_middleware(RequestScope, registry=registry, unlogged=unlogged)
    ProcessCollector(registry=registry)

    async def healthz(_: Request) -> Response:
        return json_response({"alive": True})

    async def readyz(_: Request) -> Response:
        ready, details = readiness()
        return json_response({"ready": ready, **details}, 200 if ready else 503)

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    for endpoint in (healthz, readyz, metrics):
        app.add_route(f"/{endpoint.__name__}", endpoint, include_in_schema=False)
    return app


def tracing_is_configured() -> bool:
    return any(os.getenv(f"OTEL_EXPORTER_OTLP_{scope}ENDPOINT") for scope in ("", "TRACES_"))


class RequestScope:
    """Gives a request its id, counts and logs it, and answers for a handler that crashed."""

    def __init__(
        self, app: ASGIApp, registry: CollectorRegistry, unlogged: Collection[str]
    ) -> None:
        self._app = app
        self._unlogged = unlogged
        requests = Counter(
            "eta_http_requests",
            "HTTP requests, other than health checks and scrapes.",
            ["route", "status"],
            registry=registry,
        )
        self._series = cache(requests.labels)  # `labels` checks its arguments, under a lock.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = dict(scope["headers"]).get(_ID_HEADER, b"")
        current = given.decode() if _USABLE_ID.fullmatch(given) else os.urandom(16).hex()
        request_id.set(current)
        started = time.perf_counter()
        status = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (_ID_HEADER, current.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception:
            log.exception("request failed")
            if status is None:
                await internal_error().response()(scope, receive, send_with_id)
        if (path := scope["path"]) not in OPERATIONS_PATHS:
            # FastAPI names only its own kind of route in the scope.
            route = path if path in self._unlogged else getattr(scope.get("route"), "path", "other")
            self._report(scope, route, status or CLIENT_CLOSED_REQUEST, started)
        return None

    def _report(self, scope: Scope, route: str, status: int, started: float) -> None:
        self._series(route, status).inc()
        if route not in self._unlogged or _UNKNOWN in scope:
            ms = round((time.perf_counter() - started) * 1e3)
            line = {"route": route, "status": status, "ms": ms, **scope.get(_UNKNOWN, {})}
            log.info("request", extra=line)


async def _answer_error(_: Request, error: ApiError) -> Response:
    return error.response()
