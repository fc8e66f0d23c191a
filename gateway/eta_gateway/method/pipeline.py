"""Evaluate, then align: one turn's path, whether its answer is streamed or whole.

    answer = await pipeline.begin(turn, policy, budget)    # The pre gate, beside the draft.
    outcome = await answer.deliver(emit)

A `Relayed` answer has let go of the turn, so a stream that lasts minutes holds no conversation.
"""

import time
from contextlib import closing
from dataclasses import dataclass

from eta_gateway.method.checked import Checked
from eta_gateway.method.decision import Action, Decision, checks_draft, decide
from eta_gateway.method.draft import Draft, texts_of
from eta_gateway.method.early import EarlySearches
from eta_gateway.method.events import Emit, Gated, Released
from eta_gateway.method.gates import post_gate, pre_gate
from eta_gateway.method.models import Budget, Models
from eta_gateway.method.outcome import Outcome
from eta_gateway.method.policy import Policy
from eta_gateway.method.turn import Turn
from eta_service.tasks import both


class Pipeline:
    def __init__(self, models: Models) -> None:
        self.models = models
        self._early = EarlySearches()

    async def begin(self, turn: Turn, policy: Policy, budget: Budget) -> "Relayed | Checked":
        """Call `deliver` on the result at once: until then, nothing ends the draft."""
        digests = [picture.digest for picture in turn.pictures]
        outcome = Outcome(turn.question, digests, bool(turn.latest_pictures))
        draft = self.models.worker.draft(turn, budget)
        relayed = Relayed(draft, budget, outcome, turn.signs.prefill, turn.wants_json)
        if policy.shadow:
            outcome.unscreened = turn
            return relayed
        try:
            if turn.pictures:
                draft.send()
            outcome.pre = pre = await pre_gate(self.models.clip, turn, policy)
        except BaseException:
            draft.close()
            raise
        if turn.pictures:
            outcome.stage_seconds["pre_gate"] = time.perf_counter() - outcome.started
        if checks_draft(policy.rule, pre.state):
            return Checked(self.models, turn, policy, budget, pre, draft, outcome, self._early)
        return relayed

    async def audit(self, outcome: Outcome, policy: Policy) -> None:
        """Fill in the scores that a relayed answer did not wait for."""
        _, clip, reward = self.models
        scoring = post_gate(reward, outcome.drafts, outcome.question, policy, background=True)
        if outcome.unscreened is None:
            outcome.post = await scoring
            return
        outcome.shadow_action = Action.FAIL  # It stays so if the guard refuses an image.
        screening = pre_gate(clip, outcome.unscreened, policy, background=True)
        outcome.pre, outcome.post = pre, _ = await both(screening, scoring)
        outcome.shadow_action = decide(policy.rule, pre.state, outcome.post_state, policy.on_flag)


@dataclass(slots=True)
class Relayed:
    """A draft whose score cannot matter goes out as it arrives."""

    draft: Draft
    budget: Budget
    outcome: Outcome
    prefill: str
    wants_json: bool

    async def deliver(self, emit: Emit) -> Outcome:
        outcome = self.outcome
        with closing(self.draft), outcome.timing("draft", outcome.started):
            await emit(Gated(outcome.pre, None))
            await self.draft.started()
            if not outcome.unscreened:
                self.budget.forget_request()
            async for chunks in self.draft.chunks():
                await emit(Released(chunks))
        outcome.drafts = texts_of(self.draft, self.prefill, self.wants_json)
        outcome.decision = Decision.PASSED
        return outcome
