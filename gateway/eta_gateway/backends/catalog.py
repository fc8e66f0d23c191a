"""The model names that clients may send: the worker's own, and the operator's aliases."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from eta_gateway.backends.connection import Connection
from eta_service.errors import ApiError
from eta_service.wire import JsonObject


class _Model(Struct):
    id: str


class _Models(Struct):
    data: Annotated[list[_Model], Meta(min_length=1)]


class Catalog:
    def __init__(self, worker: Connection, aliases: list[str]) -> None:
        self._worker = worker
        self._aliases = [tuple(map(str.strip, alias.partition("=")[::2])) for alias in aliases]
        self._served_as: dict[str, str] = {}
        self.entries: dict[str, JsonObject] = {}

    async def refresh(self) -> list[JsonObject]:
        """Ask the worker, and list every name in OpenAI's shape."""
        defaults = {"object": "model", "created": 0, "owned_by": "eta-gateway"}
        listing = self._worker.read(await self._worker.call("/models"), JsonObject)
        with self._worker.translating:
            msgspec.convert(listing, _Models)
        served = {model["id"]: defaults | model for model in listing["data"]}
        first = next(iter(served))
        aliased = {name: target or first for name, target in self._aliases}
        self._served_as = {name: name for name in served} | {
            name: target for name, target in aliased.items() if target in served
        }
        self.entries = {name: served[real] | {"id": name} for name, real in self._served_as.items()}
        return list(self.entries.values())

    @property
    def first(self) -> str:
        """The worker's first model, once it has been asked."""
        return next(iter(self._served_as.values()), "")

    async def resolve(self, name: str) -> str:
        """The worker's name for a model. Some engines would answer to any name, so we check."""
        if name not in self._served_as:
            await self.refresh()
        if name not in self._served_as:
            message = f"The model `{name}` does not exist. Models: {', '.join(self._served_as)}."
            raise ApiError(404, "model_not_found", message, param="model")
        return self._served_as[name]
