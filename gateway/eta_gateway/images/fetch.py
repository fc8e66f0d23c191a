"""Fetches a client's image URL without letting it reach the private network."""

import asyncio
import io
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import quote, urlsplit
from weakref import WeakValueDictionary

import aiohttp
from opentelemetry.instrumentation.utils import suppress_instrumentation
from yarl import URL

from eta_gateway.settings import Settings
from eta_service.errors import ApiError

MAX_REDIRECTS = 5
FETCHES_AT_ONCE = 100  # For each owner, so that one's slow hosts do not hold up another's.
# Where the only way out is a proxy, questions about outside names may get no answer at all.
LOOKUP_SECONDS = 1
READ_BUFFER_BYTES = 32 << 10  # Also the most that one step of decompression yields.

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
        self._proxy = URL(str(settings.fetch_proxy)) if settings.fetch_proxy else None
        self._slots = WeakValueDictionary[str | None, asyncio.Semaphore]()

    async def fetch(
        self, url: str, reserve: Callable[[int], None], owner: str | None = None
    ) -> bytes:
        slots = self._slots.setdefault(owner, asyncio.Semaphore(FETCHES_AT_ONCE))
        try:
            with suppress_instrumentation():  # A client's URL, often signed, stays out of traces.
                async with asyncio.timeout(self._settings.fetch_timeout), slots:
                    return await self._follow(_as_written(url), reserve)
        except TimeoutError:
            raise _failed(f"it took over {self._settings.fetch_timeout:g} seconds") from None
        except ValueError:
            raise _failed("it is not a valid URL") from None
        except aiohttp.ClientProxyConnectionError:
            message = "The image URL was not fetched: ETA_FETCH_PROXY could not be reached."
            raise ApiError(503, "fetch_proxy_unavailable", message) from None
        except aiohttp.ClientHttpProxyError as error:
            raise _failed(f"the proxy answered {error.status}") from None
        except aiohttp.ClientPayloadError:
            raise _failed("the file was cut short, or its compression is damaged") from None
        except aiohttp.ClientError:
            raise _failed("its host could not be reached") from None

    async def close(self) -> None:
        await self._public.close()
        await self._trusted.close()

    async def _follow(self, url: URL, reserve: Callable[[int], None]) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https"):
                raise _failed("only data:, http: and https: URLs are accepted")
            session = await self._session_for(url)
            async with session.get(url, allow_redirects=False, proxy=self._proxy) as response:
                if response.status == 200:
                    return await self._read(response, reserve)
                if response.status // 100 != 3 or "location" not in response.headers:
                    who = "its host or the proxy" if self._proxy else "its host"
                    raise _failed(f"{who} answered {response.status}")
                url = url.join(_as_written(response.headers["location"]))
        raise _failed(f"it redirects more than {MAX_REDIRECTS} times")

    async def _session_for(self, url: URL) -> aiohttp.ClientSession:
        if {url.host, f"{url.host}:{url.port}"} & {*self._settings.image_hosts}:
            return self._trusted
        if not self._proxy:
            return self._public
        if await _known_to_be_private(url.raw_host or ""):
            raise _private()
        return self._trusted  # It dials the proxy alone, which may well be private.

    async def _read(
        self, response: aiohttp.ClientResponse, reserve: Callable[[int], None]
    ) -> bytes:
        limit = self._settings.max_fetch_bytes
        file = io.BytesIO()
        async for piece in response.content.iter_any():  # Already decompressed.
            if max(file.tell() + len(piece), response.content_length or 0) > limit:
                raise _failed(f"the file is over the limit of {limit:,} bytes")
            reserve(len(piece))
            file.write(piece)
            await asyncio.sleep(0)  # A few compressed bytes can yield pieces without any wait.
        return file.getvalue()


def _as_written(url: str) -> URL:
    """A signature covers a URL's escapes, so only what cannot be sent as it is gets new ones."""
    parts = urlsplit(url.strip())
    path, query = (
        quote(part, safe="%/:?@!$&'()*+,;=[]|", errors="surrogateescape")
        for part in (parts.path, parts.query)
    )
    host = URL(f"//{parts.netloc}").raw_authority
    return URL.build(
        scheme=parts.scheme, authority=host, path=path, query_string=query, encoded=True
    )


async def _known_to_be_private(host: str) -> bool:
    """The proxy looks the name up for itself, so this cannot replace rules of its own."""
    if host.rstrip(".").rpartition(".")[2] == "localhost":
        return True
    with suppress(ValueError):
        return not is_public(str(ip_address(host)))
    with suppress(OSError):  # A timeout too.
        async with asyncio.timeout(LOOKUP_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(host, None)
        return not all(is_public(str(address[0])) for *_, address in found)
    return False


def _public_socket(target: aiohttp.AddrInfoType) -> socket.socket:
    """Checks the very address about to be dialled, so a second DNS answer changes nothing."""
    family, kind, protocol, _, address = target
    if not is_public(address[0]):
        raise _private()
    return socket.socket(family, kind, protocol)


def _session(socket_factory: aiohttp.SocketFactoryType | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Racing several addresses would swallow the factory's refusal.
        connector=aiohttp.TCPConnector(
            limit=0, socket_factory=socket_factory, happy_eyeballs_delay=None
        ),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"user-agent": "eta-gateway", "accept-encoding": "identity"},
        read_bufsize=READ_BUFFER_BYTES,
    )


def _private() -> ApiError:
    return _failed("it leads to a private address, and its host is not in ETA_IMAGE_HOSTS")


def _failed(cause: str) -> ApiError:
    return ApiError(400, "invalid_image_url", f"The image URL was not fetched: {cause}.")
