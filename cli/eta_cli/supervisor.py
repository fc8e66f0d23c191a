"""Runs `eta` servers as children: shows their progress, and stops all when one stops."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import httpx
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from eta_cli.child import DRAIN_SECONDS, STOP_SECONDS
from eta_service.errors import StartupError

POLL_SECONDS = 0.25
PLAIN_PROGRESS_SECONDS = 5

console = Console(highlight=False, markup=False, soft_wrap=True)


@dataclass
class Service:
    name: str
    arguments: list[str]
    host: str
    claim: socket.socket
    """Holds the port until the server starts."""
    env: dict[str, str]
    last_line: str = "starting"
    ready: bool = False

    def __post_init__(self) -> None:
        self.port: int = self.claim.getsockname()[1]

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return str(httpx.URL(scheme="http", host=host, port=self.port))

    def start(self) -> None:
        address = ["--host", self.host, "--port", str(self.port)]
        command = [sys.executable, "-m", "eta_cli.child", *self.arguments, *address]
        self.claim.close()
        self.process = subprocess.Popen(
            [*command, "--drain-seconds", str(DRAIN_SECONDS)],
            # The hub's download bars stay on in a pipe only with this position.
            env=os.environ | self.env | {"TQDM_POSITION": "-1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def check_alive(self) -> None:
        if (status := self.process.poll()) is None:
            return
        self._reader.join(1)
        if self.last_line.startswith("eta: "):
            raise StartupError(f"The {self.name} stopped. {self.last_line.removeprefix('eta: ')}")
        cause = "was killed, perhaps for lack of memory" if status == -9 else f"ended ({status})"
        command = " ".join(["eta", *self.arguments])
        raise StartupError(f"The {self.name} {cause}. To see why, run it alone: {command}")

    def _read_output(self) -> None:
        # Text mode ends a line at a carriage return too, which is how progress bars redraw.
        for raw in self.process.stdout or ():
            line = Text.from_ansi(raw).plain.strip()
            if line.startswith("{"):
                console.print(line, style="dim")
            elif line:
                self.last_line = line


def supervise(backends: list[Service], gateway: Service, welcome: str) -> None:
    """The gateway starts last, so that it is never ready before all its back ends are."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    running: list[Service] = []
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.callback(_stop, running)
        for stage in (backends, [gateway]):
            for service in stage:
                service.start()
                running.append(service)
            _wait_until_ready(stage, running)
        console.print(welcome)
        while True:
            _pause_and_check(running)


def _wait_until_ready(stage: list[Service], running: list[Service]) -> None:
    printed = 0.0
    live = Live(console=console, transient=not console.is_terminal)
    with live, httpx.Client(trust_env=False) as client:
        while not all(service.ready for service in stage):
            _pause_and_check(running)
            for service in stage:
                with suppress(httpx.TransportError):
                    service.ready = service.ready or client.get(f"{service.url}/readyz").is_success
            live.update(table := _progress(stage))
            if not console.is_terminal and time.monotonic() - printed > PLAIN_PROGRESS_SECONDS:
                printed = time.monotonic()
                console.print(table)


def _progress(services: list[Service]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(min_width=12)
    table.add_column(no_wrap=True, max_width=max(console.width - 14, 10))
    for service in services:
        state = Text("ready", "green") if service.ready else Text(service.last_line)
        table.add_row(service.name, state)
    return table


def _pause_and_check(running: list[Service]) -> None:
    time.sleep(POLL_SECONDS)
    for service in running:
        service.check_alive()


def _stop(running: list[Service]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # A second Ctrl-C must leave no orphans.
        signal.signal(number, signal.SIG_IGN)
    for service in running:
        service.process.terminate()
    for service in running:
        with suppress(subprocess.TimeoutExpired):
            service.process.wait(STOP_SECONDS)
        service.process.kill()
        service.process.wait()
