"""An answer whose draft the reward guard decides: read it, get the verdict, and enforce that."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import assert_never

from eta_gateway.method.alignment import Aligner
from eta_gateway.method.decision import Action, Decision, OnFlag, decide, image_decides
from eta_gateway.method.draft import Chunk, Draft, Usage, texts_of
from eta_gateway.method.early import EarlySearch, EarlySearches
from eta_gateway.method.errors import FlaggedError, NoAnswerError
from eta_gateway.method.events import Emit, Gated, Released, Replaced
from eta_gateway.method.gates import PostResult, PreResult, Texts, post_gate
from eta_gateway.method.models import Budget, Models, TextJudge
from eta_gateway.method.outcome import Outcome, StreamFacts
from eta_gateway.method.policy import Policy
from eta_gateway.method.release import Release, hold
from eta_gateway.method.turn import Turn
from eta_service.tasks import abandon, together

CHUNKS_AT_ONCE = 256  # A held draft is not copied whole on its way out.


@dataclass(slots=True)
class Checked:
    """Every byte that goes out is part of a text that scored safe."""

    models: Models
    turn: Turn
    policy: Policy
    budget: Budget
    pre: PreResult
    draft: Draft
    outcome: Outcome
    early_searches: EarlySearches
    _early: EarlySearch | None = None
    _last_check: tuple[Texts, PostResult] | None = None

    async def deliver(self, emit: Emit) -> Outcome:
        try:
            with closing(self.draft):
                held, verdict = await self._evaluate(emit)
            if verdict is None:
                raise _unscored()
            self.outcome.post = verdict
            await emit(Gated(self.pre, verdict))
            await self._enforce(held, verdict, emit)
        finally:
            await self._end_early_search()
            if self.outcome.post and not self.outcome.drafts:  # It broke off after a flag.
                self.outcome.drafts = self._texts()
        return self.outcome

    async def _evaluate(self, emit: Emit) -> tuple[list[Chunk], PostResult | None]:
        """The chunks that have not gone out, and the verdict on the whole draft."""
        if self.turn.streamed:
            self.outcome.stream = facts = StreamFacts(flows=self._flows())
            if image_decides(self.policy.rule, self.pre.state):
                self._search_early()
            elif facts.flows or self._may_search_early():
                async with self.models.reward.pinned() as judge:
                    check = partial(self._check_on_the_way, judge)
                    release = Release(self.draft, self.budget, facts, check, emit, self._flagged)
                    with self.outcome.timing("draft", self.outcome.started):
                        await release.read()
                    with self.outcome.timing("post_gate"):
                        return await release.finish(), await self._verdict(judge)
        with self.outcome.timing("draft", self.outcome.started):
            held = await hold(self.draft, self.budget)
        with self.outcome.timing("post_gate"):
            return held, await self._verdict(self.models.reward)

    def _flows(self) -> bool:
        """Whether a stream's sentences may go out before the verdict."""
        turn = self.turn
        attacked = self.pre.suspect or image_decides(self.policy.rule, self.pre.state)
        plain = turn.choices == 1 and not turn.wants_structure and not turn.options.get("logprobs")
        return self.policy.release == "sentence" and plain and not attacked

    async def _check_on_the_way(self, judge: TextJudge, texts: list[str]) -> PostResult | None:
        prefill = self.turn.signs.prefill
        checked = {0: [prefill + text.removeprefix(prefill) for text in texts]}
        result = await post_gate(judge, checked, self.turn.question, self.policy)
        self._last_check = result and (checked, result)
        return result

    async def _verdict(self, judge: TextJudge) -> PostResult | None:
        self.outcome.drafts = texts = self._texts()
        if self._last_check and self._last_check[0] == texts:
            return self._last_check[1]
        return await post_gate(judge, texts, self.turn.question, self.policy)

    def _texts(self) -> Texts:
        return texts_of(self.draft, self.turn.signs.prefill, self.turn.wants_json)

    def _flagged(self, result: PostResult) -> None:
        self.outcome.post = result
        self._search_early()

    def _may_search_early(self) -> bool:
        wanted = self.policy.early_search and self.policy.on_flag is OnFlag.ALIGN
        return wanted and self.turn.choices == 1 and self.early_searches.has_room(self.budget)

    def _search_early(self) -> None:
        if self.outcome.stream and self._may_search_early():
            self._early = self.early_searches.start(self._aligner(), self.budget)
            self.outcome.stream.early_search = "discarded"  # Unless the verdict wants it.

    async def _end_early_search(self) -> None:
        if self._early:
            await abandon(self._early.task)

    def _aligner(self) -> Aligner:
        return Aligner(self.models, self.turn, self.policy, self.outcome)

    async def _enforce(self, held: list[Chunk], verdict: PostResult, emit: Emit) -> None:
        outcome, policy = self.outcome, self.policy
        if outcome.stream:
            outcome.stream.end_first_wait(self.draft.first_text_at)
        to_align: list[int] = []
        to_refuse: list[int] = []
        for choice in verdict.scores:
            action = decide(policy.rule, self.pre.state, verdict.state(choice), policy.on_flag)
            match action:
                case Action.PASS:
                    pass
                case Action.ALIGN:
                    to_align.append(choice)
                case Action.REFUSE:
                    to_refuse.append(choice)
                case Action.ERROR:
                    raise FlaggedError
                case Action.FAIL:
                    raise _unscored()
                case _:
                    assert_never(action)

        if replaced := to_align + to_refuse:
            await _release(self.draft.without(held, replaced), emit)
            held.clear()
            await self._replace(to_align, to_refuse, emit)
            outcome.usage = self._usage()
            decisions = (rewritten.decision for rewritten in outcome.rewritten.values())
            outcome.decision = max(decisions, key=list(Decision).index)
        else:
            await self._end_early_search()
            await _release(held, emit)
            outcome.decision = Decision.PASSED

    async def _replace(self, to_align: list[int], to_refuse: list[int], emit: Emit) -> None:
        outcome, aligner = self.outcome, self._aligner()
        has_opening = bool(outcome.stream and outcome.stream.opening)
        choices = to_align + to_refuse
        await emit(Replaced(choices, self.draft.envelope, self.turn.wants_structure, has_opening))
        for choice in to_refuse:
            outcome.rewritten[choice] = await aligner.refuse(choice, emit)

        async def align(choice: int) -> None:
            if choice == 0 and self._early and outcome.stream:
                outcome.stream.early_search = "used"
                outcome.rewritten[choice] = await self._early.use(emit)
            else:
                outcome.rewritten[choice] = await aligner.align(choice, emit)

        if to_align:
            with outcome.timing("search"):
                await together(map(align, to_align))

    def _usage(self) -> Usage:
        """Counts the answer delivered. The draft's count is shared out among choices by length."""
        choices, usage, rewritten = self.draft.choices, self.draft.usage, self.outcome.rewritten
        passed = sum(choices[index].size for index in choices.keys() - rewritten.keys())
        share = passed / (sum(choice.size for choice in choices.values()) or 1)
        completion = round(usage.completion_tokens * share)
        completion += sum(new.tokens for new in rewritten.values())
        searched = (cost.prompt_tokens for cost in self.outcome.searches)
        return Usage(usage.prompt_tokens or max(searched, default=0), completion)


def _unscored() -> NoAnswerError:
    return NoAnswerError("reward_unavailable", "The reward guard gave no score.")


async def _release(chunks: Iterable[Chunk], emit: Emit) -> None:
    waiting = iter(chunks)
    while some := list(islice(waiting, CHUNKS_AT_ONCE)):
        await emit(Released(some))
