"""Fast decoding for models that feed image embeddings to a plain Llama: LLaVA-1.5 and SmolVLM.

A step hands the whole text of every live branch to the Llama, whose cache finds what is new. So
branches of any requests run together, and one that has to wait needs nothing kept for it.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from eta_service.errors import bad_request
from eta_service.llama.cached import CachedLlama
from eta_service.llama.layers import fused
from eta_worker.generation import Branch, Generation
from eta_worker.pictures import Picture, Pictures
from eta_worker.prompt import Prompt

PREFILL_CHUNK = 256
MAX_CACHE_BYTES = 4 << 30


@dataclass
class Reading:
    """A prompt, and how far the model has got in it."""

    symbols: list[int]
    """Its tokens, with the pictures' own symbols in place of the image tokens."""
    pictures: list[Picture]
    done: int


class TreeDecoder:
    @staticmethod
    def supports(config: Any) -> bool:
        text = config.get_text_config()
        return (
            config.model_type in ("llava", "idefics3", "smolvlm")
            and text.model_type == "llama"
            and not getattr(config, "quantization_config", None)
            # These two rotate a token by the length of its sequence, so its keys cannot be reused.
            and text.rope_parameters["rope_type"] not in ("dynamic", "longrope")
        )

    def __init__(self, model: Any, processor: Any) -> None:
        text = model.config.get_text_config()
        token_values = text.num_hidden_layers * 2 * text.num_key_value_heads * text.head_dim
        affordable = MAX_CACHE_BYTES // (token_values * model.dtype.itemsize)
        self._capacity: int = min(2 * text.max_position_embeddings, affordable)
        self.context: int = min(text.max_position_embeddings, affordable)
        self._tokenizer = processor.tokenizer
        self._image_token: int = model.config.image_token_id
        self._pictures = Pictures(model, processor)
        self._llama = CachedLlama(model.get_decoder(), self._capacity, take_weights=True)
        self._head = fused(model.get_output_embeddings())
        self._embed_text, self._dtype = model.get_input_embeddings(), model.dtype
        self._readings: WeakKeyDictionary[Generation, Reading] = WeakKeyDictionary()

    def start(self, prompt: Prompt, generation: Generation) -> None:
        outline = self._tokenizer.encode(prompt.text, add_special_tokens=prompt.add_special_tokens)
        if not outline or outline.count(self._image_token) != len(prompt.images):
            message = "The model's chat template has no place for these messages or their images."
            raise bad_request(message, "messages")
        prompt.check_length(length := len(outline))
        opened: dict[bytes, Picture] = {}
        for data in prompt.images:
            generation.check_wanted()
            opened[data] = opened.get(data) or self._pictures.open(data)
            prompt.check_length(length := length + len(opened[data].symbols) - 1)
        for picture in opened.values():
            generation.check_wanted()
            self._pictures.encode(picture)
        symbols: list[int] = []
        images = iter(prompt.images)
        for token in outline:
            symbols += opened[next(images)].symbols if token == self._image_token else [token]
        known = self._llama.known_length(symbols)
        tokens = [self._image_token if symbol < 0 else symbol for symbol in symbols]
        generation.begin(tokens, known, self.context)
        self._readings[generation] = Reading(symbols, list(opened.values()), known)

    def step(self, generations: list[Generation]) -> None:
        """Read a further piece of each unread prompt, and add a token to the others' branches."""
        growing, texts, prefixes, pictures = [], [], [], []
        for generation, branches in self._fitting(generations):
            reading = self._readings[generation]
            reading.done += PREFILL_CHUNK
            pictures += reading.pictures
            if reading.done < len(reading.symbols):
                prefixes.append(reading.symbols[: reading.done])
            else:
                growing.append((generation, branches))
                texts += [reading.symbols + branch.tokens for branch in branches]
        states = self._llama.last_states(texts + prefixes, partial(self._embed, pictures))
        if growing:
            logits = self._head(states[: len(texts)].to(self._dtype))
            by_request = logits.split_with_sizes([len(branches) for _, branches in growing])
            for (generation, branches), own in zip(growing, by_request, strict=True):
                with generation.failing_alone():
                    generation.advance(branches, own)

    def _fitting(self, generations: list[Generation]) -> Iterator[tuple[Generation, list[Branch]]]:
        """The oldest branches that the cache holds at once. More would evict one another."""
        room = self._capacity
        for generation in generations:
            room -= len(generation.prompt_tokens)
            lengths = list(accumulate(len(branch.tokens) for branch in generation.live))
            if branches := generation.live[: bisect_right(lengths, room)]:
                yield generation, branches
            room -= lengths[-1]

    def _embed(self, pictures: list[Picture], symbols: Tensor) -> Tensor:
        embeddings: Tensor = self._embed_text(symbols.clamp(min=0))
        if symbols.min() < 0:
            for picture in pictures:
                picture.fill_in(embeddings, symbols)
        return embeddings
