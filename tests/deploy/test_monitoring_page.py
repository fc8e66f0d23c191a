"""docs/monitoring.md and the dashboards' JSON say what their sources say."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from helm.dashboards import DASHBOARDS
from tests.deploy.observed import model_servers
from tests.deploy.tools import ROOT, alert_rules
from tests.support.servers import ETA, Process, wait_until
from tests.support.stack import RED, Client, user

PAGE = (ROOT / "docs" / "monitoring.md").read_text()


def table(heading):
    """The rows of the first table under a heading, as lists of cells."""
    section = PAGE.partition(f"# {heading}\n")[2]
    _, _, *rows = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def names(cell):
    return set(re.findall(r"`(\w+)`", cell))


def documented(heading):
    rows = table(heading) + table("Every server")
    return {name.strip("`"): (kind, names(labels)) for name, kind, labels, _ in rows}


def served(url):
    Client(url).get("/v1/models")  # A metric shows its labels only once it has a series.
    return {
        family.name + "_total" * (family.type == "counter"): (
            family.type,
            {label for sample in family.samples for label in sample.labels} - {"le"},
        )
        for family in text_string_to_metric_families(Client(url).get("/metrics").text)
        if not family.name.startswith("process_") and not family.name.endswith("_created")
    }


def test_the_page_lists_the_model_servers_metrics(tmp_path):
    with model_servers(tmp_path) as urls:
        assert served(urls["clip"]) | served(urls["reward"]) == documented("Guards")
        assert served(urls["worker"]) == documented("Embedded worker")


def test_the_page_lists_the_gateways_metrics_and_log_fields(backends):
    def fields_logged(shadow):
        with Process(ETA, "gateway", env=backends.env | {"ETA_SHADOW": shadow}) as gateway:
            Client(gateway.wait_ready().url, stream=True).chat(user("Hello", RED))
            line = wait_until(lambda: re.search(r'^.*"chat".*\n', gateway.output, re.MULTILINE))
            assert served(gateway.url) == documented("Gateway")
        return json.loads(line[0]).keys()

    listed = set().union(*(names(row[0]) for row in table("Logs")))
    assert fields_logged("true") | fields_logged("false") == listed


def test_the_page_lists_each_alert_with_what_to_do():
    assert [
        [name, severity, wait, action] for name, severity, _, wait, action in table("Alerts")
    ] == [
        [f"`{name}`", rule["labels"]["severity"], rule["for"], rule["annotations"]["action"]]
        for name, rule in alert_rules().items()
    ]


@pytest.mark.parametrize("path", DASHBOARDS, ids=lambda path: path.stem)
def test_a_dashboard_is_current_and_names_no_fixed_datasource(path):
    text = path.read_text()
    assert text == DASHBOARDS[path](), "run `make dashboards`"
    board = json.loads(text)
    assert set(re.findall(r'"uid": "(.*)"', text)) == {"${datasource}", board["uid"]}
