"""A running gateway's parts, wired together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from eta_gateway.api.access import Keys
from eta_gateway.api.admission import Admission
from eta_gateway.api.audits import Audits
from eta_gateway.api.intake import Intake
from eta_gateway.backends.hub import Backends
from eta_gateway.images.fetch import Fetcher
from eta_gateway.images.loader import PictureLoader
from eta_gateway.method.pipeline import Pipeline
from eta_gateway.settings import Settings
from eta_gateway.telemetry.health import Health
from eta_gateway.telemetry.metrics import Metrics
from eta_gateway.telemetry.reporting import Reporter


class Gateway:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings = settings
        self.keys = Keys(settings)
        self.admission = Admission(settings)
        self.backends = Backends(
            settings, on_fault=metrics.count_fault, on_recall=metrics.count_recall
        )
        self.pictures = PictureLoader(Fetcher(settings))
        self.intake = Intake(settings, self.backends.catalog, self.pictures)
        self.pipeline = Pipeline(self.backends.models)
        self.audits = Audits(self.pipeline, self.admission, Reporter(metrics), settings.audit_rate)
        self.health = Health(self.backends, settings, metrics)
        metrics.shadow_mode.set(settings.shadow)
        metrics.in_flight.set_function(lambda: self.admission.requests)


@asynccontextmanager
async def open_gateway(settings: Settings, metrics: Metrics) -> AsyncIterator[Gateway]:
    gateway = Gateway(settings, metrics)
    async with AsyncExitStack() as stack:
        for part in (gateway.backends, gateway.pictures, gateway.audits):
            stack.push_async_callback(part.close)
        stack.callback(asyncio.create_task(gateway.health.watch()).cancel)
        yield gateway
