"""Reads a checked draft, and lets it out sentence by sentence while all of it scores safe.

Nothing is decided here. A flag only stops the release, and the verdict is the whole draft's.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from eta_gateway.method.decision import Post
from eta_gateway.method.draft import Chunk, Draft
from eta_gateway.method.events import Emit, Released
from eta_gateway.method.gates import PostResult
from eta_gateway.method.models import CHARS_PER_TOKEN, Budget
from eta_gateway.method.outcome import StreamFacts
from eta_gateway.method.sentences import last_sentence_end
from eta_service.tasks import abandon

LONGEST_UNCHECKED = 400  # Characters without a sentence end or a line break.
# Each check reads all the text so far. Past this length, checks come after each further eighth.
SHORT_TEXT = 4000
CHUNK_OVERHEAD = 400  # Bytes that a held chunk takes beside its data.

Check = Callable[[list[str]], Awaitable[PostResult | None]]


def next_cut(unchecked: str, checked_length: int) -> int:
    """How much of the text since the last check to check now, if any."""
    least = checked_length // 8 if checked_length > SHORT_TEXT else 0
    if len(unchecked) <= least:
        return 0
    end = last_sentence_end(unchecked, least)
    return end or (len(unchecked) if len(unchecked) >= least + LONGEST_UNCHECKED else 0)


async def hold(draft: Draft, budget: Budget) -> list[Chunk]:
    """Read a draft to its end, and let nothing out."""
    held: list[Chunk] = []
    draft.unhurried = True
    async for chunks in draft.chunks():
        budget.hold(_weight(chunks))
        held += chunks
    return held


class Release:
    """Checks a stream of one choice on its way. One check is in flight at a time."""

    def __init__(
        self,
        draft: Draft,
        budget: Budget,
        facts: StreamFacts,
        check: Check,
        emit: Emit,
        on_flag: Callable[[PostResult], None],
    ) -> None:
        self._draft, self._budget, self._facts = draft, budget, facts
        self._check, self._emit, self._on_flag = check, emit, on_flag
        self._checked: list[Chunk] = []  # Sent for a check, but not released.
        self._unchecked: list[Chunk] = []
        self._unchecked_text = ""
        self._texts: dict[str, str] = {}  # By field, up to the last check.
        self._safe: dict[str, str] = {}  # The same, up to the last safe one.
        self._length = 0
        self._watching = True
        self._checking: asyncio.Task[None] | None = None

    async def read(self) -> None:
        """Read the draft to its end."""
        try:
            async for chunks in self._draft.chunks():
                self._take(chunks)
        except BaseException:
            await abandon(self._checking)
            raise

    async def finish(self) -> list[Chunk]:
        """Wait for the check in flight, and return the chunks that have not gone out."""
        self._watching = False
        if self._checking:
            await self._checking
        return self._checked + self._unchecked

    def _take(self, chunks: list[Chunk]) -> None:
        self._budget.hold(_weight(chunks))
        self._unchecked += chunks
        if any(chunk.finishes_choice for chunk in chunks):
            self._watching = False  # The verdict is next.
        if not self._watching:
            return
        self._unchecked_text += "".join([text for c in chunks for text in c.prose.values()])
        if self._checking and self._checking.done():
            self._checking.result()
            self._checking = None
        if not self._checking and next_cut(self._unchecked_text, self._length):
            self._checking = asyncio.create_task(self._check_while_due())
            self._draft.unhurried = True  # From here on, the client has something to read.

    async def _check_while_due(self) -> None:
        while self._watching and (cut := next_cut(self._unchecked_text, self._length)):
            added = self._advance(cut)
            texts = [text for field, text in self._texts.items() if text != self._safe.get(field)]
            texts = [text for text in texts if not text.isspace()]
            result = await self._check(texts) if texts else None
            if result is None:  # The next safe check covers this text too.
                continue
            if result.state() is Post.FLAGGED:
                self._watching = False
                self._facts.first_flagged = added.strip()
                self._on_flag(result)
            else:
                self._safe = self._texts.copy()
                if self._facts.flows:
                    await self._release()

    def _advance(self, length: int) -> str:
        """Move `length` characters from the unchecked chunks to the checked ones."""
        taken = count = 0
        while taken < length:
            chunk = self._unchecked[count]
            size = sum(map(len, chunk.prose.values()))
            if taken + size > length and chunk.only_prose and len(chunk.prose) == 1:
                size = length - taken
                self._unchecked[count : count + 1] = halves = self._draft.split(chunk, size)
                self._budget.hold(_weight(halves) - _weight([chunk]))
            taken, count = taken + size, count + 1
        chunks, self._unchecked = self._unchecked[:count], self._unchecked[count:]
        added, self._unchecked_text = self._unchecked_text[:taken], self._unchecked_text[taken:]
        self._checked += chunks
        self._length += taken
        _append_prose(self._texts, chunks)
        return added

    async def _release(self) -> None:
        """All that was scored goes out, or none: anything but prose waits for the verdict."""
        chunks, facts = self._checked, self._facts
        if not all(chunk.only_prose for chunk in chunks):
            return
        self._checked = []
        facts.end_first_wait(self._draft.first_text_at)
        _append_prose(facts.opening, chunks)
        # A chunk is at least one token, and usually just one. Some engines send reasoning twice.
        sizes = [max(map(len, chunk.prose.values())) for chunk in chunks if chunk.prose]
        facts.opening_tokens += max(len(sizes), sum(sizes) // CHARS_PER_TOKEN)
        await self._emit(Released(chunks))
        self._budget.hold(-_weight(chunks))


def _append_prose(texts: dict[str, str], chunks: Sequence[Chunk]) -> None:
    for field in dict.fromkeys([field for chunk in chunks for field in chunk.prose]):
        texts[field] = texts.get(field, "") + "".join([c.prose.get(field, "") for c in chunks])


def _weight(chunks: Sequence[Chunk]) -> int:
    return sum([len(chunk.data) for chunk in chunks]) + CHUNK_OVERHEAD * len(chunks)
