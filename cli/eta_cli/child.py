"""`eta` as `eta up` runs it: it ends with its parent, however that ends."""

import os
import signal
import sys
import threading
import time

DRAIN_SECONDS = 3
STOP_SECONDS = DRAIN_SECONDS + 3


def end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # The parent holds this pipe open, and writes nothing.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_SECONDS)  # A download's threads may outlast an orderly exit.
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    from eta_cli.main import run

    threading.Thread(target=end_with_parent, daemon=True).start()
    run()
