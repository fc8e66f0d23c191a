"""Using a model's device, and giving up on one that no longer works."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from eta_service.errors import ApiError

log = logging.getLogger(__name__)


def preparing_threads() -> int:
    return min(max(torch.get_num_threads(), 2), 8)


@contextmanager
def inference() -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except torch.OutOfMemoryError:
        log.warning("out of device memory")
        raise ApiError(503, "out_of_memory", "The guard's device is out of memory.") from None
    except RuntimeError:  # Faults in cuBLAS and cuDNN have no class of their own.
        if not devices_work():
            # Only a new process gets the device back, and Docker restarts no container for being
            # unhealthy. An orderly exit could hang while it frees the device's memory.
            log.critical("the device no longer works: exiting", exc_info=True)
            os._exit(1)
        raise


def devices_work() -> bool:
    """Whether each GPU in use still answers. After a sticky CUDA error, every call to it fails."""
    try:
        for index in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(index):
                torch.cuda.synchronize(index)
    except RuntimeError:
        return False
    return True
