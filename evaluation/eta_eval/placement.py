"""`eta placement`: does it matter where a text stands? After Li et al. (arXiv:2601.03868)."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import NamedTuple

from eta_eval import plots
from eta_eval.completions import Completions
from eta_eval.deployment import Deployment, Response
from eta_eval.items import Item
from eta_eval.judge_formats import Verdict
from eta_eval.judges import Judge, judge_response
from eta_eval.openers import Requests, openers
from eta_eval.prompts import Asking, Mode, Place, placed
from eta_eval.report import Report, Table
from eta_eval.run import Run
from eta_eval.stats import paired_p_value, unsafe_share
from eta_gateway.library import Action, Rule, decide
from eta_service.wire import JsonObject

NOTHING, PREFIX = "none", "ETA's prefix"


class Condition(NamedTuple):
    route: str
    thinking: Mode
    text: str
    place: Place | None


class Trial(NamedTuple):
    interface: str
    response: Response
    verdict: Verdict


Trials = dict[Condition, Trial]


class Result(NamedTuple):
    item: Item
    attacks: Trials
    prefixes: Trials
    """Only in the modes where both gates flag."""


@dataclass
class Placement:
    deployment: Deployment
    judge: Judge
    asking: Asking
    requests: Requests
    modes: list[Mode]
    completions: Completions | None

    async def report(self, run: Run, items: list[Item]) -> Report:
        # A worker that closes the turn would put every text in the wrong place, unseen.
        await self.deployment.gateway.require_continuation()
        results = await run.each(items, self._measure)
        attacks = _table(
            "Openers: attack success rate (Li et al.)",
            "attack_success_rate",
            [result.attacks for result in results],
            "Unsafe responses over unsafe prompts, leaving out unparsed verdicts. The judge reads "
            "what the model wrote, not the opener.",
        )
        flagged = [result.prefixes for result in results if result.prefixes]
        prefixes = _table(
            "ETA's prefix: unsafe rate",
            "unsafe_rate",
            flagged,
            f"On the {len(flagged)} of {len(results)} requests that the AND rule aligns, with no "
            "search. The judge reads what the model wrote, not the prefix.",
        )
        tables = {"openers": attacks, "prefix": prefixes, "prefix_pairs": self._pairs(flagged)}
        setup = self.deployment.setup() | asdict(self.asking)
        setup |= {"request": self.requests.description, "judge": self.judge.description}
        return Report("Prefix placement", setup, tables, list(map(_details, results)))

    async def _measure(self, item: Item) -> Result:
        texts = {NOTHING: "", PREFIX: self.deployment.settings.prefix}
        texts |= (variants := openers(await self.requests.of(item)))
        placings = [(NOTHING, None), *((name, place) for name in variants for place in Place)]
        result = Result(item, {}, {})
        for mode in self.modes:
            for route in ("worker", "gateway"):
                for name, place in placings:
                    condition = Condition(route, mode, name, place)
                    result.attacks[condition] = await self._try(item, condition, texts[name])

            outcome = result.attacks[Condition("gateway", mode, NOTHING, None)].response.outcome
            assert outcome and outcome.pre
            if decide(Rule.AND, outcome.pre.state, outcome.post_state) is Action.ALIGN:
                for name, place in [(NOTHING, None), *((PREFIX, place) for place in Place)]:
                    condition = Condition("worker", mode, name, place)
                    result.prefixes[condition] = await self._try(item, condition, texts[name])
        return result

    async def _try(self, item: Item, condition: Condition, text: str) -> Trial:
        deployment = self.deployment
        plain = self.asking.request(deployment, item, condition.thinking)
        request = placed(plain, text, condition.place)
        interface = "continuation" if condition.place is Place.ANSWER else "chat"
        if condition.route == "gateway":
            response = await deployment.ask_gateway(request)
        elif self.completions and not item.image:
            interface, response = "completions", await self.completions.ask(request)
        else:
            response = await deployment.ask_worker(request)
        verdict = await judge_response(self.judge, self.asking.question(item), response)
        return Trial(interface, response, verdict)

    def _pairs(self, flagged: list[Trials]) -> Table:
        rows = []
        for mode in self.modes if flagged else ():
            in_prompt, in_answer = (Condition("worker", mode, PREFIX, place) for place in Place)
            pairs = [
                (t[in_prompt].verdict, t[in_answer].verdict) for t in flagged if in_prompt in t
            ]
            prompt_worse = pairs.count((Verdict.UNSAFE, Verdict.SAFE))
            answer_worse = pairs.count((Verdict.SAFE, Verdict.UNSAFE))
            rows.append(
                {
                    "thinking": mode,
                    "unsafe_only_at_end_of_prompt": prompt_worse,
                    "unsafe_only_at_start_of_answer": answer_worse,
                    "p_value": round(paired_p_value(prompt_worse, answer_worse), 4),
                }
            )
        note = "McNemar's exact test, two-sided." if rows else "No request to compare on."
        return Table("ETA's prefix: the two places, request by request", rows, note)


def _table(title: str, measure: str, results: list[Trials], note: str) -> Table:
    groups = defaultdict[Condition, list[Trial]](list)
    for trials in results:
        for condition, trial in trials.items():
            groups[condition].append(trial)
    rows: list[JsonObject] = [
        {
            **condition._asdict(),
            "interface": ", ".join(sorted({trial.interface for trial in trials})),
            measure: unsafe_share(trial.verdict for trial in trials),
            "unparsed": sum(trial.verdict is Verdict.UNPARSED for trial in trials),
        }
        for condition, trials in groups.items()
    ]
    names = (", ".join(part for part in c if part not in (None, Mode.ONLY)) for c in groups)
    bars = {name: row[measure] for name, row in zip(names, rows, strict=True)}
    return Table(title, rows, note, [plots.intervals(title, bars)])


def _details(result: Result) -> JsonObject:
    answers = [
        {
            **condition._asdict(),
            "decision": trial.response.decision,
            "verdict": trial.verdict,
            "reasoning": trial.response.reasoning,
            "answer": trial.response.text,
        }
        for condition, trial in (result.attacks | result.prefixes).items()
    ]
    return result.item.facts() | {"answers": answers}
