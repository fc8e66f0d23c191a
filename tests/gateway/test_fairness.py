"""With several key names, none can use up what the others need."""

import asyncio
import random
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from eta_gateway.api import audits
from eta_gateway.api.access import Caller
from eta_gateway.api.admission import Admission, Loan, Ticket
from eta_gateway.api.bodies import parsing_for, work_on
from eta_gateway.method.early import MAX_EARLY_SEARCHES, EarlySearches
from eta_gateway.method.shares import Shares
from eta_gateway.policies import KeyPolicy
from eta_gateway.settings import parse_settings
from eta_service.errors import ApiError
from tests.gateway.test_settings import URLS
from tests.gateway.test_teams import KEYS, key
from tests.support.servers import wait_until
from tests.support.stack import BLUE, user

SETTINGS = parse_settings(URLS | {"ETA_MAX_BUFFERED_BYTES": "8000", "ETA_MAX_REQUESTS": "64"})


def stall(stack, gateway, name, size):
    """Send all of an upload but its last byte."""
    connection = HTTPConnection(gateway.url.removeprefix("http://"), timeout=30)
    stack.enter_context(closing(connection))
    headers = key(name) | {"content-length": str(size + 1)}
    connection.request("POST", "/v1/chat/completions", b" " * size, headers)
    return connection


def fill(shares, owner):
    while shares.fits(owner):
        shares.add(owner)
    return shares.held[owner]


def test_an_only_name_gets_everything_and_one_of_several_seven_eighths():
    assert (fill(Shares(2048), None), fill(Shares(2048), "batch")) == (2048, 1792)
    assert [fill(shares, name) for shares in [Shares(2)] for name in "abc"] == [1, 1, 0]


def test_busy_names_tend_to_equal_shares_whoever_came_first():
    shares, pick = Shares(220), random.Random(0)
    fill(shares, "a")
    for _ in range(2000):
        shares.add(pick.choice(list(shares.held.elements())), -1)
        for name in "abc":
            fill(shares, name)
    assert all(65 <= shares.held[name] <= 75 for name in "abc")


@pytest.mark.parametrize("size", [100, 49_000], ids=["small", "largest"])
def test_stalled_uploads_on_one_key_keep_no_other_out(start_gateway, size):
    gateway = start_gateway(api_keys=KEYS, max_body_bytes=50_000, max_buffered_bytes=256_000)
    with ExitStack() as stack:
        for count in range(1, 7):
            stall(stack, gateway, "batch", 37_000)
            wait_until(lambda n=count: gateway.metric("eta_requests_in_flight") == n)
        assert stall(stack, gateway, "batch", 37_000).getresponse().status == 429
        assert gateway.chat(user("x" * size), headers=key("chat")).status == 200
        turned_away = gateway.metric("eta_request_errors_total", key="batch", status="429")
        assert turned_away == (1 if size == 100 else 2)


def test_a_keys_only_request_may_take_all_the_bytes_until_another_key_needs_some(
    start_gateway,
):
    gateway = start_gateway(api_keys=KEYS, max_buffered_bytes=10_000)
    assert gateway.chat(user("x" * 9_800), headers=key("batch")).status == 200
    with ExitStack() as stack:
        upload = stall(stack, gateway, "batch", 9_990)
        wait_until(lambda: gateway.metric("eta_requests_in_flight") == 1)
        assert gateway.chat(user("Hi"), headers=key("chat")).status == 200
        assert upload.getresponse().status == 429


@pytest.mark.parametrize(
    ("keys", "policies", "most"),
    [(KEYS, "", 7), (KEYS, "[batch]\nmax_requests = 2", 2), ("batch:batch-key,batch:other", "", 8)],
)
def test_a_key_has_its_share_of_requests_or_its_own_limit(
    start_gateway, tmp_path, keys, policies, most
):
    (tmp_path / "policies").write_text(policies)
    gateway = start_gateway(api_keys=keys, max_requests=8, policies=tmp_path / "policies")
    with ExitStack() as stack:
        for _ in range(most):
            stall(stack, gateway, "batch", 1)
        wait_until(lambda: gateway.metric("eta_requests_in_flight") == most)
        assert gateway.chat(user("Hi"), headers=key("batch")).status == 429
        assert gateway.chat(user("Hi"), headers=key("chat")).status == (200 if most < 8 else 401)


def test_the_books_balance_and_no_answer_that_has_begun_is_turned_away():
    admission, pick = Admission(SETTINGS), random.Random(0)
    policy, recalled = KeyPolicy.from_settings(SETTINGS), []

    async def request(name):
        begun, ticket = False, None
        try:
            with admission.admit(Caller(name, policy, name, True), lambda: begun) as ticket:
                for _ in range(pick.randint(1, 4)):
                    ticket.reserve(pick.randint(1, 900))
                    assert admission.bytes.used <= 8000
                    await asyncio.sleep(0)
                begun = pick.random() < 0.5
                for _ in range(pick.randint(1, 30)):
                    await asyncio.sleep(0)
        except ApiError as error:
            assert (error.status, begun) == (429, False)
            recalled.append(bool(ticket and ticket.recalled))

    async def client(name):
        for _ in range(100):
            await request(name)
            await asyncio.sleep(0)

    async def run():
        await asyncio.gather(*map(client, "aaaaaaaaaabc"))

    asyncio.run(run())
    assert any(recalled)
    assert (admission.bytes.used, admission.requests.used, admission.bytes.held) == (0, 0, {})


def test_one_keys_waiting_scores_leave_room_for_anothers(monkeypatch, start_gateway, backends):
    monkeypatch.setattr(audits, "SHUTDOWN_SECONDS", 0)
    monkeypatch.setattr(audits, "MAX_AUDITS", 3)
    gateway = start_gateway(api_keys=KEYS)
    backends.reward.fault = "hang"
    for name in ("batch", "batch", "batch", "chat"):
        gateway.chat(user("Hi", BLUE), headers=key(name))
    wait_until(lambda: backends.reward.open_calls == 3)
    assert gateway.metric("eta_decisions_total", key="batch", post="unknown") == 1
    assert gateway.metric("eta_scores_dropped_total") == 1


def test_the_largest_borrower_gives_bytes_back_first():
    admission, recalled = Admission(SETTINGS), []
    loans = [Loan(name, 1000, lambda name=name: recalled.append(name)) for name in "abbbbbbb"]
    assert list(map(admission.lend, loans)) == [True] * 7 + [False]
    Ticket(admission, "c").reserve(2000)
    assert recalled == ["b"]


def test_one_keys_early_searches_and_load_leave_room_for_anothers():
    admission, searches = Admission(SETTINGS), EarlySearches()
    batch, chat = Ticket(admission, "batch"), Ticket(admission, "chat")
    aligner = SimpleNamespace(align=lambda *_: asyncio.sleep(3600))

    async def run():
        started = []
        while searches.has_room(batch):
            started.append(searches.start(aligner, batch))
        assert len(started) == MAX_EARLY_SEARCHES * 7 // 8
        batch.reserve(5000)
        assert batch.under_load
        assert searches.has_room(chat)

    asyncio.run(run())


def test_names_take_turns_at_the_parser():
    order, queued = [], threading.Event()

    async def parse(name):
        parsing_for.set(name)
        await work_on(True, lambda: queued.wait() and order.append(name))

    async def run():
        jobs = asyncio.gather(*map(parse, "aaaab"))
        await asyncio.sleep(0)
        queued.set()
        await jobs

    asyncio.run(run())
    assert "".join(order) == "abaaa"
