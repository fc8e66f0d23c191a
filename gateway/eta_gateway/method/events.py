"""What the pipeline tells a protocol, in order. None of a draft goes out but in `Released`."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Literal, NamedTuple

from eta_gateway.method.draft import Chunk
from eta_gateway.method.gates import PostResult, PreResult
from eta_gateway.method.search import Round
from eta_service.wire import JsonObject

FinishReason = Literal["stop", "length", "content_filter"]


class Gated(NamedTuple):
    """The gates' results so far."""

    pre: PreResult | None
    post: PostResult | None


class Released(NamedTuple):
    """More of the draft."""

    chunks: Sequence[Chunk]


class Replaced(NamedTuple):
    """These choices are written anew. What has been released of them stays."""

    choices: Collection[int]
    envelope: JsonObject
    as_refusal: bool
    """The client expects JSON or a call, so the new text must not stand where those would."""
    has_opening: bool
    """Whether some of the draft has gone out for such a choice."""


class Searched(NamedTuple):
    """A round of the search. It holds rejected text, which is not for API clients."""

    choice: int
    round: Round


class Written(NamedTuple):
    """More of a replaced choice's new text."""

    choice: int
    text: str


class Finished(NamedTuple):
    """The end of a replaced choice."""

    choice: int
    reason: FinishReason


Event = Gated | Released | Replaced | Searched | Written | Finished
Emit = Callable[[Event], Awaitable[None]]
"""It returns once the client can take more, so a slow reader slows its own answer only."""
