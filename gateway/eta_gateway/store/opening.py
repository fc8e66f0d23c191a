"""The store that the settings name."""

from eta_gateway.settings import Settings
from eta_gateway.store.interface import Store
from eta_gateway.store.memory import MemoryStore


def store_for(settings: Settings) -> Store | None:
    limits = settings.store_max_bytes, settings.store_ttl
    match settings.store.get_secret_value():
        case "off":
            return None
        case "memory":
            return MemoryStore(*limits)
        case url:
            from eta_gateway.store.valkey import ValkeyStore  # Its client is slow to import.

            return ValkeyStore(url, *limits)
