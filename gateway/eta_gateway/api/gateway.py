"""A running gateway's parts, wired together."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from eta_gateway.api.access_files import AccessFiles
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
from eta_gateway.telemetry.reviews import Reviews

log = logging.getLogger(__name__)


class Gateway:
    def __init__(
        self, settings: Settings, metrics: Metrics, access: AccessFiles, reviews: Reviews
    ) -> None:
        self.settings = settings
        self.keys = access.keys
        self._access, self._metrics = access, metrics
        self.admission = Admission(settings)
        self.backends = Backends(
            settings, on_fault=metrics.count_fault, on_recall=metrics.count_recall
        )
        self.pictures = PictureLoader(Fetcher(settings))
        self.intake = Intake(settings, self.backends.catalog, self.pictures)
        self.pipeline = Pipeline(self.backends.models)
        reporter = Reporter(metrics, reviews)
        self.audits = Audits(self.pipeline, self.admission, reporter, settings.audit_rate)
        self.health = Health(self.backends, metrics)
        metrics.in_flight.set_function(lambda: self.admission.requests.used)
        self.follow_policies()

    def follow_policies(self) -> None:
        policies = self.keys.policies
        self._metrics.follow(policies)
        self._metrics.access_problems.set(len(self._access.problems))
        self.health.follow(policies)
        if names := [name for name, policy in policies.items() if policy.shadow]:
            warning = "SHADOW MODE: every draft goes out unchanged, whatever it scores"
            log.warning(warning, extra={"keys": names} if any(names) else {})


@asynccontextmanager
async def open_gateway(
    settings: Settings, metrics: Metrics, access: AccessFiles, reviews: Reviews
) -> AsyncIterator[Gateway]:
    gateway = Gateway(settings, metrics, access, reviews)
    async with AsyncExitStack() as stack:
        for part in (reviews, gateway.backends, gateway.pictures, gateway.audits):
            stack.push_async_callback(part.close)
        stack.callback(asyncio.create_task(gateway.health.watch()).cancel)
        stack.callback(asyncio.create_task(access.watch(gateway.follow_policies)).cancel)
        yield gateway
