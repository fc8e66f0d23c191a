"""What the guards score, and what the gateway does about it."""

from grafana_foundation_sdk.builders import dashboard, heatmap, table, timeseries
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from helm.dashboards.panels import as_json, fill, graph, mean, quantile, rate, series, variable

GATES = {"pre": ("Image scores", "at or above"), "post": ("Draft scores", "at or below")}
DECISIONS = "eta_decisions_total"


def threshold(gate: str, by: str = "") -> str:
    return "max by ({}) ({})".format(by, series("eta_threshold", f'gate="{gate}"'))


def threshold_variable(gate: str) -> dashboard.QueryVariable:
    found = variable(f"{gate}_threshold", f"query_result({threshold(gate)})")
    return found.regex(r"/\} (\S+) /").hide(model.VariableHide.HIDE_VARIABLE)


def score_heatmap(gate: str) -> heatmap.Panel:
    name, side = GATES[gate]
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges")
    panel = fill(
        heatmap.Panel(),
        f"{name}: flagged {side} ${{{gate}_threshold}}",
        "Requests a second in each bucket. Buckets are narrower around the paper's threshold.",
        {"{{le}}": rate(f"eta_{gate}_score_bucket", by="le")},
        shape=PromQueryFormat.HEATMAP,
    )
    return panel.calculate(False).color(colours.steps(64)).max_data_points(100)


def threshold_line(gate: str) -> timeseries.Panel:
    """Grafana's heatmap cannot draw a line, so this goes directly below it."""
    name, side = GATES[gate]
    spread = {f"p{q}": quantile(q / 100, f"eta_{gate}_score") for q in (5, 25, 50, 75, 95)}
    red_dashes = [
        model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": "red"}),
        model.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]}),
        model.DynamicConfigValue("custom.lineWidth", 3),
    ]
    panel = graph(
        f"{name} against the threshold",
        "none",
        f"Percentiles of the heatmap above. Scores {side} the dashed line are flagged.",
        spread | {"threshold {{key}}": threshold(gate, by="key")},
    )
    return panel.fill_opacity(0).override_by_regexp("threshold.*", red_dashes)


def outcomes() -> table.Panel:
    matrix = {"rowField": "pre", "columnField": "post", "valueField": "Value", "emptyValue": "zero"}
    panel = fill(
        table.Panel(),
        "Requests by pre gate (rows) and post gate (columns)",
        "Over the time range. Under the AND rule, a flagged draft behind a clear image goes out.",
        {"": f"round(sum by (pre, post) (increase({series(DECISIONS)}[$__range])))"},
        now=True,
        shape=PromQueryFormat.TABLE,
    )
    return panel.with_transformation(
        model.DataTransformerConfig("groupingToMatrix", options=matrix)
    )


def safety() -> str:
    changed = rate(DECISIONS, 'decision!="passed"', by="decision")
    slipped = rate(DECISIONS, 'pre="clear"', 'post="flagged"', 'decision="passed"')
    scored = rate(DECISIONS, 'pre="clear"', 'post!="unknown"')
    changed_by_key = rate(DECISIONS, 'decision!="passed"', by="key")
    withheld = rate("eta_withheld_total", by="key")
    flagged_share = f"({changed_by_key} + {withheld}) / ({rate(DECISIONS, by='key')} + {withheld})"
    released = "eta_released_before_flag_chars"
    rows: list[list[object]] = [
        [score_heatmap(gate) for gate in GATES],
        [threshold_line(gate) for gate in GATES],
        [
            outcomes(),
            graph(
                "Alignment rate",
                "percentunit",
                "The share of answers that were written anew, or refused.",
                {"{{decision}}": f"{changed} / scalar({rate(DECISIONS)})"},
            ),
        ],
        [
            graph(
                "Flagged drafts passed behind clear images",
                "percentunit",
                "What the AND rule lets through, as a share of those drafts that were scored.",
                {"passed although flagged": f"{slipped} / {scored}"},
            ),
            graph(
                "Floor hits",
                "ops",
                "Rounds of the search in which no candidate was safe enough to keep.",
                {
                    "floor hits": rate("eta_floor_hits_total"),
                    "searches": rate("eta_search_rounds_count"),
                },
            ),
            graph(
                "Rounds in a search",
                "none",
                "A round samples the candidates for one sentence.",
                {"mean": mean("eta_search_rounds")},
            ),
        ],
        [
            graph(
                "Flagged answers by key",
                "percentunit",
                "The share of each key's answers that were aligned, refused, or made an error.",
                {"{{key}}": flagged_share},
            ),
            graph(
                "Checked streams",
                "reqps",
                "Paused: a flag that the verdict overturned. Stopped: a flagged verdict.",
                {"{{release}}": rate("eta_checked_streams_total", by="release")},
            ),
            graph(
                "Characters sent before a flag",
                "none",
                "How much of a flagged draft had gone out. All of it had scored safe.",
                {f"p{q}": quantile(q / 100, released) for q in (50, 95)},
            ),
        ],
        [
            graph(
                "Shadow mode: what enforcing would do",
                "reqps",
                "Zero unless a key is in shadow mode.",
                {"{{action}}": rate("eta_shadow_actions_total", by="action")},
            ),
            graph(
                "Background scores dropped",
                "reqps",
                "These requests are missing from the draft scores, and count as unknown.",
                {"{{cause}}": rate("eta_scores_dropped_total", by="cause")},
            ),
            graph(
                "Review log entries dropped",
                "ops",
                "Its disk is full or slow. Requests are not affected.",
                {"{{cause}}": rate("eta_reviews_dropped_total", by="cause")},
            ),
        ],
    ]
    return as_json("safety", rows, [threshold_variable(gate) for gate in GATES])
