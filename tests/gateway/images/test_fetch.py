"""Image URLs are fetched as they are written, within limits, and never from private hosts."""

import asyncio
import gzip
import json
import socket
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import pytest
from PIL import Image
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response, StreamingResponse

from eta_gateway.images.fetch import Fetcher, is_public
from eta_gateway.settings import Settings
from eta_service.errors import ApiError
from tests.support.servers import serving, wait_until
from tests.support.stack import bearer, data_url, encoded, user

GZIP = {"content-encoding": "gzip"}


class Host:
    """Serves a blue picture first and red ones afterwards."""

    def __init__(self):
        self.calls, self.targets = [], []

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        request = Request(scope)
        self.calls.append(request.url.path)
        self.targets.append(b"%b?%b" % (scope["raw_path"], scope["query_string"]))
        response = Response(encoded(Image.new("RGB", (8, 8), "red" if self.calls[1:] else "blue")))
        if target := request.query_params.get("to"):
            response = Response(status_code=302, headers={"location": target})
        elif size := request.query_params.get("gzip"):
            response = Response(gzip.compress(bytes(int(size))), headers=GZIP)
        elif request.url.path == "/not-gzip":
            response = Response(b"plain", headers=GZIP)
        elif request.url.path == "/loop":
            response = RedirectResponse("/loop")
        elif request.url.path == "/endless":
            response = StreamingResponse(iter(lambda: b"0" * 1000, None))
        elif request.url.path == "/slow":
            while (await receive())["type"] != "http.disconnect":
                pass
        elif request.url.path == "/missing":
            response = Response(status_code=404)
        await response(scope, receive, send)


@pytest.fixture
def host():
    app = Host()
    with serving(app) as app.url:
        yield app


def test_a_url_is_fetched_once_and_never_passed_on(start, backends, host):
    gateway = start(image_hosts="127.0.0.1", rule="pre", pre_threshold=0)
    url = f"{host.url}/picture"
    assert gateway.chat(user("Hi", url, url)).decision == "aligned"
    assert host.calls == ["/picture"]
    assert data_url(backends.clip.calls[0]) in str(backends.worker.calls)
    assert host.url not in str([backends.worker.calls, backends.worker.searches])


def test_slow_urls_of_one_key_do_not_hold_up_those_of_another(start_gateway, host):
    gateway = start_gateway(
        image_hosts="127.0.0.1", api_keys="batch:b,chat:c", max_images=100, fetch_timeout=600
    )
    slow = gateway.request(user("Hi", *(f"{host.url}/slow?{n}" for n in range(100))))
    with closing(HTTPConnection(gateway.url.removeprefix("http://"))) as batch:
        batch.request("POST", gateway.path, json.dumps(slow), bearer("b"))
        wait_until(lambda: len(host.calls) == 100)
        assert gateway.chat(user("Hi", host.url), headers=bearer("c")).status == 200


def test_a_private_address_is_never_dialled(gateway, host):
    for name in ("127.0.0.1", "localhost", "127.1", "2130706433", "[::ffff:127.0.0.1]"):
        answer = gateway.chat(user("Hi", host.url.replace("127.0.0.1", name)))
        assert answer.error["code"] == "invalid_image_url"
    assert "private address" in gateway.chat(user("Hi", host.url)).error["message"]
    assert not host.calls


def test_an_allowed_host_cannot_redirect_to_one_that_is_not(start, host):
    gateway = start(image_hosts=host.url.removeprefix("http://"))
    assert gateway.chat(user("Hi", f"{host.url}/?to=/picture")).status == 200
    elsewhere = host.url.replace("127.0.0.1", "localhost")
    answer = gateway.chat(user("Hi", f"{host.url}/?to={elsewhere}/secret"))
    assert "private address" in answer.error["message"]
    assert "/secret" not in host.calls


def test_fetches_are_limited(start_gateway, host):
    gateway = start_gateway(image_hosts="127.0.0.1", max_fetch_bytes=5000, fetch_timeout=1)
    limits = {"endless": "5,000 bytes", "slow": "1 seconds", "loop": "5 times", "missing": "404"}
    for path, cause in limits.items():
        answer = gateway.chat(user("Hi", f"{host.url}/{path}"))
        assert (answer.status, cause in answer.error["message"]) == (400, True)


