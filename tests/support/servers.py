"""Real servers for tests: an app on a socket in this process, or an `eta` command in another."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from eta_service.server import create_server

ETA = str(Path(sys.executable).with_name("eta"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def wait_until(condition, seconds=30):
    """Poll until `condition` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s: {condition}"
        time.sleep(0.01)
    return result


def answers(url):
    try:
        return httpx.get(url, verify=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def serving(app, port=0):
    """Run `app` under uvicorn in a thread, and yield its base URL."""
    server = create_server(app, drain_seconds=1)
    with socket.create_server(("127.0.0.1", port)) as sock:
        thread = threading.Thread(target=server.run, args=([sock],), daemon=True)
        thread.start()
        wait_until(lambda: server.started or not thread.is_alive())
        assert server.started
        try:
            yield f"http://127.0.0.1:{sock.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class Process:
    """A server process on a port of its own, stopped when its `with` block ends."""

    def __init__(self, *command, env=None, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.NamedTemporaryFile("w+", suffix=".log")  # noqa: SIM115
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("ETA_")}
        self.popen = subprocess.Popen(
            [*map(str, command), "--port", str(self.port)],
            env=inherited | (env or {}),
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_ready(self, path="/readyz", seconds=300):
        def ready():
            assert self.popen.poll() is None, self.output
            time.sleep(0.05)
            return answers(self.url + path)

        wait_until(ready, seconds)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.terminate()
        try:
            self.popen.wait(20)
        finally:
            self.popen.kill()
            self._log.close()


def gateway_environment(up):
    """The environment that a running `eta up` gave its gateway, with the back ends' URLs."""
    children = psutil.Process(up.popen.pid).children()
    [gateway] = [child for child in children if "gateway" in child.cmdline()]
    return gateway.environ()
