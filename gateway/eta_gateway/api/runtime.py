"""Settings of the process that the gateway's bounds on memory and on stalls rely on."""

import ctypes
import platform
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_HEAP_BLOCK = 8 << 20
SWITCH_SECONDS = 0.001


def tune_process() -> None:
    # While a thread parses, the event loop waits this long after each of its system calls.
    sys.setswitchinterval(SWITCH_SECONDS)
    if platform.libc_ver()[0] == "glibc":
        # It would come to keep blocks of up to 32 MiB in heaps that cannot shrink: see mallopt(3).
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGEST_HEAP_BLOCK)
        mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_HEAP_BLOCK)