async def fetch(url, reserve=lambda size: None, **settings):
    backends = dict.fromkeys(("worker_url", "clip_url", "reward_url"), "http://127.0.0.1/v1")
    fetcher = Fetcher(Settings(**backends, **settings))
    try:
        return await fetcher.fetch(url, reserve)
    finally:
        await fetcher.close()


async def test_a_signed_url_keeps_its_escapes(host):
    signed = "/lake%20%281%29%3Abig%2f%7E.png?sig=a%2Fb%3D+%41&empty="
    for path in (signed, f"/?to={quote(signed)}", f"/?to={quote(host.url + signed)}"):
        await fetch(host.url + path, image_hosts="127.0.0.1")
        assert host.targets[-1] == signed.encode()
    await fetch(f"{host.url}/é b%2B.png?q=a b#top", image_hosts="127.0.0.1")
    assert host.targets[-1] == b"/%C3%A9%20b%2B.png?q=a%20b"


async def test_a_gzipped_image_counts_at_its_real_size(host):
    reserved, limits = [], {"image_hosts": "127.0.0.1", "max_fetch_bytes": 1_000_000}
    assert await fetch(f"{host.url}/?gzip=900000", reserved.append, **limits) == bytes(900_000)
    assert sum(reserved) == 900_000
    assert max(reserved) < 300_000
    for path, cause in {"?gzip=20000000": "over the limit", "not-gzip": "compression"}.items():
        with pytest.raises(ApiError, match=cause):
            await fetch(f"{host.url}/{path}", **limits)


@pytest.fixture
async def proxy(monkeypatch):
    """Answers for every host itself, and dials nothing. No name reaches a real resolver."""

    async def look_up(name, *_, **__):
        if name != "inside.test":
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))]

    async def answer(reader, writer):
        server.requests.append(request := (await reader.readuntil(b"\r\n\r\n")).decode())
        if request.startswith("CONNECT"):
            writer.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        elif "/moved" in request:
            writer.write(b"HTTP/1.1 302 Found\r\nlocation: http://inside.test/\r\n\r\n")
        else:
            writer.write(b"HTTP/1.1 200 OK\r\n\r\npicture")
        writer.close()

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        server.requests = []
        server.url = f"http://me:secret@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield server


async def test_a_proxy_fetches_names_that_only_it_can_resolve(proxy):
    assert await fetch("http://outside.test/a%2Fb?s=%3D", fetch_proxy=proxy.url) == b"picture"
    assert proxy.requests[0].startswith("GET http://outside.test/a%2Fb?s=%3D HTTP")
    assert "Proxy-Authorization: Basic bWU6c2VjcmV0" in proxy.requests[0]
    with pytest.raises(ApiError, match="the proxy answered 403"):
        await fetch("https://outside.test/", fetch_proxy=proxy.url)
    assert proxy.requests[1].startswith("CONNECT outside.test:443")


async def test_a_proxy_is_not_asked_for_a_host_known_to_be_private(proxy):
    for name in ("127.0.0.1", "[::1]", "a.localhost.", "inside.test", "outside.test/moved"):
        with pytest.raises(ApiError, match="private address"):
            await fetch(f"http://{name}", fetch_proxy=proxy.url)
    assert len(proxy.requests) == 1
    allowed = await fetch("http://inside.test/", fetch_proxy=proxy.url, image_hosts="inside.test")
    assert allowed == b"picture"


async def test_a_proxy_that_is_down_is_not_the_clients_fault(proxy):
    proxy.close()
    with pytest.raises(ApiError, match="ETA_FETCH_PROXY") as raised:
        await fetch("http://outside.test/", fetch_proxy=proxy.url)
    assert raised.value.status == 503


def test_the_address_rule():
    private = """0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 169.254.169.254 172.16.0.1 192.168.0.1
        192.0.0.192 168.63.129.16 198.18.0.1 224.0.0.1 255.255.255.255 127.1 :: ::1 fe80::1 fd00::1
        fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"""
    assert [address for address in private.split() if is_public(address)] == []
    assert all(map(is_public, ["8.8.8.8", "2606:4700::1111", "64:ff9b::8.8.8.8"]))
