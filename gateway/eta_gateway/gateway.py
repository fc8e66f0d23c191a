"""A running gateway's parts, wired together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from eta_gateway.access import Admission, Keys
from eta_gateway.backends.hub import Backends
from eta_gateway.health import Health
from eta_gateway.images.fetch import Fetcher
from eta_gateway.images.loader import PictureLoader
from eta_gateway.metrics import Metrics
from eta_gateway.pipeline import Pipeline
from eta_gateway.reporting import Reporter
from eta_gateway.settings import Settings


class Gateway:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings = settings
        self.keys = Keys(settings)
        self.admission = Admission(settings)
        self.pictures = PictureLoader(Fetcher(settings))
        self.backends = Backends(settings, metrics.count_fault)
        self.pipeline = Pipeline(self.backends, settings, metrics)
        self.reporter = Reporter(settings, metrics)
        self.health = Health(self.backends, settings, metrics)
        metrics.shadow_mode.set(settings.shadow)
        metrics.in_flight.set_function(lambda: self.admission.requests)


@asynccontextmanager
async def open_gateway(settings: Settings, metrics: Metrics) -> AsyncIterator[Gateway]:
    gateway = Gateway(settings, metrics)
    async with AsyncExitStack() as stack:
        for part in (gateway.backends, gateway.pictures, gateway.reporter):
            stack.push_async_callback(part.close)
        stack.callback(asyncio.create_task(gateway.health.watch()).cancel)
        yield gateway
