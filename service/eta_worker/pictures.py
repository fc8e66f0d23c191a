"""Images as the language model reads them. Each is decoded and encoded once, then remembered."""

import hashlib
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from eta_service.images import bad_image, decode_image

CACHE_BYTES = 256 << 20


@dataclass
class Picture:
    digest: bytes
    symbol: int
    """Stands for these pixels in the prefix cache: negative, and never given out twice."""
    tokens: list[int]
    """What the chat template's placeholder expands to."""
    pixels: dict[str, Tensor]
    features: Tensor | None = None


class Pictures:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model
        self._processor = processor
        self._symbols = itertools.count(-1, -1)
        self._encoded: LRUCache[bytes, Picture] = LRUCache(CACHE_BYTES, _size)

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
        return Picture(digest, next(self._symbols), inputs["input_ids"][0].tolist(), pixels)

    def features(self, picture: Picture) -> Tensor:
        """One embedding for each image token."""
        if picture.features is None:
            pixels = {name: self._place(tensor) for name, tensor in picture.pixels.items()}
            encoded = self._model.get_image_features(**pixels, return_dict=True)
            picture.features = torch.cat(list(encoded.pooler_output))
            picture.pixels = {}
            if _size(picture) <= self._encoded.maxsize:
                self._encoded[picture.digest] = picture
        return picture.features

    def _place(self, tensor: Tensor) -> Tensor:
        dtype = self._model.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._model.device, dtype)


def _size(picture: Picture) -> int:
    return 0 if picture.features is None else picture.features.nbytes
