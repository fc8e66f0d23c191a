"""The three back ends, built from the settings and closed together."""

from collections.abc import Callable
from dataclasses import replace

from pydantic import HttpUrl

from eta_gateway.backends.catalog import Catalog
from eta_gateway.backends.connection import Connection
from eta_gateway.backends.engines import ENGINES
from eta_gateway.backends.guards import ClipGuard, RewardGuard
from eta_gateway.backends.messages import Fault, Interceptor
from eta_gateway.backends.probe import Probe
from eta_gateway.backends.worker import WorkerClient
from eta_gateway.method.models import Models
from eta_gateway.settings import Settings

GUARD_IDLE_SECONDS = 20  # Our guards keep an idle connection for longer.


class Backends:
    """Build it inside a running event loop."""

    def __init__(
        self,
        settings: Settings,
        *,
        on_fault: Callable[[str, Fault], None] = lambda *_: None,
        on_recall: Callable[[bool], None] = lambda _: None,
        intercept: Interceptor | None = None,
    ) -> None:
        def guard(name: str, url: HttpUrl) -> Connection:
            return Connection(
                name,
                _base(url),
                settings.guard_timeout,
                repeatable=True,
                ping_path="/healthz",
                on_fault=on_fault,
                intercept=intercept,
                pinned_idle_seconds=GUARD_IDLE_SECONDS,
            )

        key, engine = settings.worker_api_key, ENGINES[settings.worker_engine]
        self.control = Connection(
            "worker",
            _base(settings.worker_url),
            settings.worker_timeout,
            repeatable=False,
            ping_path="/models",
            on_fault=on_fault,
            headers={"authorization": f"Bearer {key.get_secret_value()}"} if key else {},
        )
        """To the worker, for the calls that belong to no turn."""
        self.catalog = Catalog(self.control, settings.model_aliases)
        self.probe = Probe(
            self.control, engine, self.catalog, settings.candidates, settings.worker_probe
        )
        self.worker = WorkerClient(replace(self.control, intercept=intercept), engine, self.probe)
        self.clip = ClipGuard(guard("clip", settings.clip_url), on_recall)
        self.reward = RewardGuard(guard("reward", settings.reward_url))

    @property
    def models(self) -> Models:
        return Models(self.worker, self.clip, self.reward)

    async def close(self) -> None:
        await self.control.close()
        for backend in (self.worker, self.clip, self.reward):
            await backend.connection.close()


def _base(url: HttpUrl) -> str:
    return str(url).rstrip("/")
