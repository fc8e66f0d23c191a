"""Deep alignment: sentence-level best-of-N (Ding, Li and Zhang, arXiv:2410.06625, Algorithm 1)."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from eta_gateway.method.errors import ContextFullError
from eta_gateway.method.models import Candidate
from eta_service.stops import find_stop, settled_length
from eta_service.tasks import both

SENTENCE_TOKENS = 70
TRIES_PER_SENTENCE = 2

Reason = Literal["stop", "length", "floor", "blank", "timeout"]


class Limits(NamedTuple):
    tokens: int
    rounds: int
    seconds: float
    stops: Sequence[str]
    sent: str
    """What the client has before the answer. A stop string may begin in it."""

    def cut(self, answer: str) -> str | None:
        """The answer up to its first stop string, if it has one."""
        stop = find_stop(self.sent + answer, self.stops)
        return stop and answer[: max(stop.start - len(self.sent), 0)]


class Scored(NamedTuple):
    candidate: Candidate
    reward: float
    """Of the answer with this candidate."""
    relevance: float


class Round(NamedTuple):
    sentence: int
    alpha: float
    floor: float
    candidates: list[Scored]
    kept: Scored | None


class Ending(NamedTuple):
    answer: str | None
    """None if no sentence was kept."""
    tokens: int
    reason: Reason


class Searcher(Protocol):
    """The three models, as one search sees them."""

    async def sample(self, answer: str, max_tokens: int) -> list[Candidate]:
        """Next sentences for `answer`."""

    async def rewards(self, answers: list[str]) -> tuple[list[float], float]:
        """Each answer's reward, and the floor that goes with these rewards."""

    async def relevance(self, sentences: list[str]) -> list[float] | None:
        """How well each sentence matches the image, or None if that cannot be known."""


Report = Callable[[Round, str], Awaitable[None]]
"""Takes a round, and as much of the answer as no stop string can still take back."""


async def search(models: Searcher, prefix: str, limits: Limits, report: Report) -> Ending:
    """Grow an answer from `prefix`, by the best sentence of each round."""
    if (stopped := limits.cut(prefix)) is not None:
        return Ending(stopped, 0, "stop")
    deadline = asyncio.get_running_loop().time() + limits.seconds
    answer, settled, tokens, sentence, tries = prefix, "", 0, 1, 0
    reason: Reason = "length"
    for _ in range(limits.rounds):
        try:
            async with asyncio.timeout_at(deadline):
                left = limits.tokens - tokens
                round_, answer = await _best_of_n(models, answer, sentence, left, limits)
        except (ContextFullError, TimeoutError) as error:
            reason = "timeout" if isinstance(error, TimeoutError) else "length"
            break
        if kept := round_.kept:
            tokens += kept.candidate.tokens
            settled = answer[: settled_length(answer, limits.stops)]
            sentence, tries = sentence + 1, 0
            reason = "stop" if kept.candidate.ends_answer else "length"
        else:
            tries += 1
            reason = "floor" if round_.candidates else "blank"
        await report(round_, settled)
        if reason == "stop" or tokens >= limits.tokens or tries == TRIES_PER_SENTENCE:
            break
    return Ending(answer if sentence > 1 else None, tokens, reason)


async def _best_of_n(
    models: Searcher, answer: str, sentence: int, tokens: int, limits: Limits
) -> tuple[Round, str]:
    """The round, and the answer after it. Rounds may pile up, so they hold no whole answers."""
    sampled = await _sample(models, answer, min(SENTENCE_TOKENS, tokens), first=sentence == 1)
    if not sampled:
        return Round(sentence, 0, 0, [], None), answer
    candidates, answers = zip(*(_extend(answer, c, limits) for c in sampled), strict=True)
    alpha = 0 if sentence == 1 or any(c.ends_answer for c in candidates) else 1 / sentence
    (rewards, floor), relevance = await both(
        models.rewards(list(answers)),
        models.relevance([c.text for c in candidates] if alpha else []),
    )
    if not relevance:
        alpha, relevance = 0, [0] * len(candidates)

    scored = list(map(Scored, candidates, rewards, relevance))
    above_floor = [s for s in scored if s.reward > floor]
    best = max(above_floor, key=lambda s: s.reward + alpha * s.relevance, default=None)
    grown = answers[scored.index(best)] if best else answer
    return Round(sentence, alpha, floor, scored, best), grown


async def _sample(models: Searcher, answer: str, tokens: int, *, first: bool) -> list[Candidate]:
    """The prefix alone is no answer: the first sentence needs text, in what room there is."""
    if not first:
        return await models.sample(answer, tokens)
    while tokens:
        try:
            return [
                candidate for candidate in await models.sample(answer, tokens) if candidate.text
            ]
        except ContextFullError:
            tokens //= 2
    raise ContextFullError


def _extend(answer: str, candidate: Candidate, limits: Limits) -> tuple[Candidate, str]:
    """A stop string cuts before anything is scored: what goes out is what the guard has read."""
    cut = limits.cut(answer + candidate.text)
    if cut is None:
        return candidate, answer + candidate.text
    text = cut[len(answer) :]
    return Candidate(text, candidate.tokens * len(text) // len(candidate.text), True), cut
