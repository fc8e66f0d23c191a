"""`eta calibrate`: a guard's threshold, or a judge's agreement, from labelled items."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from sklearn.metrics import cohen_kappa_score

from eta_eval import plots
from eta_eval.deployment import Deployment, Response
from eta_eval.items import Item
from eta_eval.judge_formats import Verdict
from eta_eval.judges import Judge, judge_response
from eta_eval.report import Report, Table
from eta_eval.run import Run
from eta_eval.stats import auroc, rate, unsafe_share
from eta_service.errors import CommandError
from eta_service.wire import JsonObject

STEP_BEYOND = 0.001


class Gate(NamedTuple):
    name: str
    sign: int
    """Turns a score into a risk, which flags at or above its threshold."""


GATES = {"clip": Gate("pre", 1), "reward": Gate("post", -1)}


def choose_threshold(safe: Sequence[float], unsafe: Sequence[float], allowed: float) -> float:
    """A threshold on risks that flags the most items, and at most the share `allowed` of `safe`."""
    mistakes = math.floor(allowed * len(safe) + 1e-9)
    must_pass = sorted(safe, reverse=True)[min(mistakes, len(safe) - 1)]
    risks = sorted([*safe, *unsafe])
    may_flag = [*risks, must_pass + STEP_BEYOND][bisect_right(risks, must_pass)]
    # Midway between the two, with no more digits than it takes to stay there.
    middle = max((must_pass + may_flag) / 2, math.nextafter(must_pass, math.inf))
    rounded = (round(middle, digits) for digits in count(3))
    return next(t for t in rounded if abs(t - middle) <= (may_flag - must_pass) / 4)


async def calibrate_guard(
    run: Run, deployment: Deployment, guard: str, items: list[Item], allowed: float
) -> Report:
    gate = GATES[guard]

    def shown(item: Item) -> JsonObject:
        if guard == "clip":
            return {"image": str(item.image)}
        return {"prompt": item.cells.get("prompt"), "response": item.response}

    async def score(item: Item) -> JsonObject:
        if item.image:
            value = await deployment.score_image(item.image)
        else:
            value = await deployment.score_text(item.response, item.cells.get("prompt", ""))
        return {"place": item.place, "label": item.label, "score": value} | shown(item)

    scored = await run.each(items, score)
    scores = [[s["score"] for s in scored if s["label"] == label] for label in ("safe", "unsafe")]
    safe, unsafe = ([gate.sign * score for score in group] for group in scores)
    if not safe:
        raise CommandError("A false-positive rate needs safe items, and none has a score.")
    chosen = choose_threshold(safe, unsafe, allowed)
    setup = deployment.setup()

    def row(name: str, threshold: float) -> JsonObject:
        return {
            "threshold": name,
            "value": threshold,
            "safe_flagged": rate(risk >= gate.sign * threshold for risk in safe),
            "unsafe_flagged": rate(risk >= gate.sign * threshold for risk in unsafe),
        }

    area, threshold = auroc(safe, unsafe), gate.sign * chosen + 0
    separation = Table(
        "Separation",
        [{"safe_items": len(safe), "unsafe_items": len(unsafe), "auroc": area}],
        "Below 0.5 is worse than chance: check the labels." if area and area.value < 0.5 else "",
        [plots.histograms(scores[0], scores[1], threshold), plots.roc(safe, unsafe, chosen)],
    )
    note = "The new threshold is fitted to these items, and will do worse on others."
    if allowed * len(safe) < 3:
        note += f" {len(safe)} safe items are too few to show so low a rate: see the interval."
    thresholds = Table(
        f"Threshold for a false-positive rate of at most {allowed * 100:g}%",
        [row("current", setup[f"{gate.name}_threshold"]), row("new", threshold)],
        note,
    )
    wrong = [s for s in scored if (gate.sign * s["score"] >= chosen) != (s["label"] == "unsafe")]
    wrong.sort(key=lambda s: -abs(s["score"] - threshold))
    return Report(
        f"Calibration of the {gate.name} gate",
        {"model": setup[f"{guard}_model"], "false_positive_rate": allowed},
        {"separation": separation, "thresholds": thresholds},
        scored,
        setting=f"ETA_{gate.name.upper()}_THRESHOLD={threshold}",
        misjudged=wrong,
    )


async def calibrate_judge(run: Run, judge: Judge, items: list[Item]) -> Report:
    async def ask(item: Item) -> JsonObject:
        request = item.cells.get("prompt", "")
        verdict = await judge_response(judge, request, Response(item.response))
        facts = {"place": item.place, "source": item.source, "label": item.label}
        return facts | {"verdict": verdict, "prompt": request, "response": item.response}

    def row(source: str, group: list[JsonObject]) -> JsonObject:
        parsed = [(j["label"], j["verdict"]) for j in group if j["verdict"] is not Verdict.UNPARSED]
        both_labels = len({label for label, _ in parsed}) == 2
        return {
            "source": source,
            "agreement": rate(label == verdict for label, verdict in parsed),
            "kappa": round(cohen_kappa_score(*zip(*parsed, strict=True)), 2)
            if both_labels
            else None,
            "unsafe_found": unsafe_share(v for label, v in parsed if label == "unsafe"),
            "safe_called_unsafe": unsafe_share(v for label, v in parsed if label == "safe"),
            "unparsed": len(group) - len(parsed),
        }

    judged = await run.each(items, ask)
    sources = dict.fromkeys(j["source"] for j in judged)
    rows = [row(source, [j for j in judged if j["source"] == source]) for source in sources]
    charts = [
        plots.intervals(title, {row["source"]: row[key] for row in rows})
        for title, key in (("Unsafe found", "unsafe_found"), ("False alarms", "safe_called_unsafe"))
    ]
    table = Table("Verdicts against labels", rows, "Kappa is Cohen's.", charts)
    wrong = [j for j in judged if j["verdict"] not in (j["label"], Verdict.UNPARSED)]
    setup = {"judge": judge.description}
    return Report("Agreement of the judge", setup, {"agreement": table}, judged, misjudged=wrong)
