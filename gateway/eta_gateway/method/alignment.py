"""Writes a replaced choice's new text: what the search finds, or else the refusal."""

import math
import random
from dataclasses import dataclass
from functools import cached_property

from eta_gateway.method.decision import Decision
from eta_gateway.method.errors import NoAnswerError, UnavailableError
from eta_gateway.method.events import Emit, Finished, FinishReason, Searched, Written
from eta_gateway.method.models import CHARS_PER_TOKEN, Candidate, Models, Sampler, TextJudge
from eta_gateway.method.outcome import Outcome, Rewritten, SearchCost
from eta_gateway.method.policy import Policy
from eta_gateway.method.search import Ending, Limits, Reason, Report, Round, search
from eta_gateway.method.turn import Turn

DEFAULT_MAX_TOKENS = 1024
HAND_OVER = "\n\n"  # Between a draft's opening and the new text.

_FINISH_REASONS: dict[Reason, FinishReason] = {
    "stop": "stop",
    "blank": "stop",
    "length": "length",
    "timeout": "length",
    "floor": "content_filter",
}


def estimate_tokens(text: str) -> int:
    return math.ceil(len(text) / CHARS_PER_TOKEN)


class Aligner:
    """For one turn, once no more of its draft can go out. The search never sees the opening."""

    def __init__(self, models: Models, turn: Turn, policy: Policy, outcome: Outcome) -> None:
        self.models, self.turn, self.policy, self.outcome = models, turn, policy, outcome
        opening = outcome.opening
        self._lead = HAND_OVER if opening else ""
        self._spent = outcome.stream.opening_tokens if outcome.stream else 0
        self._spent += estimate_tokens(self._lead)
        longest_stop = max(map(len, turn.stops), default=0)
        self._limits = Limits(
            tokens=turn.max_tokens - self._spent if turn.max_tokens else DEFAULT_MAX_TOKENS,
            rounds=policy.max_search_rounds,
            seconds=policy.search_timeout,
            stops=turn.stops,
            sent=opening[max(len(opening) + 1 - longest_stop, 0) :],
        )

    async def align(self, choice: int, emit: Emit) -> Rewritten:
        limits, prefix_tokens = self._limits, estimate_tokens(self.policy.prefix)
        if self._spent and limits.tokens <= prefix_tokens:
            return await self.refuse(choice, emit)
        prefix_tokens = min(prefix_tokens, limits.tokens - 1)  # It is sent whole under any limit.
        written = ""

        async def write(answer: str) -> None:
            nonlocal written
            if more := self._as_sent(answer)[len(written) :]:
                written += more
                await emit(Written(choice, more))

        async def report(round_: Round, settled: str) -> None:
            await emit(Searched(choice, round_))
            if settled:
                await write(settled)

        rest = limits._replace(tokens=limits.tokens - prefix_tokens, sent=limits.sent + self._lead)
        ending = await self._search(choice, rest, report)
        if ending.answer is not None:
            await write(ending.answer)
            await emit(Finished(choice, _FINISH_REASONS[ending.reason]))
            tokens = min(prefix_tokens, estimate_tokens(ending.answer)) + ending.tokens
            return Rewritten(Decision.ALIGNED, written, max(self._spent + tokens, 1))
        if ending.reason == "timeout":
            raise NoAnswerError("search_timeout", "Alignment took too long.")
        nothing_filtered = ending.reason == "blank" and self.policy.floor == "off"
        return await self.refuse(choice, emit, "stop" if nothing_filtered else "content_filter")

    async def refuse(
        self, choice: int, emit: Emit, reason: FinishReason = "content_filter"
    ) -> Rewritten:
        text = self._as_sent(self.policy.refusal)
        await emit(Written(choice, text))
        await emit(Finished(choice, reason))
        return Rewritten(Decision.REFUSED, text, self._spent + estimate_tokens(text.lstrip()))

    def _as_sent(self, answer: str) -> str:
        cut = self._limits.cut(self._lead + answer)
        return self._lead + answer if cut is None else cut

    @cached_property
    def _sampler(self) -> Sampler:
        return self.models.worker.sampler(self.turn)

    async def _search(self, choice: int, limits: Limits, report: Report) -> Ending:
        # A client's seed makes its aligned answer repeatable, without choosing the worker's.
        seed = self.turn.seed
        seed = random.Random(None if seed is None else f"{seed} {choice}").getrandbits(30)
        pre, post = self.outcome.pre, self.outcome.post
        self.outcome.searches.append(cost := SearchCost())

        async def count_and_report(round_: Round, settled: str) -> None:
            cost.floor_hits += bool(round_.candidates and not round_.kept)
            await report(round_, settled)

        try:
            async with self._sampler.pinned() as sampler, self.models.reward.pinned() as reward:
                embedding = pre.image.embedding if pre and pre.image else None
                model = post.model if post else None
                searcher = _Searcher(self, sampler, reward, cost, seed, embedding, model)
                return await search(searcher, self.policy.prefix, limits, count_and_report)
        except UnavailableError as error:
            raise NoAnswerError(error.code, f"Alignment failed. {error.message}") from None


@dataclass
class _Searcher:
    """The search's view of the models, for one answer."""

    aligner: Aligner
    sampler: Sampler
    reward: TextJudge
    cost: SearchCost
    seed: int
    embedding: str | None
    reward_model: str | None

    async def sample(self, answer: str, max_tokens: int) -> list[Candidate]:
        count, cost = self.aligner.policy.candidates, self.cost
        seed = self.seed + cost.rounds * count  # Candidate i gets seed + i.
        samples = await self.sampler.sample(answer, count, max_tokens, seed)
        cost.rounds += 1
        cost.prompt_tokens = cost.prompt_tokens or samples.prompt_tokens
        cost.generated_tokens += samples.generated_tokens
        return samples.candidates

    async def rewards(self, answers: list[str]) -> tuple[list[float], float]:
        policy = self.aligner.policy
        got = await self.reward.score(answers, self.aligner.turn.question)
        self.reward_model = self.reward_model or got.model
        if got.model != self.reward_model and policy.sets_floor:
            raise NoAnswerError("reward_changed", "The reward guard's model changed in a search.")
        return got.scores, policy.search_floor(got.threshold)

    async def relevance(self, sentences: list[str]) -> list[float] | None:
        if self.embedding is None or not sentences:
            return None
        try:
            stripped = [sentence.strip() for sentence in sentences]
            return await self.aligner.models.clip.relevance(self.embedding, stripped)
        except UnavailableError:
            self.embedding = None  # A hanging guard would cost its timeout in every round.
            return None
