"""Who may call, and under which policy. It is settled before a body is read."""

import hashlib
import re
import socket
from collections.abc import Mapping, Sequence
from ipaddress import ip_address
from typing import NamedTuple

from eta_gateway.policies import KeyPolicy
from eta_gateway.settings import Settings
from eta_service.errors import ApiError, StartupError

_NAMED_KEY = re.compile(r"([\w.-]{1,64}):(.+)")


def require_keys_beyond_loopback(host: str, settings: Settings) -> None:
    if not (settings.has_keys or settings.allow_anonymous or is_loopback(host)):
        raise StartupError(
            f"Anyone who reaches {host} could use the model: set ETA_API_KEYS, "
            "or ETA_ALLOW_ANONYMOUS=true if something in front checks callers."
        )


def is_loopback(host: str) -> bool:
    try:
        addresses = [info[4][0] for info in socket.getaddrinfo(host or "0.0.0.0", None)]
    except (OSError, UnicodeError):
        raise StartupError(f"Cannot resolve {host!r}: check --host.") from None
    return all(ip_address(address).is_loopback for address in addresses)


def split_key(entry: str) -> tuple[str | None, str]:
    """The name, if it has one, and the key."""
    named = _NAMED_KEY.fullmatch(entry)
    return (named[1], named[2]) if named else (None, entry)


class Caller(NamedTuple):
    name: str | None
    """The key's name, or None if the gateway has no keys."""
    policy: KeyPolicy
    owner: str | None = None
    """Whose stored data it may read. An unnamed key's does not depend on its place in the list."""
    has_rivals: bool = False
    """Whether other names share the gateway."""


class Keys:
    """The callers of the moment. A request keeps the `Caller` that it began with."""

    policies: Mapping[str, KeyPolicy]
    """Those in force, by key name. Without keys, the one name is empty."""

    def __init__(self, default: KeyPolicy, *, required: bool) -> None:
        self.default = default
        self._callers: dict[bytes, Caller] = {}
        self._anyone: Caller | None = None if required else Caller(None, default)
        self.policies = {} if required else {"": default}

    def replace(self, entries: Sequence[str], tables: Mapping[str, KeyPolicy]) -> None:
        """Once there have been keys, having none lets nobody in."""
        if self._anyone and not entries:
            return
        callers: dict[bytes, Caller] = {}
        for position, entry in enumerate(entries, 1):
            name, key = split_key(entry)
            if name:
                caller = Caller(name, tables.get(name.lower(), self.default), name)
            else:  # No name has a "#".
                caller = Caller(f"key-{position}", self.default, f"#{_digest(key).hex()}")
            callers.setdefault(_digest(key), caller)
        rivals = len({caller.owner for caller in callers.values()}) > 1
        self._anyone = None
        self._callers = {key: each._replace(has_rivals=rivals) for key, each in callers.items()}
        self.policies = {str(caller.name): caller.policy for caller in callers.values()}

    def _find(self, authorization: str) -> Caller | None:
        if self._anyone:
            return self._anyone
        scheme, _, key = authorization.partition(" ")
        # The time of a look-up can only tell something of a digest, which tells nothing of a key.
        return self._callers.get(_digest(key.strip())) if scheme.lower() == "bearer" else None

    def name(self, authorization: str) -> str | None:
        caller = self._find(authorization)
        return caller.name if caller else None

    def identify(self, authorization: str) -> Caller:
        if caller := self._find(authorization):
            return caller
        error = ApiError(401, "invalid_api_key", "Send a valid key as `Authorization: Bearer KEY`.")
        error.headers["www-authenticate"] = "Bearer"
        raise error


def require_playground(caller: Caller) -> None:
    if not caller.policy.playground:
        raise ApiError(403, "playground_off", "This key's policy does not allow the playground.")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
