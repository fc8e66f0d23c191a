"""Bounds the requests in flight, and the bytes that they and the waiting scores hold.

Each is shared among key names: see docs/teams.md.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from eta_gateway.api.access import Caller
from eta_gateway.api.bodies import parsing_for
from eta_gateway.method.shares import Owner, Shares
from eta_gateway.settings import Settings
from eta_service.errors import ApiError

# So much of a draft is not counted: others' uploads cannot break off an ordinary answer.
FREE_DRAFT_BYTES = 64 << 10


@dataclass(eq=False, slots=True)
class Loan:
    """Bytes for background work, which ends when a request needs them."""

    owner: Owner
    size: int
    recall: Callable[[], object]


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.requests = Shares(settings.max_requests)
        self.bytes = Shares(settings.max_buffered_bytes)
        self._lent = Shares(settings.max_buffered_bytes)
        self._loans: dict[Loan, None] = {}  # Oldest first.
        self._tickets = defaultdict[Owner, set[Ticket]](set)

    @contextmanager
    def admit(
        self, caller: Caller, has_answered: Callable[[], bool] = lambda: False
    ) -> Iterator["Ticket"]:
        """Until `has_answered`, the block may end in a 429 to make room for another name."""
        owner = caller.owner if caller.has_rivals else None
        tickets, task = self._tickets[caller.owner], asyncio.current_task()
        if not self.requests.fits(owner):
            raise _busy()
        if len(tickets) >= caller.policy.max_requests:
            raise ApiError(429, "overloaded", "This key is at its limit of requests in flight.")
        assert task
        ticket = Ticket(self, owner, lambda: not has_answered() and task.cancel())
        tickets.add(ticket)
        self.requests.add(owner)
        parsing_for.set(owner)
        try:
            yield ticket
        except asyncio.CancelledError:
            if ticket.recalled and not task.uncancel():
                raise _busy() from None
            raise
        finally:
            tickets.remove(ticket)
            self.requests.add(owner, -1)
            if not ticket.recalled:
                self.bytes.add(owner, -ticket.bytes)

    def take(self, ticket: "Ticket", size: int) -> None:
        if ticket.recalled:  # Its bytes are off the books, and it is about to end.
            return
        if size > 0 and not self.bytes.fits(ticket.owner, size, adds_to=ticket.bytes):
            self._make_room(ticket, size)
        self.bytes.add(ticket.owner, size)
        while self.bytes.used + self._lent.used > self.bytes.capacity:
            [(borrower, _)] = self._lent.held.most_common(1)
            self.repay(oldest := next(loan for loan in self._loans if loan.owner == borrower))
            oldest.recall()

    def lend(self, loan: Loan) -> bool:
        fits = self._lent.fits(loan.owner, loan.size, elsewhere=self.bytes.used)
        if fits:
            self._loans[loan] = None
            self._lent.add(loan.owner, loan.size)
        return fits

    def repay(self, loan: Loan) -> None:
        if loan in self._loans:
            del self._loans[loan]
            self._lent.add(loan.owner, -loan.size)

    def _make_room(self, ticket: "Ticket", size: int) -> None:
        """Turn away the largest requests of a name that holds more than an equal share."""
        held = self.bytes.held
        equal_share = self.bytes.capacity / len(held.keys() | {ticket.owner})
        fair = max(equal_share, held[ticket.owner] + size)
        for rival in [owner for owner, its in held.items() if its > fair]:
            for other in sorted(self._tickets[rival], key=lambda other: -other.bytes):
                if held[rival] > fair and not other.recalled and other.recall():
                    other.recalled = True
                    self.bytes.add(other.owner, -other.bytes)
                    if self.bytes.fits(ticket.owner, size, adds_to=ticket.bytes):
                        return
        raise _busy()


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's share of the bytes. It is the method's `Budget`."""

    admission: Admission
    owner: Owner = None
    recall: Callable[[], bool] = lambda: False
    """Ends the request, and says so, unless that is too late."""
    recalled: bool = False
    request_bytes: int = 0
    draft_bytes: int = 0

    @property
    def bytes(self) -> int:
        return self.request_bytes + max(self.draft_bytes - FREE_DRAFT_BYTES, 0)

    @property
    def under_load(self) -> bool:
        used = self.admission
        return used.requests.is_heavy(self.owner) or used.bytes.is_heavy(self.owner)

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
        if self.bytes + size > (limit := self.admission.bytes.capacity):
            raise ApiError(413, "body_too_large", f"{what} take more than {limit:,} bytes.")
        self.admission.take(self, size)


def _busy() -> ApiError:
    return ApiError(429, "overloaded", "The gateway is at its limit of requests in flight.")
