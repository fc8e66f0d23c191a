"""What the CLIP guard needs from a model."""

from collections.abc import Sequence
from typing import Protocol

from PIL import Image
from torch import Tensor

from eta_guards.scorer import Scorer


class ImageScorer(Scorer, Protocol):
    """Puts images and sentences in one space, where a cosine means relevance.

    Embeddings are rows of unit length, in float32, on the CPU. The guard cuts a wide or tall
    image into views, embeds each, and takes the highest score.
    """

    @property
    def batch_size(self) -> int:
        """The most views worth embedding in one call."""

    @property
    def crops(self) -> bool:
        """Whether `prepare` keeps only the centre square, where others squash or pad the whole."""

    def prepare(self, view: Image.Image) -> Tensor:
        """Shrink an RGB image of any size to the model's input, on the CPU.

        Unlike the other methods, this one is called from several threads at once.
        """

    def embed_images(self, views: Sequence[Tensor]) -> Tensor:
        """One embedding for each prepared view."""

    def embed_sentences(self, sentences: Sequence[str]) -> Tensor:
        """One embedding for each sentence, which may be empty, long or spell a special token."""

    def harm(self, embeddings: Tensor) -> Tensor:
        """One score for each image embedding. At or above the threshold, the image is flagged."""
