"""The model names that clients may send: the worker's own, and the operator's aliases."""

from eta_gateway.backends.worker import Worker
from eta_service.errors import ApiError
from eta_service.wire import JsonObject


class Catalog:
    def __init__(self, worker: Worker, aliases: list[str]) -> None:
        self._worker = worker
        self._aliases = [tuple(map(str.strip, alias.partition("=")[::2])) for alias in aliases]
        self._served_as: dict[str, str] = {}
        self.entries: dict[str, JsonObject] = {}

    async def refresh(self) -> list[JsonObject]:
        """Ask the worker, and list every name in OpenAI's shape."""
        defaults = {"object": "model", "created": 0, "owned_by": "eta-gateway"}
        served = {model["id"]: defaults | model for model in await self._worker.models()}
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
