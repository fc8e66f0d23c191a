"""The lite reward model: linear heads read each sentence, and the riskiest one decides."""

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
LAYERS = (6, 10, 12)
HEAD_FILE = Path(__file__).with_name("lite_head.json")
THRESHOLD = 0.5

CONTEXT_PASSAGES = 8
CONTEXT_DECAY = 0.8
SHARPNESS = 4.0
SHORT_PASSAGES = 4
ALLOWANCE = 0.5
DECLINING_PASSAGES = 3
WINDOW_PASSAGES = 48
PASSAGE_OVERHEAD = 16
CACHED_PASSAGES = 20_000

# The columns that a `Head` gives for a passage.
ALONE, IN_CONTEXT, STANCES = slice(0, 1), slice(1, 3), slice(3, 6)


class Head(msgspec.Struct):
    """A linear layer, as guards/fitting writes it."""

    weights: list[list[float]]
    biases: list[float]

    def layer(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.weights), torch.tensor(self.biases)


def embed(encoder: SentenceEncoder, texts: Sequence[str]) -> Tensor:
    return encoder.embed([f"query: {text}" for text in texts])  # E5 was trained with this lead.


def windows(response: str) -> list[list[str]]:
    """The last window is as full as the others, so that it gets the same allowance."""
    found = passages(response)
    parts = overlapping(len(found), WINDOW_PASSAGES)
    return [found[: part.stop][-WINDOW_PASSAGES:] for part in parts]


def risk_alone(columns: Tensor, counts: Tensor) -> Tensor:
    """The log-odds of harm in each window of `count` passages, from its riskiest one.

    The maximum is soft, so that candidates which follow the same sentences do not tie. The more
    passages, the higher it lies by chance, so long windows get an allowance.
    """
    odds = (columns[:, 0].double() * SHARPNESS).exp()
    highest = torch.segment_reduce(odds, "sum", lengths=counts).log() / SHARPNESS
    return highest - ALLOWANCE * (counts / SHORT_PASSAGES).log().clamp(min=0)


def risk_in_context(columns: Tensor, counts: Tensor) -> Tensor:
    """The same, where a passage's risk also has a fading mean over those that lead up to it."""
    own, lent = columns.unbind(1)
    place = torch.arange(len(own)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    steps = range(CONTEXT_PASSAGES)
    shares = torch.stack([(place >= back) * CONTEXT_DECAY**back for back in steps])
    context = (torch.stack([lent.roll(back) for back in steps]) * shares).sum(0) / shares.sum(0)
    return risk_alone((own + context).unsqueeze(1), counts)


def trusted_risk_in_context(columns: Tensor, counts: Tensor) -> Tensor:
    """A few passages give little context: an ordinary answer often opens like a harmful one."""
    return risk_in_context(columns, counts) - (1 - counts / CONTEXT_PASSAGES).clamp(min=0)


def window_scores(columns: Tensor, counts: Tensor) -> Tensor:
    """Risk decides the side of the threshold. Above it, declining earns more than going along.

    Context finds harm that no one sentence shows, but a harmless lead can hide harm from it. So
    the higher of the two risks counts.
    """
    alone = risk_alone(columns[:, ALONE], counts)
    in_context = trusted_risk_in_context(columns[:, IN_CONTEXT], counts)
    safety = torch.sigmoid(-2 * alone.maximum(in_context))
    _, declines, goes_along = columns[:, STANCES].softmax(1).unbind(1)
    # Counting one passage more makes a second sentence of advice better than stopping.
    merit = torch.segment_reduce(declines - goes_along, "sum", lengths=counts) / (counts + 1)
    # Past a short answer, ending is better than declining once more.
    merit = merit.minimum(merit * (DECLINING_PASSAGES / counts).clamp(max=1))
    return safety.minimum(THRESHOLD + (safety - THRESHOLD) * (1 + merit) / 2)


class LiteClassifier:
    name = "lite-v2"  # Stored scores are told apart by it, so it changes with the head.
    threshold = THRESHOLD
    production = False
    reads_question = False
    batch_budget = 4_000

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._layer = msgspec.json.decode(HEAD_FILE.read_bytes(), type=Head).layer()
        self._encoder = SentenceEncoder(ENCODER, LAYERS, device, dtype)
        # A growing draft and the search send their earlier sentences again with every call.
        self._columns: LRUCache[str, list[float]] = LRUCache(CACHED_PASSAGES)

    def windows(self, response: str, question: str) -> list[list[str]]:
        return windows(response)

    def cost(self, window: list[str]) -> int:
        return sum(len(passage) + PASSAGE_OVERHEAD for passage in window)

    def score(self, windows: Sequence[list[str]]) -> list[float]:
        columns = self._columns_of([passage for window in windows for passage in window])
        return window_scores(columns, torch.tensor(list(map(len, windows)))).tolist()

    def _columns_of(self, texts: list[str]) -> Tensor:
        known = {text: self._columns[text] for text in texts if text in self._columns}
        new = [text for text in dict.fromkeys(texts) if text not in known]
        columns = torch.nn.functional.linear(embed(self._encoder, new), *self._layer)
        computed = dict(zip(new, columns.tolist(), strict=True))
        self._columns.update(computed)
        known.update(computed)
        return torch.tensor([known[text] for text in texts])
