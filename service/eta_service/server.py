"""Runs an app: claims the port first, so that a busy one is known before a model loads."""

import errno
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import uvicorn
from starlette.types import ASGIApp

from eta_service.connections import Connection, Connections
from eta_service.errors import StartupError
from eta_service.logs import configure_logging

log = logging.getLogger(__name__)

# Longer than the idle time of common load balancers (60 s), so that they close first.
KEEP_ALIVE_SECONDS = 75
BACKLOG = 4096
OPEN_FILES = 24_576  # The most that macOS allows.


def bind(host: str, port: int) -> socket.socket:
    """A port that nobody else can take. Until the socket listens, callers are refused at once."""
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        # Linux lets sockets that all allow reuse share a port until one listens. So reuse is
        # allowed only for a moment, and only to get past the last server's closed connections.
        try:
            sock.bind((host, port))
        except OSError:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((host, port))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        sock.close()
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} is in use: stop what holds it, or choose another with --port."
        else:
            message = f"Cannot listen on {host}:{port} ({error.strerror}): check --host and --port."
        raise StartupError(message) from None
    return sock


def allow_many_sockets() -> None:
    """A stream takes two, and a common default allows 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < OPEN_FILES:
        allowed = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def serve(
    service: str,
    build_app: Callable[[], ASGIApp],
    *,
    host: str,
    port: int,
    log_level: str = "info",
    drain_seconds: int = 60,
) -> None:
    """Serve until SIGTERM or SIGINT, then give open requests `drain_seconds` to finish."""
    configure_logging(service, log_level)
    os.environ.setdefault("OTEL_SERVICE_NAME", f"eta-{service}")
    # uvicorn raises the signal again once it has drained; an orderly stop is a success.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    allow_many_sockets()
    with bind(host, port) as sock:
        server = create_server(_on_a_passing_thread(build_app), drain_seconds)
        _settle_memory()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # For the next server's sake.
        sock.listen(BACKLOG)
        log.info("listening", extra={"host": host, "port": sock.getsockname()[1]})
        server.run(sockets=[sock])


def create_server(app: ASGIApp, drain_seconds: int) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=Connection,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    server = uvicorn.Server(config)
    server.server_state = Connections()
    return server


def _on_a_passing_thread(build_app: Callable[[], ASGIApp]) -> ASGIApp:
    """Loading a model gives its thread a pool of OpenMP threads, which lasts as long as it does.

    Beside the model thread's pool that makes more threads than cores, and libgomp then puts them
    to sleep after every operation.
    """
    built = Future[ASGIApp]()

    def build() -> None:
        try:
            built.set_result(build_app())
        except BaseException as error:
            built.set_exception(error)

    threading.Thread(target=build, daemon=True).start()  # Ctrl-C need not wait for a download.
    return built.result()


def _settle_memory() -> None:
    gc.freeze()  # What start-up built stays for good, so collections need not visit it.
    # glibc returns a large block to the kernel when it is freed, and each image would then fault
    # its pages in again. Freeing a larger one first raises that threshold: see mallopt(3).
    bytes(8 << 20)
