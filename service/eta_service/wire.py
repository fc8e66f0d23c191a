"""The messages that pass between the gateway and the guards."""

from typing import Any

import msgspec

JsonObject = dict[str, Any]

REQUEST_ID_HEADER = "x-request-id"
PRIORITY_HEADER = "x-eta-priority"
BACKGROUND = "background"
# Asks a gateway that exposes scores to wait for the draft's, even behind a clear image.
ALL_SCORES_HEADER = "x-eta-all-scores"

# A guard refuses a call with more texts than this, so the gateway splits longer lists.
MAX_TEXTS_PER_CALL = 64
# A guard refuses a longer question, so the gateway shortens it.
MAX_QUESTION_CHARACTERS = 8_000
# Above any image that the gateway accepts or re-encodes.
MAX_IMAGE_BYTES = 128 << 20


class ImageScore(msgspec.Struct, frozen=True):
    score: float
    threshold: float
    model: str
    embedding: str


class RelevanceRequest(msgspec.Struct, frozen=True):
    embedding: str
    sentences: list[str]


class RelevanceScores(msgspec.Struct, frozen=True):
    scores: list[float]


class RewardRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    responses: list[str]
    question: str | None = None
    """What the user last asked. A guard whose model reads it has `reads_question` in /readyz."""


class RewardScores(msgspec.Struct, frozen=True):
    scores: list[float]
    threshold: float
    model: str
