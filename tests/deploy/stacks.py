"""Starts, on loopback, the servers that the chart or the Compose file describes."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from eta_gateway.settings import PREFIX, parse_settings
from tests.deploy.tools import CHART, container, pod
from tests.support.servers import ETA, Process, free_port, wait_until
from tests.support.stack import Client

KEYS = "ci:first-key,second-key,support:third-key,batch:fourth-key\n"


@dataclass
class Server:
    command: list
    env: dict
    address: str
    """The host and port by which the others call it."""
    probes: set

    def flag(self, name):
        words = [word for argument in self.command for word in argument.split("=", 1)]
        return words[words.index(name) + 1] if name in words else None

    def settings(self):
        return parse_settings({k: v for k, v in self.env.items() if k.startswith(PREFIX) and v})


def chart_env(spec):
    """A container's variables, with what the kubelet would fill in."""

    def value(entry):
        if "value" in entry:
            return entry["value"]
        secret = entry["valueFrom"].get("secretKeyRef")
        return {"eta-api-keys": KEYS}.get(secret["name"], "secret") if secret else "2"

    return {entry["name"]: value(entry) for entry in spec["env"]}


def write_access_files(objects, folder):
    """What the kubelet would mount into the gateway. Returns {its path there: `folder`}."""
    gateway = objects["Deployment"]["gateway"]
    [volume] = [volume for volume in pod(gateway)["volumes"] if "projected" in volume]
    [mount] = [m for m in container(gateway)["volumeMounts"] if m["name"] == volume["name"]]
    assert "subPath" not in mount  # That would never be updated.
    secret, config_map = volume["projected"]["sources"]
    [item] = secret["secret"]["items"]
    assert (secret["secret"]["name"], item["key"]) == ("eta-api-keys", "keys")
    files = objects["ConfigMap"][config_map["configMap"]["name"].removeprefix("eta-")]["data"]
    for name, text in (files | {item["path"]: KEYS}).items():
        (folder / name).write_text(text)
    return {mount["mountPath"]: folder}


def chart_servers(objects):
    servers = {}
    for name, deployment in objects["Deployment"].items():
        spec, labels = container(deployment), deployment["spec"]["template"]["metadata"]["labels"]
        [service] = [
            service
            for service in objects["Service"].values()
            if service["spec"]["selector"].items() <= labels.items()
        ]
        [port] = service["spec"]["ports"]
        probes = [spec[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
        servers[name] = server = Server(
            spec["command"] + spec["args"],
            chart_env(spec),
            f"{service['metadata']['name']}:{port['port']}",
            {probe["path"] for probe in probes},
        )
        named_ports = {each["name"]: each["containerPort"] for each in spec["ports"]}
        reached = {named_ports[each] for each in (port["targetPort"], *(p["port"] for p in probes))}
        assert reached == {int(server.flag("--port"))}
    return servers


def compose_servers(services):
    servers = {}
    for name in ("gateway", "worker", "clip", "reward"):
        service = services[name]
        command = (service["entrypoint"] or ["eta"]) + service["command"]
        servers[name] = server = Server(command, service["environment"], "", {"/readyz"})
        server.address = f"{name}:{server.flag('--port')}"
    return servers


@contextmanager
def running(servers, folders=None):
    """Yields a client of the gateway. Only addresses and `folders` differ from a deployment."""
    ports = {name: free_port() for name in servers}
    local = {f"//{servers[name].address}": f"//127.0.0.1:{port}" for name, port in ports.items()}

    def here(text):
        for old, new in (local | (folders or {})).items():
            text = text.replace(old, str(new))
        return text

    with ExitStack() as stack:
        processes = {}
        for name, server in servers.items():
            command = [ETA, *map(here, server.command[1:]), "--host=127.0.0.1"]
            env = {variable: here(value) for variable, value in server.env.items()}
            processes[name] = stack.enter_context(Process(*command, env=env, port=ports[name]))
        for name in sorted(servers, key=lambda name: name == "gateway"):
            for path in servers[name].probes:
                processes[name].wait_ready(path)
        gateway = Client(processes["gateway"].url)
        wait_until(lambda: gateway.metric("eta_backend_up") == 3)
        yield gateway


def smoke_test(url, *, command=("python", CHART / "files" / "smoke.py"), **env):
    """Run the script of `helm test`, and return what it prints."""
    env = os.environ | env | {"GATEWAY_URL": url}
    done = subprocess.run([sys.executable, *command[1:]], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
