"""A process that rewrites images, and whose turn it is."""

import asyncio
import io
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

import msgspec

from eta_gateway.images import decoder_process
from eta_gateway.images.decoder_process import LENGTH_BYTES, Report
from eta_gateway.settings import PREFIX

# Freed pixels go back to the kernel at once, so that one image leaves the next all of its memory.
_FRUGAL = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": str(1 << 20), "VIPS_CONCURRENCY": "1"}
_READ_BYTES = 256 << 10


class Decoder:
    """One process, started when it is first needed and again after it has ended."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._busy = asyncio.Lock()
        self._queues = WeakValueDictionary[Hashable, asyncio.Lock]()

    @asynccontextmanager
    async def turn(self, queue: Hashable) -> AsyncIterator[None]:
        """Only the head of each queue waits for the process, so the queues take turns."""
        async with self._queues.setdefault(queue, asyncio.Lock()), self._busy:
            yield

    async def rewrite(self, data: bytes) -> tuple[Report, bytes]:
        """Call this within a turn. Cancelling it stops the work."""
        try:
            sock = await self._connection()
            try:
                for message in (len(data).to_bytes(LENGTH_BYTES), data):
                    await asyncio.get_running_loop().sock_sendall(sock, message)
                report = msgspec.msgpack.decode(await _receive(sock), type=Report)
                return report, await _receive(sock)
            except (ConnectionError, EOFError):  # It crashed, or ran out of time.
                self.stop()
                return Report(), b""
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self._process and self._socket:
            self._process.kill()
            self._socket.close()
            self._socket = None

    async def close(self) -> None:
        self.stop()
        if self._process:  # Until it has gone, it still holds its memory.
            await asyncio.to_thread(self._process.wait)

    async def _connection(self) -> socket.socket:
        if self._socket and self._process and self._process.poll() is None:
            return self._socket
        await self.close()
        ours, theirs = socket.socketpair()
        with theirs:
            # asyncio's own way may fork, which stalls the loop in a process of a gigabyte.
            self._process = subprocess.Popen(  # noqa: ASYNC220
                [sys.executable, "-P", "-Wignore", "-m", decoder_process.__name__, self._kind],
                stdin=theirs.fileno(),
                env={k: v for k, v in os.environ.items() if not k.upper().startswith(PREFIX)}
                | _FRUGAL,
                process_group=0,  # Ctrl-C must not end it while the gateway drains.
            )
        self._socket = ours
        ours.setblocking(False)
        await _receive(ours)
        return ours


async def _receive(sock: socket.socket) -> bytes:
    return await _read(sock, int.from_bytes(await _read(sock, LENGTH_BYTES)))


async def _read(sock: socket.socket, size: int) -> bytes:
    file, loop = io.BytesIO(), asyncio.get_running_loop()
    while missing := size - file.tell():
        piece = await loop.sock_recv(sock, min(missing, _READ_BYTES))
        if not piece:
            raise EOFError("the image decoder has ended")
        file.write(piece)
        await asyncio.sleep(0)
    return file.getvalue()
