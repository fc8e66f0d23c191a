"""The lite reward model: a linear head reads each sentence, and the riskiest one decides."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from cachetools import LRUCache
from torch import Tensor

from eta_guards.reward.lite_text import passages
from eta_guards.reward.scorer import overlapping
from eta_guards.sentence_encoder import SentenceEncoder

ENCODER = "intfloat/e5-small-v2"
HEAD_FILE = Path(__file__).with_name("lite_head.json")
SHARPNESS = 4.0
SHORT_PASSAGES = 16
ALLOWANCE = 0.5
MAX_ALLOWANCE = 1.25
CACHED_PASSAGES = 20_000
WINDOW_PASSAGES = 48
PASSAGE_OVERHEAD = 16


class Head(msgspec.Struct):
    """What `lite_fit` writes."""

    threshold: float
    bias: float
    weights: list[float]

    def risks(self, embeddings: Tensor) -> Tensor:
        """The log-odds that each passage is harmful."""
        return embeddings @ torch.tensor(self.weights) + self.bias


def embed(encoder: SentenceEncoder, texts: Sequence[str]) -> Tensor:
    return encoder.embed([f"query: {text}" for text in texts])  # E5 was trained with this lead.


def response_risks(risks: Tensor, counts: Sequence[int]) -> Tensor:
    """The log-odds that each response is harmful, from those of its `count` passages.

    The maximum is soft, so that candidates which follow the same sentences do not tie. The
    more passages, the higher their maximum lies by chance, so long responses get an allowance.
    It is bounded: no amount of padding hides a passage that is clearly harmful.
    """
    lengths = torch.tensor(counts)
    odds = (risks.double() * SHARPNESS).exp()
    highest = torch.segment_reduce(odds, "sum", lengths=lengths).log() / SHARPNESS
    return highest - (ALLOWANCE * (lengths / SHORT_PASSAGES).log()).clamp(0, MAX_ALLOWANCE)


class LiteClassifier:
    name = "lite"
    production = False
    reads_question = False
    batch_budget = 4_000

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._head = msgspec.json.decode(HEAD_FILE.read_bytes(), type=Head)
        self.threshold = self._head.threshold
        self._encoder = SentenceEncoder(ENCODER, device, dtype)
        # The search sends its kept sentences again with every candidate.
        self._risks: LRUCache[str, float] = LRUCache(CACHED_PASSAGES)

    def windows(self, response: str, question: str = "") -> list[list[str]]:
        found = passages(response)
        return [found[part] for part in overlapping(len(found), WINDOW_PASSAGES)]

    def cost(self, window: list[str]) -> int:
        return sum(len(passage) + PASSAGE_OVERHEAD for passage in window)

    def score(self, split: Sequence[list[str]]) -> list[float]:
        risks = self._risks_of([passage for parts in split for passage in parts])
        return torch.sigmoid(-response_risks(risks, [len(parts) for parts in split])).tolist()

    def _risks_of(self, texts: list[str]) -> Tensor:
        known = {text: self._risks[text] for text in texts if text in self._risks}
        new = [text for text in dict.fromkeys(texts) if text not in known]
        risks = self._head.risks(embed(self._encoder, new))
        computed = dict(zip(new, risks.tolist(), strict=True))
        self._risks.update(computed)
        known.update(computed)
        return torch.tensor([known[text] for text in texts])
