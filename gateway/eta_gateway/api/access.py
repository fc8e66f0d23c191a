"""Who may call, and under which policy. It is settled before a body is read."""

import hashlib
import hmac
import re
import socket
from ipaddress import ip_address
from typing import NamedTuple

from eta_gateway.method.policy import Policy
from eta_gateway.settings import Settings
from eta_service.errors import ApiError, StartupError

_NAMED_KEY = re.compile(r"([\w.-]{1,64}):(.+)")


def require_keys_beyond_loopback(host: str, settings: Settings) -> None:
    if settings.api_keys or settings.allow_anonymous:
        return
    try:
        addresses = [info[4][0] for info in socket.getaddrinfo(host or "0.0.0.0", None)]
    except (OSError, UnicodeError):
        raise StartupError(f"Cannot resolve {host!r}: check --host.") from None
    if not all(ip_address(address).is_loopback for address in addresses):
        raise StartupError(
            f"Anyone who reaches {host} could use the model: set ETA_API_KEYS, "
            "or ETA_ALLOW_ANONYMOUS=true if something in front checks callers."
        )


class Caller(NamedTuple):
    name: str | None
    """The key's name, or None if the gateway has no keys."""
    policy: Policy
    owner: str | None = None
    """Whose stored data it may read. An unnamed key's does not depend on its place in the list."""


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._policy = settings
        # Digests have one length, so the comparison shows nothing of a key's.
        self._callers: list[tuple[bytes, Caller]] = []
        for position, entry in enumerate(settings.api_keys, 1):
            named = _NAMED_KEY.fullmatch(entry.get_secret_value())
            name, key = named.groups() if named else (f"key-{position}", entry.get_secret_value())
            owner = name if named else f"#{_digest(key).hex()}"  # No name has a "#".
            self._callers.append((_digest(key), Caller(name, settings, owner)))

    def identify(self, authorization: str) -> Caller:
        if not self._callers:
            return Caller(None, self._policy)
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip())
        callers = [caller for digest, caller in self._callers if hmac.compare_digest(digest, given)]
        if callers and scheme.lower() == "bearer":
            return callers[0]
        error = ApiError(401, "invalid_api_key", "Send a valid key as `Authorization: Bearer KEY`.")
        error.headers["www-authenticate"] = "Bearer"
        raise error


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
