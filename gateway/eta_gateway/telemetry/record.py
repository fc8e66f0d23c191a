"""What happened to one request: its outcome, and what only the HTTP side knows."""

import time
from dataclasses import dataclass, field

from eta_gateway.method.outcome import Outcome
from eta_gateway.method.shares import Owner
from eta_gateway.policies import KeyPolicy


@dataclass(slots=True)
class Record:
    policy: KeyPolicy
    key_name: str | None = None
    owner: Owner = None
    """Whose share it takes."""
    stream: bool = False
    images: int = 0
    request_bytes: int = 0
    """Those of the body and its images that the outcome still holds."""
    outcome: Outcome = field(default_factory=Outcome)
    audited: bool = False
    status: int = 200
    error: str | None = None
    started: float = field(default_factory=time.perf_counter)
    seconds: float = 0
    images_seconds: float | None = None
    first_token_seconds: float | None = None

    def elapsed(self) -> float:
        return time.perf_counter() - self.started
