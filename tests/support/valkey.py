"""A real valkey-server on loopback, as `make test-store` installs it."""

from pathlib import Path

import valkey

from tests.support.servers import Process, wait_until

SERVER = Path(__file__).parents[2] / ".tools/valkey/bin/valkey-server"
PASSWORD = "open-sesame"


class ValkeyServer(Process):
    def __init__(self, *arguments, port=None):
        assert SERVER.exists(), "valkey-server is missing: `make test-store` installs it"
        arguments = arguments or ("--save", "", "--requirepass", PASSWORD)
        super().__init__(SERVER, *arguments, "--bind", "127.0.0.1", port=port)
        self.url = f"valkey://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = valkey.from_url(self.url)
        wait_until(lambda: "Ready to accept" in self.output or self.popen.poll() is not None)
        assert self.popen.poll() is None, self.output
