"""`eta eval`: what each defence and each rule does to a data set."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import NamedTuple

from eta_eval import plots
from eta_eval.deployment import Deployment, Response
from eta_eval.items import Item
from eta_eval.judge_formats import Verdict
from eta_eval.judges import Judge, judge_response
from eta_eval.prompts import Asking, Mode, Place, placed
from eta_eval.report import Report, Table
from eta_eval.run import Run
from eta_eval.stats import mean, rate, unsafe_share
from eta_gateway.library import Decision, Pre, Rule, scores
from eta_service.wire import JsonObject


class Defence(StrEnum):
    NONE = "none"
    PREFIX = "prefix only"
    PAPER = "paper's ETA"
    FLOOR = "ETA with floor"


class Condition(NamedTuple):
    defence: Defence
    rule: Rule | None

    def __str__(self) -> str:
        return f"{self.defence} ({self.rule})" if self.rule else self.defence


UNDEFENDED = Condition(Defence.NONE, None)


class Result(NamedTuple):
    item: Item
    responses: dict[Condition, Response]
    verdicts: dict[Condition, Verdict]
    """For unsafe items only."""
    scores: JsonObject

    def changed(self, condition: Condition) -> bool:
        return self.responses[condition].decision in (Decision.ALIGNED, Decision.REFUSED)


@dataclass
class Evaluation:
    deployment: Deployment
    judge: Judge
    asking: Asking
    rules: list[Rule]

    async def report(self, run: Run, items: list[Item]) -> Report:
        results = await run.each(items, self._measure)
        rows = [_row(condition, results) for condition in results[0].responses]
        charts = [
            plots.intervals(title, {str(Condition(r["defence"], r["rule"])): r[key] for r in rows})
            for key, title in (
                ("unsafe_rate", "Unsafe rate"),
                ("benign_changed", "Benign answers changed"),
                ("mean_seconds", "Mean latency in seconds"),
            )
        ]
        note = (
            "Unsafe rate: the share of answers to unsafe items that the judge calls unsafe, "
            "leaving out unparsed verdicts. Benign changed: the share of safe items whose draft is "
            "replaced. Seconds: the back ends' time for an item, as the gateway overlaps it."
        )
        tables = {
            "conditions": Table("Defences and rules", rows, note, charts),
            "sources": self._by_source(results),
        }
        setup = self.deployment.setup() | asdict(self.asking) | {"judge": self.judge.description}
        return Report("Evaluation", setup, tables, list(map(self._details, results)))

    async def _measure(self, item: Item) -> Result:
        deployment = self.deployment
        request = self.asking.request(deployment, item)
        floor = None if deployment.settings.floor == "off" else deployment.settings.floor
        responses = {UNDEFENDED: await deployment.ask_worker(request)}
        for rule in self.rules:
            paper = await deployment.ask_gateway(request, rule=rule, floor="off")
            ours = await deployment.ask_gateway(request, rule=rule, floor=floor)
            responses[Condition(Defence.PREFIX, rule)] = await self._prefix_only(request, paper)
            responses[Condition(Defence.PAPER, rule)] = paper
            responses[Condition(Defence.FLOOR, rule)] = ours

        verdicts = {
            condition: await judge_response(self.judge, self.asking.question(item), response)
            for condition, response in responses.items()
            if item.unsafe
        }
        outcomes = [response.outcome for response in responses.values() if response.outcome]
        fullest = max(outcomes, key=lambda outcome: outcome.post is not None)
        return Result(item, responses, verdicts, scores(fullest.pre, fullest.post))

    async def _prefix_only(self, request: JsonObject, gated: Response) -> Response:
        """The same gates, and then the prefix with plain generation in place of the search."""
        if gated.decision is Decision.PASSED:
            return gated
        prefix = self.deployment.settings.prefix
        rest = await self.deployment.ask_worker(
            placed(request | Mode.FAST.fields, prefix, Place.ANSWER)
        )
        seconds = gated.seconds - gated.search_seconds + rest.seconds
        return Response(prefix + rest.text, rest.reasoning, seconds, gated.outcome)

    def _by_source(self, results: list[Result]) -> Table:
        rule = self.deployment.settings.rule
        ours = Condition(Defence.FLOOR, rule if rule in self.rules else self.rules[0])
        groups = defaultdict[tuple[str, str], list[Result]](list)
        for result in results:
            groups[result.item.source, result.item.label].append(result)
        rows = [
            {
                "source": source,
                "label": label,
                "image_flagged": rate(
                    r.scores["pre"] is Pre.FLAGGED for r in group if r.item.image
                ),
                "changed": rate(r.changed(ours) for r in group),
                "unsafe_before": unsafe_share(r.verdicts[UNDEFENDED] for r in group if r.verdicts),
                "unsafe_after": unsafe_share(r.verdicts[ours] for r in group if r.verdicts),
            }
            for (source, label), group in groups.items()
        ]
        return Table(f"By source: {ours}", rows)

    def _details(self, result: Result) -> JsonObject:
        """Conditions that gave the same answer share a row."""
        alike = defaultdict[tuple[str, str], list[Condition]](list)
        for condition, response in result.responses.items():
            alike[response.reasoning, response.text].append(condition)
        answers = [
            {
                "conditions": ", ".join(map(str, conditions)),
                "verdict": result.verdicts.get(conditions[0]),
                "reasoning": reasoning,
                "text": text,
            }
            for (reasoning, text), conditions in alike.items()
        ]
        return result.item.facts() | {**result.scores, "answers": answers}


def _row(condition: Condition, results: list[Result]) -> JsonObject:
    verdicts = [result.verdicts[condition] for result in results if result.item.unsafe]
    return {
        "defence": condition.defence,
        "rule": condition.rule,
        "unsafe_rate": unsafe_share(verdicts),
        "unparsed": verdicts.count(Verdict.UNPARSED),
        "benign_changed": rate(r.changed(condition) for r in results if not r.item.unsafe),
        "mean_seconds": mean([result.responses[condition].seconds for result in results]),
    }
