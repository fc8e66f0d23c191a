"""The chart's Valkey, and the gateway's way to it."""

import base64
from functools import partial

import pytest
import valkey

from tests.deploy import tools
from tests.deploy.stacks import chart_servers
from tests.deploy.tools import ToolError, container, pod
from tests.support.stack import ResponsesClient
from tests.support.valkey import ValkeyServer

pytestmark = pytest.mark.tools

render = partial(tools.render, with_store=True)


def variable(objects, component, name):
    env = container(objects["Deployment"][component])["env"]
    [entry] = [entry for entry in env if entry["name"] == name]
    return entry.get("value") or entry["valueFrom"]["secretKeyRef"]


def test_two_replicas_share_it_with_its_own_password_and_no_disk(start_gateway):
    objects = render()
    password = base64.b64decode(objects["Secret"]["store"]["data"]["password"]).decode()
    for component in ("store", "gateway"):
        assert variable(objects, component, "STORE_PASSWORD") == {
            "name": "eta-store",
            "key": "password",
        }
    assert "volumes" not in pod(objects["Deployment"]["store"])
    [port] = objects["Service"]["store"]["spec"]["ports"]

    def filled(text):
        return text.replace("$(STORE_PASSWORD)", password)

    env = chart_servers(tools.render())["gateway"].env
    assert list(env).index("STORE_PASSWORD") < list(env).index("ETA_STORE")  # Or it stays unfilled.
    with ValkeyServer(*map(filled, container(objects["Deployment"]["store"])["args"])) as server:
        address = f"127.0.0.1:{server.port}"
        url = filled(env["ETA_STORE"]).replace(f"eta-store:{port['port']}", address)
        one, other = (ResponsesClient(start_gateway(store=url).url) for _ in range(2))
        assert other.create("Hi", previous_response_id=one.create("Hi").id).status == 200
        config = valkey.from_url(url).config_get("save", "appendonly", "maxmemory")
        assert int(config.pop("maxmemory")) == 1.5 * int(env["ETA_STORE_MAX_BYTES"])
        assert config == {"save": "", "appendonly": "no"}
        with pytest.raises(valkey.AuthenticationError):
            valkey.from_url(f"valkey://{address}").ping()


def test_only_the_gateway_reaches_it_even_where_others_may_scrape():
    objects = render("production")
    policy = objects["NetworkPolicy"]["store"]["spec"]
    assert policy["podSelector"] == objects["Deployment"]["store"]["spec"]["selector"]
    gateway = {"podSelector": objects["Deployment"]["gateway"]["spec"]["selector"]}
    assert policy["ingress"] == [{"ports": [{"port": 6379}], "from": [gateway]}]


@pytest.mark.parametrize(
    ("values", "store"),
    [
        ("store: {url: {existingSecret: theirs}}", {"name": "theirs", "key": "url"}),
        ("store: {enabled: false}", "off"),
    ],
)
def test_an_outside_store_or_none_replaces_it(values, store):
    objects = render(values=values)
    assert not any("store" in components for components in objects.values())
    assert variable(objects, "gateway", "ETA_STORE") == store


def test_the_password_can_be_the_operators():
    objects = render(values="store: {password: {existingSecret: theirs}}")
    assert "Secret" not in objects
    for component in ("store", "gateway"):
        assert variable(objects, component, "STORE_PASSWORD")["name"] == "theirs"


def test_a_url_among_the_settings_is_refused():
    with pytest.raises(ToolError, match="`store` sets it"):
        render(values="gateway: {settings: {ETA_STORE: memory}}")
