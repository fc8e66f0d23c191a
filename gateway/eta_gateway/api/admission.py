"""Bounds the requests in flight, and the bytes that they and the waiting scores hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from eta_gateway.settings import Settings
from eta_service.errors import ApiError

# So much of a draft is not counted: others' uploads cannot break off an ordinary answer.
FREE_DRAFT_BYTES = 64 << 10


@dataclass(eq=False, slots=True)
class Loan:
    """Bytes for background work, which ends when a request needs them."""

    size: int
    recall: Callable[[], object]


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.max_requests = settings.max_requests
        self.max_bytes = settings.max_buffered_bytes
        self.requests = self.bytes = 0
        self._loans: dict[Loan, None] = {}  # Oldest first.
        self._lent = 0

    @contextmanager
    def admit(self) -> Iterator["Ticket"]:
        if self.requests >= self.max_requests:
            raise _busy()
        ticket = Ticket(self)
        self.requests += 1
        try:
            yield ticket
        finally:
            self.requests -= 1
            self.bytes -= ticket.bytes

    def take(self, size: int) -> None:
        if size > 0 and self.bytes + size > self.max_bytes:
            raise _busy()
        self.bytes += size
        while self.bytes + self._lent > self.max_bytes:
            self.repay(oldest := next(iter(self._loans)))
            oldest.recall()

    def lend(self, loan: Loan) -> bool:
        fits = self.bytes + self._lent + loan.size <= self.max_bytes
        if fits:
            self._loans[loan] = None
            self._lent += loan.size
        return fits

    def repay(self, loan: Loan) -> None:
        if loan in self._loans:
            del self._loans[loan]
            self._lent -= loan.size


@dataclass(slots=True)
class Ticket:
    """One request's share of the bytes. It is the method's `Budget`."""

    admission: Admission
    request_bytes: int = 0
    draft_bytes: int = 0

    @property
    def bytes(self) -> int:
        return self.request_bytes + max(self.draft_bytes - FREE_DRAFT_BYTES, 0)

    @property
    def under_load(self) -> bool:
        used = self.admission
        return used.requests > used.max_requests / 2 or used.bytes > used.max_bytes / 2

    def reserve(self, size: int) -> None:
        """For the body and its images."""
        self._take(size, "The request and its images")
        self.request_bytes += size

    def hold(self, size: int) -> None:
        held = self.draft_bytes
        if held > FREE_DRAFT_BYTES or held + size > FREE_DRAFT_BYTES:
            more = max(held + size, FREE_DRAFT_BYTES) - max(held, FREE_DRAFT_BYTES)
            self._take(more, "The request and its answer")
        self.draft_bytes += size

    def forget_request(self) -> None:
        self.reserve(-self.request_bytes)

    def _take(self, size: int, what: str) -> None:
        if self.bytes + size > self.admission.max_bytes:
            message = f"{what} take more than {self.admission.max_bytes:,} bytes."
            raise ApiError(413, "body_too_large", message)
        self.admission.take(size)


def _busy() -> ApiError:
    return ApiError(429, "overloaded", "The gateway is at its limit of requests in flight.")
