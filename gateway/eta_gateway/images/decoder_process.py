"""A decoder's side of its socket: `python -m eta_gateway.images.decoder_process small|large`.

A file can make a decoding library take any amount of memory or time, or crash. Here the kernel
bounds both, and a crash ends nothing but this process.
"""

import io
import resource
import signal
import socket
import sys
from contextlib import suppress
from typing import NamedTuple

import msgspec
import pillow_heif
from PIL import AvifImagePlugin

from eta_gateway.images.rewrite import FULL_SIZE_PIXELS, rewrite
from eta_service.errors import ApiError

LENGTH_BYTES = 8  # Each message follows its length. The first is empty, and says "ready".


class Limits(NamedTuple):
    pixels: float
    memory: int
    cpu_seconds: int


LIMITS = {"small": Limits(3_200_000, 48 << 20, 1), "large": Limits(float("inf"), 320 << 20, 30)}


class Report(msgspec.Struct):
    """Answers a file, and is followed by the new one. With no type or error, it was too much."""

    pixels: int | None = None
    media_type: bytes = b""
    error: tuple[str, str] | None = None
    """The code and the message."""


def _answer(file: io.BytesIO, kind: str) -> tuple[Report, bytes]:
    report, data = Report(), b""

    def on_size(pixels: int) -> None:
        report.pixels = pixels
        if pixels > LIMITS[kind].pixels:
            raise MemoryError

    signal.setitimer(signal.ITIMER_PROF, LIMITS[kind].cpu_seconds)  # Its signal ends the process.
    try:
        report.media_type, data = rewrite(file, on_size, small=kind == "small")
    except MemoryError:
        pass
    except ApiError as error:
        # Some libraries report a lack of memory as they do damage.
        if (report.pixels or 0) <= FULL_SIZE_PIXELS:
            report.error = error.code, error.message
    return report, data


def main(kind: str) -> None:
    if sys.platform == "linux":  # Other kernels do not count mapped memory.
        resource.setrlimit(resource.RLIMIT_DATA, (LIMITS[kind].memory,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A dump would hold a client's picture.
    pillow_heif.options.DECODE_THREADS = 0  # Each thread's stack would count as memory.
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    with suppress(ConnectionError), socket.socket(fileno=0) as gateway:
        incoming = gateway.makefile("rb")
        gateway.sendall(bytes(LENGTH_BYTES))
        while length := incoming.read(LENGTH_BYTES):
            report, data = _answer(io.BytesIO(incoming.read(int.from_bytes(length))), kind)
            for message in (msgspec.msgpack.encode(report), data):
                gateway.sendall(len(message).to_bytes(LENGTH_BYTES))
                gateway.sendall(message)
            del data, message


if __name__ == "__main__":
    main(sys.argv[1])
