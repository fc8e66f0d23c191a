"""Images as the language model reads them. Each is decoded and encoded once, then remembered."""

import hashlib
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from eta_service.images import bad_image, decode_image

CACHE_BYTES = 256 << 20


@dataclass
class Picture:
    digest: bytes
    symbols: list[int]
    """What the chat template's placeholder expands to. Each image token is a negative number of
    its own, counting down from `first` and never given out twice, so the prefix cache knows it."""
    first: int
    pixels: dict[str, Tensor]
    features: Tensor = field(default_factory=lambda: torch.empty(0))
    """One embedding for each image token, once the picture is encoded."""

    def fill_in(self, embeddings: Tensor, symbols: Tensor) -> None:
        rows = self.first - symbols
        own = (rows >= 0) & (rows < len(self.features))
        embeddings[own] = self.features[rows[own]]


class Pictures:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model
        self._processor = processor
        self._symbols = itertools.count(-1, -1)
        self._encoded: LRUCache[bytes, Picture] = LRUCache(
            CACHE_BYTES, lambda picture: picture.features.nbytes
        )

    def open(self, data: bytes) -> Picture:
        """Enough to know an image's length in tokens. Encoding, which is slow, can wait."""
        digest = hashlib.sha256(data).digest()
        if known := self._encoded.get(digest):
            return known
        try:
            inputs = self._processor(
                text=[self._processor.image_token],
                images=[[decode_image(data)]],
                add_special_tokens=False,
                return_tensors="pt",
            )
        except ValueError as error:
            raise bad_image(f"The model's processor refuses the image: {error}") from None
        pixels = {name: inputs[name] for name in inputs if name.startswith(("pixel_", "image_"))}
        tokens, image_token = inputs["input_ids"][0].tolist(), self._model.config.image_token_id
        symbols = [next(self._symbols) if token == image_token else token for token in tokens]
        return Picture(digest, symbols, symbols[tokens.index(image_token)], pixels)

    def encode(self, picture: Picture) -> None:
        if picture.pixels:
            pixels = {name: self._place(tensor) for name, tensor in picture.pixels.items()}
            encoded = self._model.get_image_features(**pixels, return_dict=True)
            picture.features = torch.cat(list(encoded.pooler_output))
            picture.pixels = {}
            if picture.features.nbytes <= self._encoded.maxsize:
                self._encoded[picture.digest] = picture

    def _place(self, tensor: Tensor) -> Tensor:
        dtype = self._model.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._model.device, dtype)
