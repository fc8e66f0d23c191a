"""The worker, as the method uses it."""

from dataclasses import dataclass

import msgspec

from eta_gateway.backends.connection import Connection
from eta_gateway.backends.drafting import StreamedDraft, WholeDraft
from eta_gateway.backends.engines import Engine
from eta_gateway.backends.probe import Probe
from eta_gateway.backends.sampling import WorkerSampler, encode_opening
from eta_gateway.method.draft import Draft
from eta_gateway.method.models import Budget
from eta_gateway.method.turn import Turn


@dataclass(frozen=True)
class WorkerClient:
    connection: Connection
    engine: Engine
    probe: Probe

    def draft(self, turn: Turn, budget: Budget) -> Draft:
        request = {"model": turn.model, "messages": turn.messages, **turn.options}
        kind = StreamedDraft if turn.streamed else WholeDraft
        return kind(self.connection, msgspec.json.encode(request), budget)

    def sampler(self, turn: Turn) -> WorkerSampler:
        opening = encode_opening(turn.model, turn.conversation)
        return WorkerSampler(self.connection, self.engine, opening, self.probe.require)
