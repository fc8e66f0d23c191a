"""What both dashboards are made of. Queries are given as {legend: PromQL}."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = style.DataSourceRef("prometheus", "${datasource}")
BY_KEY = {
    *("eta_decisions_total", "eta_withheld_total", "eta_request_errors_total"),
    *("eta_shadow_actions_total", "eta_shadow_mode", "eta_threshold"),
}
Panel = TypeVar("Panel", bound=Any)


def series(metric: str, *matchers: str) -> str:
    keys = ['key=~"$key"'] if metric in BY_KEY else []
    return metric + "{" + ", ".join(['stack="$stack"', *keys, *matchers]) + "}"


def rate(metric: str, *matchers: str, by: str = "") -> str:
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate({series(metric, *matchers)}[$__rate_interval]))"


def quantile(q: float, histogram: str, *, by: str = "") -> str:
    buckets = rate(f"{histogram}_bucket", by=f"{by}, le" if by else "le")
    return f"histogram_quantile({q}, {buckets})"


def mean(histogram: str, *, by: str = "") -> str:
    return f"{rate(f'{histogram}_sum', by=by)} / {rate(f'{histogram}_count', by=by)}"


def hit_share(counter: str) -> str:
    hits = rate(counter, 'result="hit"')
    return f"{hits} / {rate(counter)}"


def fill(
    panel: Panel,
    title: str,
    description: str,
    queries: Mapping[str, str],
    *,
    now: bool = False,
    shape: PromQueryFormat = PromQueryFormat.TIME_SERIES,
) -> Panel:
    """`now` asks for one value at the end of the time range."""
    panel.title(title).description(description).datasource(DATASOURCE)
    for index, (legend, expression) in enumerate(queries.items()):
        query = prometheus.Dataquery().ref_id(chr(ord("A") + index)).datasource(DATASOURCE)
        query.expr(expression).legend_format(legend).format(shape)
        panel.with_target(query.instant() if now else query.range())
    return panel


def graph(title: str, unit: str, description: str, queries: Mapping[str, str]) -> timeseries.Panel:
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(style.LegendDisplayMode.LIST)
        .placement(style.LegendPlacement.BOTTOM)
    )
    panel = fill(timeseries.Panel(), title, description, queries)
    return panel.unit(unit).legend(legend).axis_soft_min(0).fill_opacity(8)


def light(
    title: str, description: str, queries: Mapping[str, str], **states: tuple[int, str]
) -> stat.Panel:
    """Coloured tiles that show a word. Each state is colour=(value, word)."""
    words = {
        str(value): model.ValueMappingResult(word, colour)
        for colour, (value, word) in states.items()
    }
    return (
        fill(stat.Panel(), title, description, queries, now=True)
        .mappings([model.ValueMap(words)])
        .thresholds(
            dashboard.ThresholdsConfig()
            .mode(model.ThresholdsMode.ABSOLUTE)
            .steps([model.Threshold(None, "gray")])  # No data must not look healthy.
        )
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_mode(style.BigValueColorMode.BACKGROUND)
        .graph_mode(style.BigValueGraphMode.NONE)
        .text_mode(style.BigValueTextMode.VALUE_AND_NAME)
    )


def status_row() -> list[stat.Panel]:
    """Whether the figures below mean that anyone is protected."""
    info = "max by (guard, model) ({})"
    production = info.format(series("eta_guard_info", 'production="true"'))
    every = info.format(series("eta_guard_info"))
    shadow = series("eta_shadow_mode")
    return [
        light(
            "Mode",
            "In shadow mode, every draft goes out unchanged. Each key in it gets a red tile.",
            {"Gateway {{key}}": f"max by (key) ({shadow}) == 1 or on () max({shadow})"},
            green=(0, "Enforcing"),
            red=(1, "SHADOW MODE: nothing is enforced"),
        ),
        light(
            "Guard models",
            "The lite guards only let the system run on small machines.",
            {"{{guard}}: {{model}}": f"{production} or 0 * {every}"},
            green=(1, "Production model"),
            orange=(0, "NOT FOR PRODUCTION"),
        ),
        light(
            "Back ends",
            "Down if any gateway cannot reach it.",
            {"{{backend}}": f"min by (backend) ({series('eta_backend_up')})"},
            green=(1, "Up"),
            red=(0, "DOWN"),
        ),
    ]


def variable(name: str, query: str) -> dashboard.QueryVariable:
    refresh = model.VariableRefresh.ON_TIME_RANGE_CHANGED
    return dashboard.QueryVariable(name).datasource(DATASOURCE).query(query).refresh(refresh)


def as_json(
    name: str, rows: Sequence[Sequence[Any]], variables: Sequence[dashboard.QueryVariable] = ()
) -> str:
    """A dashboard whose panels share each row's width evenly."""
    board = (
        dashboard.Dashboard(f"ETA Gateway: {name}")
        .uid(f"eta-{name}")
        .tags(["eta-gateway"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("ETA Gateway")
            .type(model.DashboardLinkType.DASHBOARDS)
            .tags(["eta-gateway"])
            .include_vars(True)
            .keep_time(True)
        )
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
    )
    stack = variable("stack", "label_values(eta_backend_up, stack)")
    # ".*" also matches the series that have no key.
    key = variable("key", 'label_values(eta_decisions_total{stack="$stack"}, key)')
    key.multi(True).include_all(True).all_value(".*")
    key.current(model.VariableOption(text="All", value="$__all"))
    for each in (stack, key, *variables):
        board.with_variable(each)
    panels = [panel.span(8).height(4) for panel in status_row()]
    panels += [panel.span(24 // len(row)).height(8) for row in rows for panel in row]
    for number, panel in enumerate(panels, 1):
        board.with_panel(panel.id(number))
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build()) + "\n"
