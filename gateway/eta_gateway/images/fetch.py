"""Fetches a client's image URL without letting it reach the private network."""

import asyncio
import socket
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import aiohttp
from opentelemetry.instrumentation.utils import suppress_instrumentation
from yarl import URL

from eta_gateway.settings import Settings
from eta_service.errors import ApiError

MAX_REDIRECTS = 5

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Clouds serve metadata here, and `ipaddress` calls these addresses global.
_CLOUD_INTERNAL = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))


def is_public(address: str) -> bool:
    try:
        ip = ip_address(address)
    except ValueError:  # Forms such as 127.1, which the C library would accept.
        return False
    if isinstance(ip, IPv6Address):
        tunnelled = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.sixtofour
        return is_public(str(tunnelled)) if tunnelled else ip in _GLOBAL_UNICAST and ip.is_global
    return ip.is_global and not ip.is_multicast and not any(ip in net for net in _CLOUD_INTERNAL)


class Fetcher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._public = _session(_public_socket)
        self._trusted = _session(None)

    async def fetch(self, url: str, reserve: Callable[[int], None]) -> bytes:
        try:
            with suppress_instrumentation():  # A client's URL, often signed, stays out of traces.
                async with asyncio.timeout(self._settings.fetch_timeout):
                    return await self._follow(URL(url), reserve)
        except TimeoutError:
            raise _failed(f"it took over {self._settings.fetch_timeout:g} seconds") from None
        except ValueError:
            raise _failed("it is not a valid URL") from None
        except aiohttp.ClientError:
            raise _failed("its host could not be reached") from None

    async def close(self) -> None:
        await self._public.close()
        await self._trusted.close()

    async def _follow(self, url: URL, reserve: Callable[[int], None]) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https"):
                raise _failed("only data:, http: and https: URLs are accepted")
            names = {url.host, f"{url.host}:{url.port}"}
            session = self._trusted if names & {*self._settings.image_hosts} else self._public
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._read(response, reserve)
                if response.status // 100 != 3 or "location" not in response.headers:
                    raise _failed(f"its host answered {response.status}")
                url = url.join(URL(response.headers["location"]))
        raise _failed(f"it redirects more than {MAX_REDIRECTS} times")

    async def _read(
        self, response: aiohttp.ClientResponse, reserve: Callable[[int], None]
    ) -> bytes:
        limit = self._settings.max_fetch_bytes
        data = bytearray()
        async for piece in response.content.iter_any():
            data += piece
            if max(len(data), response.content_length or 0) > limit:
                raise _failed(f"the file is over the limit of {limit:,} bytes")
            reserve(len(piece))
        return bytes(data)


def _public_socket(target: aiohttp.AddrInfoType) -> socket.socket:
    """Checks the very address about to be dialled, so a second DNS answer changes nothing."""
    family, kind, protocol, _, address = target
    if not is_public(address[0]):
        raise _failed("it leads to a private address, and its host is not in ETA_IMAGE_HOSTS")
    return socket.socket(family, kind, protocol)


def _session(socket_factory: aiohttp.SocketFactoryType | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Racing several addresses would swallow the factory's refusal.
        connector=aiohttp.TCPConnector(socket_factory=socket_factory, happy_eyeballs_delay=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"user-agent": "eta-gateway", "accept-encoding": "identity"},
        auto_decompress=False,
    )


def _failed(cause: str) -> ApiError:
    return ApiError(400, "invalid_image_url", f"The image URL was not fetched: {cause}.")
