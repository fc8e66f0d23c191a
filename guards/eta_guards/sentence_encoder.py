"""Sentence embeddings for the lite reward model."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

BATCH_TOKENS = 1024


def like_lengths(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Batches of row numbers. Rows of like length share one, so that little of it is padding."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        longest = lengths[waiting[-1]]
        rows = [waiting.pop()]
        while (
            waiting
            and (len(rows) + 1) * longest <= budget
            and lengths[waiting[-1]] * 1.5 >= longest
        ):
            rows.append(waiting.pop())
        yield rows


class SentenceEncoder:
    """The mean of a text's hidden states, after each of `layers`. It reads 512 tokens a text."""

    def __init__(
        self, model: str, layers: Sequence[int], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model, split_special_tokens=True)
        self._model = AutoModel.from_pretrained(model, dtype=dtype).to(device)
        self._layers = layers

    @torch.inference_mode()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """A row for each text, in float32, on the CPU. Each layer's part has unit length."""
        embeddings = torch.empty(len(texts), len(self._layers) * self._model.config.hidden_size)
        tokens = self._tokenizer(list(texts), truncation=True)["input_ids"] if texts else []
        for rows in like_lengths(list(map(len, tokens)), BATCH_TOKENS):
            embeddings[rows] = self._pool([tokens[row] for row in rows])
        return embeddings

    def _pool(self, tokens: list[list[int]]) -> Tensor:
        batch = self._tokenizer.pad({"input_ids": tokens}, return_tensors="pt")
        batch = batch.to(self._model.device)
        states = self._model(**batch, output_hidden_states=True).hidden_states
        mask = batch["attention_mask"].unsqueeze(-1)
        means = [normalize((states[layer].float() * mask).sum(1)) for layer in self._layers]
        return torch.cat(means, dim=1).cpu()
