"""What a client can hold on any of the servers, tried over real sockets."""

import asyncio
import socket
import threading
import time
from contextlib import ExitStack, suppress

import httpx
import pytest

from eta_service import connections, server
from eta_service.connections import MAX_HEAD_BYTES, MAX_HEADERS
from eta_service.errors import StartupError
from tests.support.servers import wait_until

MIB = 1 << 20
GET = b"GET / HTTP/1.1\r\nhost: x\r\n"
POST = b"POST /%b HTTP/1.1\r\nhost: x\r\n"


async def app(scope, receive, send):
    async def write(body, more=True):
        await send({"type": "http.response.body", "body": body, "more_body": more})

    if scope["type"] != "http":
        return
    while scope["path"] == "/read" and (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200})
    match scope["path"]:
        case "/large":
            await write(bytes(2 * MIB))
        case "/pieces":
            for _ in range(32):
                await write(bytes(MIB // 16))
        case "/wait":
            await asyncio.sleep(0.6)
        case "/returns":
            await write(bytes(8 * MIB))
            return
        case "/cancelled":
            await write(bytes(8 * MIB))
            asyncio.current_task().cancel()
    await write(b"done", more=False)


class Served:
    def __init__(self, port, state, stack):
        self.port, self.state, self._stack = port, state, stack

    def connect(self, data=b""):
        client = self._stack.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        client.settimeout(10)
        client.connect(("127.0.0.1", self.port))
        client.sendall(data)
        return client


@pytest.fixture
def served(monkeypatch, caplog):
    monkeypatch.setattr(connections, "CHECK_SECONDS", 0.02)
    running = server.create_server(app, 1)
    with socket.create_server(("127.0.0.1", 0)) as sock:
        thread = threading.Thread(target=running.run, args=([sock],), daemon=True)
        thread.start()
        with ExitStack() as clients:
            yield Served(sock.getsockname()[1], running.server_state, clients)
        running.should_exit = True
        thread.join()
    assert not [each for each in caplog.get_records("call") if each.levelname == "ERROR"]
    assert not running.server_state.waiting


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.3)
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.3)


def read_to_the_end(client, pause=0):
    data = b""
    with suppress(ConnectionResetError):
        while not data.endswith(b"done\r\n0\r\n\r\n") and (piece := client.recv(1 << 16)):
            data += piece
            time.sleep(pause)
    return data


def keep_sending(client, piece, times, pause=0):
    for _ in range(times):
        client.sendall(piece)
        time.sleep(pause)


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (b"GET /", b"a"),
        (GET + b"x: ", b"a"),
        (GET, b"x: a\r\n"),
        (b"", b"\r\n"),
        (POST % b"read" + b"transfer-encoding: chunked\r\n\r\n0\r\nx: ", b"a"),
    ],
    ids=["url", "value", "headers", "blank lines", "trailer"],
)
def test_an_endless_head_is_cut(served, start, piece):
    client = served.connect(start)
    with pytest.raises(ConnectionError):
        keep_sending(client, piece * MIB, 64)


def test_a_head_may_reach_its_limits_in_every_request(served):
    def head(size):
        return (GET + b"x: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    client = served.connect()
    for allowed in (head(MAX_HEAD_BYTES), GET + b"x: a\r\n" * (MAX_HEADERS - 1) + b"\r\n") * 2:
        client.sendall(allowed)
        assert read_to_the_end(client).startswith(b"HTTP/1.1 200")
    for refused in (head(MAX_HEAD_BYTES + 1), GET + b"x: a\r\n" * MAX_HEADERS + b"\r\n"):
        answer = read_to_the_end(served.connect(refused))
        assert answer.startswith(b"HTTP/1.1 431")
        assert b"headers_too_large" in answer
    for body in (bytes(MIB), iter([b"a"] * MAX_HEAD_BYTES)):
        url = f"http://127.0.0.1:{served.port}/read"
        assert httpx.post(url, content=body, verify=False).text == "done"


@pytest.mark.parametrize(
    ("start", "drip"),
    [
        (b"", b""),
        (GET + b"x: ", b"a"),
        (GET + b"\r\n" + GET + b"x: ", b"a"),
        (GET + b"\r\n", b"\r\n"),
        (POST % b"early" + b"content-length: 9999\r\n\r\n", b"a"),
    ],
    ids=["nothing", "first head", "second head", "blank lines", "body after the answer"],
)
def test_a_client_that_never_gets_to_a_request_is_closed(impatient, served, start, drip):
    client = served.connect(start)
    if drip:
        with pytest.raises(ConnectionError):
            keep_sending(client, drip, 500, pause=0.02)
    else:
        assert client.recv(1) == b""


def test_a_request_in_progress_has_no_such_limit(impatient, served):
    assert b"done" in read_to_the_end(served.connect(POST % b"wait" + b"\r\n"))


def test_the_connection_that_has_waited_longest_makes_room(served, monkeypatch):
    monkeypatch.setattr(connections, "MAX_WAITING", 3)
    busy = served.connect(POST % b"read" + b"content-length: 1\r\n\r\n")
    wait_until(lambda: served.state.tasks)
    oldest, *_, newest = (served.connect(GET) for _ in range(4))
    assert read_to_the_end(oldest) == b""
    for client, rest in ((newest, b"\r\n"), (busy, b"a")):
        client.sendall(rest)
        assert b"done" in read_to_the_end(client)


def test_a_few_requests_may_be_pipelined_but_not_thousands(served):
    few = served.connect((GET + b"\r\n") * 3 + GET + b"connection: close\r\n\r\n")
    assert few.makefile("rb").read().count(b"done") == 4
    assert read_to_the_end(served.connect((GET + b"\r\n") * 1000)) == b""


@pytest.mark.parametrize("path", [b"returns", b"cancelled"])
def test_an_unfinished_answer_is_dropped_with_its_app(served, path):
    client = served.connect(POST % path + b"\r\n")
    client.recv(1)
    wait_until(lambda: not served.state.connections)
    assert len(read_to_the_end(client)) < MIB


@pytest.mark.parametrize("path", [b"large", b"pieces"])
def test_a_reader_is_cut_if_it_stops_but_not_if_it_is_slow(impatient, served, path):
    slow, stopped = (served.connect(POST % path + b"\r\n") for _ in range(2))
    assert b"done" in read_to_the_end(slow, pause=0.03)
    wait_until(lambda: not served.state.connections and not served.state.tasks)
    assert len(read_to_the_end(stopped)) < MIB


@pytest.mark.parametrize("used_before", [False, True])
def test_a_port_is_taken_before_its_server_listens(used_before):
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        address = earlier.getsockname()
        if used_before:  # The side that closes first lingers on the port.
            with socket.create_connection(address):
                earlier.accept()[0].close()
    with server.bind(*address):
        with pytest.raises(StartupError, match="in use"):
            server.bind(*address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
