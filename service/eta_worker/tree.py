"""Fast decoding for models that feed image embeddings to a plain Llama: LLaVA-1.5 and SmolVLM."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from eta_service.errors import bad_request
from eta_worker.completion import Completion
from eta_worker.llama import Llama, Slots
from eta_worker.pictures import Picture, Pictures
from eta_worker.prefixes import Branch, Entry, PrefixCache, Symbols
from eta_worker.prompt import Prompt

PREFILL_CHUNK = 256
MAX_CACHE_BYTES = 2 << 30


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

    def __init__(self, model: Any, processor: Any, context: int) -> None:
        self._tokenizer = processor.tokenizer
        self._image_token: int = model.config.image_token_id
        self._device = model.device
        self._pictures = Pictures(model, processor)
        self._llama = Llama(model)
        layers, _, heads, _, width = self._llama.no_states.shape
        token_bytes = layers * 2 * heads * width * model.dtype.itemsize
        self._prefixes = PrefixCache(min(2 * context * token_bytes, MAX_CACHE_BYTES))

    def run(self, prompt: Prompt, completion: Completion) -> None:
        tokens, symbols, pictures = self._tokenize(prompt, completion)
        known = self._prefixes.longest(symbols[:-1])  # The last token has to run, for its logits.
        slots = Slots(self._llama.no_states if known is None else known)
        completion.begin(tokens, slots.used, prompt.context)
        hidden = self._prefill(symbols, pictures, slots, completion)
        paths = self._decode(hidden, slots, completion)
        branches = [
            Branch(
                np.append(symbols, np.array(choice.tokens[:-1], np.int64)),
                torch.tensor([*range(len(symbols)), *path], device=self._device),
            )
            for choice, path in zip(completion.choices, paths, strict=True)
        ]
        self._prefixes.add(symbols, Entry(slots.states.clone(), branches))

    def _tokenize(
        self, prompt: Prompt, completion: Completion
    ) -> tuple[list[int], Symbols, list[Picture]]:
        outline = self._tokenizer.encode(prompt.text, add_special_tokens=prompt.add_special_tokens)
        if not outline or outline.count(self._image_token) != len(prompt.images):
            message = "The model's chat template has no place for these messages or their images."
            raise bad_request(message, "messages")
        prompt.check_length(length := len(outline))
        opened: dict[bytes, Picture] = {}
        for data in prompt.images:
            completion.check_wanted()
            opened[data] = opened.get(data) or self._pictures.open(data)
            prompt.check_length(length := length + len(opened[data].tokens) - 1)
        pictures = [opened[data] for data in prompt.images]
        tokens, symbols, upcoming = [], [], iter(pictures)
        for token in outline:
            if token == self._image_token:
                picture = next(upcoming)
                tokens += picture.tokens
                symbols += [picture.symbol if each == token else each for each in picture.tokens]
            else:
                tokens.append(token)
                symbols.append(token)
        return tokens, np.array(symbols, np.int64), pictures

    def _prefill(
        self, symbols: Symbols, pictures: list[Picture], slots: Slots, completion: Completion
    ) -> Tensor:
        """Run the part of the prompt that `slots` lacks, and return its last hidden state."""
        missing = torch.tensor(symbols[slots.used :], device=self._device)
        embeddings = self._llama.embed(missing.clamp(min=0))
        if wanted := int((missing < 0).sum()):
            features = []
            for picture in pictures:
                completion.check_wanted()
                features.append(self._pictures.features(picture))
            embeddings[missing < 0] = torch.cat(features)[-wanted:]
        slots.reserve(len(missing))
        for chunk in torch.split(embeddings, PREFILL_CHUNK):
            completion.check_wanted()
            every = torch.arange(slots.used + len(chunk), device=self._device)
            positions = every[slots.used :]
            hidden = self._llama.forward(chunk, positions, every <= positions[:, None], slots)
        return hidden[-1:]

    def _decode(self, hidden: Tensor, slots: Slots, completion: Completion) -> list[list[int]]:
        """Grow the tree by a level a step. Return the slots that each choice went through."""
        position = slots.used
        visible = torch.ones(1, slots.used, dtype=torch.bool, device=self._device)
        leaf_of = dict.fromkeys(range(len(completion.choices)), 0)
        paths: list[list[int]] = [[] for _ in completion.choices]
        while True:
            rows = [leaf_of[choice.index] for choice in completion.live]
            completion.advance(self._llama.logits(hidden)[rows])
            if not completion.live:
                return paths
            # Choices that agree so far share a leaf, and finished ones have none.
            leaves: dict[tuple[int, int], int] = {}
            for choice in completion.live:
                edge = leaf_of[choice.index], choice.tokens[-1]
                leaf_of[choice.index] = leaf = leaves.setdefault(edge, len(leaves))
                paths[choice.index].append(slots.used + leaf)
            parents, tokens = torch.tensor(list(leaves), device=self._device).T
            itself = torch.eye(len(leaves), dtype=torch.bool, device=self._device)
            visible = torch.cat([visible[parents], itself], dim=1)
            positions = torch.full_like(tokens, position)
            hidden = self._llama.forward(self._llama.embed(tokens), positions, visible, slots)
            position += 1
