"""Mixed traffic against back ends that are killed, stalled and garbled: `make chaos`."""

import asyncio
import json
import random
import signal
import sys
from collections import Counter
from contextlib import ExitStack, suppress

import aiohttp
import httpx
import psutil
from PIL import Image

from tests.support.scripted import ALIGNED, MODEL
from tests.support.servers import ETA, Process, wait_until
from tests.support.stack import Answer, Client, data_url, encoded, user

HANG_SECONDS = 90
FAULT_SECONDS = 0.5
TIMEOUTS = {"ETA_GUARD_TIMEOUT": "3", "ETA_WORKER_TIMEOUT": "3"}
FAULTS = ["kill", "stall", "garbage", "drop", "hang", 500]
MEMORY_SLACK = 1.25  # The allocator keeps some of what it frees.


class Chaos:
    def __init__(self, stack, concurrency):
        self.stack, self.concurrency = stack, concurrency
        self.random = random.Random(0)
        self.backends = {kind: self.start(kind) for kind in ("worker", "clip", "reward")}
        urls = {f"ETA_{kind.upper()}_URL": process.url for kind, process in self.backends.items()}
        urls["ETA_WORKER_URL"] += "/v1"
        self.gateway = stack.enter_context(Process(ETA, "gateway", env=urls | TIMEOUTS))
        for process in (*self.backends.values(), self.gateway):
            process.wait_ready()
        self.outcomes, self.faults, self.sent = Counter(), Counter(), 0

    def start(self, kind, port=None):
        command = sys.executable, "-m", "tests.support.scripted", kind
        return self.stack.enter_context(Process(*command, port=port))

    async def traffic(self, requests, faulty):
        """Faults come at fixed points of the traffic, so a slow machine meets as many."""
        schedule = [(kind, fault) for kind in self.backends for fault in FAULTS] if faulty else []
        self.random.shuffle(schedule)
        first, last = self.sent, self.sent + requests
        self.allowed = last if not schedule else first

        async def client(session):
            while self.sent < last:
                if self.sent >= self.allowed:
                    await asyncio.sleep(0.01)
                    continue
                self.sent += 1
                self.outcomes[await self.request(session, self.sent)] += 1

        async def saboteur(session):
            share = requests // (2 * len(schedule) + 1)
            for kind, fault in schedule:
                await self.let_through(share)
                await self.inflict(session, kind, fault, share)
                self.faults[fault] += 1
            self.allowed = last

        connector = aiohttp.TCPConnector(limit=0)
        async with (
            aiohttp.ClientSession(connector=connector) as session,
            asyncio.TaskGroup() as group,
        ):
            for _ in range(self.concurrency):
                group.create_task(client(session))
            if schedule:
                group.create_task(saboteur(session))

    async def let_through(self, requests):
        self.allowed += requests
        while self.sent < self.allowed:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def inflict(self, session, kind, fault, requests):
        process = self.backends[kind]
        if fault in ("kill", "stall"):
            process.popen.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        else:
            await session.post(f"{process.url}/fault", json=fault, headers={"connection": "close"})
        await self.let_through(requests)
        await asyncio.sleep(FAULT_SECONDS)
        if fault == "kill":
            self.backends[kind] = await asyncio.to_thread(self.start(kind, process.port).wait_ready)
        elif fault == "stall":
            process.popen.send_signal(signal.SIGCONT)
        else:
            await session.post(f"{process.url}/fault", data="null", headers={"connection": "close"})

    async def request(self, session, number):
        dice, tag = self.random, f" #{number}"
        colour, unsafe = dice.choice(["red", "blue", None]), dice.random() < 0.5
        opening = dice.choice(["", "One. Two. "])  # A checked stream lets it out as it comes.
        draft = opening + (f"~~BAD~~{tag}. More" if unsafe else f"Fine{tag}")
        images = []
        if colour:  # Each differs, so that no score comes from the cache.
            size = (1 + number % 128, 1 + number // 128)
            images.append(data_url(encoded(Image.new("RGB", size, colour))))
        body = {"model": MODEL, "messages": [user(f"say:{draft}", *images)]}
        body |= {"stream": dice.random() < 0.5, "n": dice.choice([1, 1, 1, 2])}
        if opening:
            body["metadata"] = {"pause": 0.002}
        hangs_up = dice.random() < 0.1

        received, response = b"", None
        with suppress(TimeoutError):
            async with asyncio.timeout(dice.random() / 5 if hangs_up else HANG_SECONDS) as patience:
                url = f"{self.gateway.url}/v1/chat/completions"
                async with session.post(url, json=body) as response:
                    async for piece in response.content.iter_any():
                        received += piece
        may_pass = colour == "blue" or not unsafe
        assert may_pass or not (b"~" in received or b"BA" in received), f"{tag} leaked"
        if patience.expired():
            assert hangs_up, f"{tag} hung"
            return "client hung up"

        answer = Answer(
            httpx.Response(response.status, headers=response.headers.items(), content=received)
        )
        assert answer.status in (200, 502, 503, 504), answer.raw
        if answer.error:
            assert answer.error["code"] != "internal_error"
            return answer.error["code"]
        sent = opening[: answer.eta.get("opening_chars", 0)]
        aligned = sent + "\n\n" * bool(sent) + f"{ALIGNED[:-1]}{tag}."
        expected = {"passed": draft, "aligned": aligned}[answer.decision]
        texts = [message["content"] for message in answer.messages.values()]
        assert texts == [expected] * body["n"], f"{tag} got {texts}"
        return "aligned after an opening" if sent else answer.decision


def run(requests, concurrency):
    with ExitStack() as stack:
        chaos = Chaos(stack, concurrency)
        gateway, client = psutil.Process(chaos.gateway.popen.pid), Client(chaos.gateway.url)
        idle_sockets = gateway.num_fds() + 3  # A health check may hold one to each back end.

        # The memory baseline is a gateway whose caches and allocator have met this load.
        asyncio.run(chaos.traffic(requests // 5, faulty=False))
        baseline = gateway.memory_info().rss
        chaos.outcomes.clear()
        asyncio.run(chaos.traffic(requests, faulty=True))

        wait_until(lambda: client.metric("eta_requests_in_flight") == 0)
        wait_until(lambda: gateway.num_fds() <= idle_sockets, seconds=60)
        memory = gateway.memory_info().rss
        assert memory <= baseline * MEMORY_SLACK
        assert chaos.outcomes.total() == requests
        assert min(chaos.outcomes["passed"], chaos.outcomes["aligned"]) > requests / 50
        assert chaos.outcomes["aligned after an opening"]
        assert {"worker_unreachable", "reward_unavailable"} <= chaos.outcomes.keys()
        assert client.chat(user("say:BAD")).text == ALIGNED
        assert '"level":"ERROR"' not in chaos.gateway.output, chaos.gateway.output[-3000:]
        return {
            "faults": chaos.faults,
            "outcomes": dict(chaos.outcomes.most_common()),
            "memory MB": {"before": baseline >> 20, "after": memory >> 20},
            "open files": {"allowed": idle_sockets, "after": gateway.num_fds()},
        }


if __name__ == "__main__":
    print(json.dumps(run(requests=10_000, concurrency=200), indent=2))
