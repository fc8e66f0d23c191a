"""The encoder's row for each passage, kept on disk between runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from rich.progress import track
from torch import Tensor

from eta_guards.reward import lite
from eta_guards.reward.lite_text import passages
from eta_guards.sentence_encoder import SentenceEncoder
from eta_service.devices import choose_device, choose_dtype

CACHE = Path("results/fitting")
BATCH = 256

Embeddings = dict[str, Tensor]


def embed_passages(texts: Iterable[str], cache: Path) -> Embeddings:
    file = cache / "embeddings.pt"
    known: Embeddings = dict(zip(*torch.load(file), strict=True)) if file.exists() else {}
    if new := sorted({part for text in texts for part in passages(text)} - known.keys(), key=len):
        device = choose_device("auto")
        encoder = SentenceEncoder(lite.ENCODER, lite.LAYERS, device, choose_dtype("auto", device))
        for start in track(range(0, len(new), BATCH), "Embedding"):
            batch = new[start : start + BATCH]
            known.update(zip(batch, lite.embed(encoder, batch).half(), strict=True))
        cache.mkdir(parents=True, exist_ok=True)
        torch.save((list(known), torch.stack(list(known.values()))), file)
    return known


def pack(windows: Sequence[list[str]], embeddings: Embeddings) -> tuple[Tensor, Tensor]:
    """The rows of all the windows, and how many each has."""
    rows = torch.stack([embeddings[passage] for window in windows for passage in window])
    return rows.float(), torch.tensor(list(map(len, windows)))
