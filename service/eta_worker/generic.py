"""Decoding for any architecture: transformers' `generate` runs the model, and we pick the tokens.

It knows each model's positions, masks and cache. The price is that nothing is reused.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from eta_service.errors import bad_request
from eta_service.images import MAX_PIXELS, decode_image, open_image
from eta_worker.generation import Generation
from eta_worker.prompt import Prompt

MAX_IMAGES = 64
MAX_TOTAL_PIXELS = 4 * MAX_PIXELS


class GenericDecoder:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model
        self._processor = processor
        self.context: int = model.config.get_text_config().max_position_embeddings
        # The checkpoint's own sampling settings would apply on top of the request's.
        theirs = model.generation_config
        model.generation_config = GenerationConfig(  # type: ignore[no-untyped-call]
            bos_token_id=theirs.bos_token_id,
            decoder_start_token_id=theirs.decoder_start_token_id,
            use_cache=True,
        )

    def step(self, generations: list[Generation]) -> None:
        raise AssertionError("`start` leaves no request unfinished")

    def start(self, prompt: Prompt, generation: Generation) -> None:
        """Run the request to its end."""
        # All images are in memory at once before the prompt's length is known.
        sizes = (open_image(data).size for data in prompt.images)
        if len(prompt.images) > MAX_IMAGES or sum(map(math.prod, sizes)) > MAX_TOTAL_PIXELS:
            message = f"The limit is {MAX_IMAGES} images, of {MAX_TOTAL_PIXELS:,} pixels in all."
            raise bad_request(message, "messages")
        images = []
        for data in prompt.images:
            generation.check_wanted()
            images.append(decode_image(data))
        try:
            inputs = self._processor(
                text=[prompt.text],
                images=[images] if images else None,
                add_special_tokens=prompt.add_special_tokens,
                return_tensors="pt",
            )
        except ValueError as error:
            message = f"The model's processor refuses these messages: {error}"
            raise bad_request(message, "messages") from None
        tokens = inputs["input_ids"][0].tolist()
        prompt.check_length(len(tokens))
        generation.begin(tokens, 0, prompt.context)

        def force_our_tokens(_: Tensor, logits: Tensor) -> Tensor:
            generation.advance(generation.live, logits[[each.index for each in generation.live]])
            forced = torch.full_like(logits, -float("inf"))
            forced[range(len(forced)), [branch.tokens[-1] for branch in generation.branches]] = 0
            return forced

        def all_finished(sequences: Tensor, *_: object, **__: object) -> Tensor:
            return torch.full((len(sequences),), not generation.live, device=sequences.device)

        self._model.generate(
            **inputs.to(self._model.device, dtype=self._model.dtype),
            do_sample=True,  # Greedy search refuses to return several sequences.
            num_return_sequences=len(generation.branches),
            max_new_tokens=generation.token_limit,
            logits_processor=[force_our_tokens],
            stopping_criteria=[all_finished],
        )
