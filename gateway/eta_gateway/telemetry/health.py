"""Watches the back ends, for readiness, the log and the metrics. Requests never wait for it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping

import msgspec
from opentelemetry.instrumentation.utils import suppress_instrumentation

from eta_gateway.backends.connection import Connection
from eta_gateway.backends.guards import Serving
from eta_gateway.backends.hub import Backends
from eta_gateway.backends.probe import Probe, probes_for
from eta_gateway.method.policy import Policy
from eta_gateway.telemetry.metrics import Metrics
from eta_service.errors import ApiError
from eta_service.tasks import together

log = logging.getLogger(__name__)

CHECK_SECONDS = 5
PROBE_SECONDS = 60
PAUSE_WHEN_UP = 2
PAUSE_WHEN_DOWN = 0.5

Check = Callable[[], Awaitable[None]]


class Health:
    def __init__(self, backends: Backends, metrics: Metrics) -> None:
        self._backends = backends
        self._metrics = metrics
        self._up: dict[str, bool] = {}
        self._policies: Mapping[str, Policy] = {}
        self._probes: list[Probe] = []
        self._guards = {"pre": Serving(), "post": Serving()}

    def follow(self, policies: Mapping[str, Policy]) -> None:
        """These are now the policies in force, by key name."""
        self._policies = policies
        self._probes = probes_for(policies.values(), self._backends.probe)
        self._show_thresholds()

    def readiness(self) -> tuple[bool, dict[str, object]]:
        """Ready while some traffic can be served.

        Every gateway shares the guards. If one guard's outage made them unready, it would also
        stop the requests that the other guard can decide.
        """
        worker, clip, reward = (self._up.get(name, False) for name in ("worker", "clip", "reward"))
        shadow = any(policy.shadow for policy in self._policies.values())
        ready = worker and (clip or reward or shadow)
        can_align = worker and reward and all(probe.passed for probe in self._probes)
        return ready, {
            "backends": {"worker": worker, "clip": clip, "reward": reward},
            "can_align": can_align if self._probes else None,
            "shadow": shadow,
        }

    async def watch(self) -> None:
        backends = self._backends
        checks = [
            (backends.control, self._check_worker),
            (backends.clip.connection, self._check_clip),
            (backends.reward.connection, self._check_reward),
        ]
        with suppress_instrumentation():
            await together(self._repeat(connection, check) for connection, check in checks)

    async def _repeat(self, backend: Connection, check: Check) -> None:
        while True:
            try:
                await check()
                cause = None
            except ApiError as error:
                cause = error.message
            except TimeoutError:
                cause = f"No answer within {CHECK_SECONDS} seconds."
            except Exception:  # Whatever went wrong, readiness depends on the next check.
                log.exception("health check failed")
                cause = "The check failed."
            up = cause is None
            if self._up.get(backend.name) != up:
                details = {"backend": backend.name, "url": backend.origin}
                if up:
                    log.info("back end is up", extra=details)
                else:
                    log.warning("waiting for a back end", extra=details | {"cause": cause})
            self._up[backend.name] = up
            self._metrics.backend_up.labels(backend.name).set(up)
            await asyncio.sleep(PAUSE_WHEN_UP if up else PAUSE_WHEN_DOWN)

    async def _check_worker(self) -> None:
        if not self._up.get("worker"):
            for probe in (self._backends.probe, *self._probes):
                probe.forget()
        await asyncio.wait_for(self._backends.catalog.refresh(), CHECK_SECONDS)
        try:  # Drafts need no probe, and a search asks again.
            async with asyncio.timeout(PROBE_SECONDS):
                for probe in self._probes:
                    await probe.require()
        except (ApiError, TimeoutError):
            pass
        except Exception:
            log.exception("probe failed")
        self._metrics.probe_passed.set(all(probe.passed for probe in self._probes))

    async def _check_clip(self) -> None:
        clip = self._backends.clip
        clip.serving = self._guards["pre"] = await _ask_guard(clip.connection)
        self._show_thresholds()

    async def _check_reward(self) -> None:
        self._guards["post"] = await _ask_guard(self._backends.reward.connection)
        self._show_thresholds()

    def _show_thresholds(self) -> None:
        self._metrics.threshold.clear()
        for name, policy in self._policies.items():
            for gate, chosen in (("pre", policy.pre_threshold), ("post", policy.post_threshold)):
                threshold = self._guards[gate].threshold if chosen is None else chosen
                if threshold is not None:
                    self._metrics.threshold.labels(name, gate).set(threshold)


async def _ask_guard(guard: Connection) -> Serving:
    answer = await asyncio.wait_for(guard.call("/readyz"), CHECK_SECONDS)
    if answer.status != 200:
        raise guard.fault_for(answer.status)
    try:
        return msgspec.json.decode(answer.body, type=Serving)
    except (msgspec.DecodeError, UnicodeError):
        return Serving()
