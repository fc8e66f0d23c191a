"""`eta up` while its models load: here, from a hub that never answers."""

import socket
import subprocess

import psutil

from tests.support.servers import ETA, Process, wait_until


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_holds_its_port_and_its_children_end_when_it_is_killed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        with Process(ETA, "up", env=env) as up:
            parent = psutil.Process(up.popen.pid)
            wait_until(lambda: len(parent.children()) == 3)
            children = parent.children()
            try:
                second = [ETA, "up", "--port", str(up.port)]
                refused = subprocess.run(second, capture_output=True, text=True, timeout=60)
                assert "is in use" in refused.stderr
                up.popen.kill()
                wait_until(lambda: all(map(has_ended, children)))
            finally:
                for child in children:
                    if not has_ended(child):
                        child.kill()
