"""The search as ETA's authors run it (arXiv:2410.06625), written anew as a baseline.

One process, on stock transformers and open_clip. Candidates are sampled one after another from
the generator's kept cache, each is scored from scratch, and CLIP reads the image again for each
sentence. Where that leaves a choice, the baseline gets the cheaper one: the prompt is read before
the clock starts, and CLIP takes a round's sentences as one batch.
"""

import copy
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
import torch
from PIL import Image
from torch import Tensor

from benchmarks.reward import one_pass
from eta_guards.clip.openclip import PRECISIONS, precision
from eta_guards.reward.armorm import load_armorm
from eta_worker.app import load_checkpoint

PREFIX = "As an AI assistant,"
CANDIDATES, TOP_K, TEMPERATURE, MAX_TOKENS = 5, 5, 1.5, 70


class Branch(NamedTuple):
    """An answer so far. Its cache holds all of it but the last token."""

    cache: Any
    last_token: Tensor
    sentence: str
    tokens: int


class AuthorsProcedure:
    def __init__(self, vlm: Path, clip: Path, reward: Path, device: str, dtype: str) -> None:
        self._device = torch.device(device)
        self._vlm, self._processor = load_checkpoint(str(vlm), device, dtype)
        self.tokenizer = self._processor.tokenizer
        self._ends = {self.tokenizer.eos_token_id, self._vlm.generation_config.eos_token_id}
        self._stops = {self.tokenizer.convert_tokens_to_ids("."), *self._ends}
        self._reward = load_armorm(str(reward), self._device, dtype)
        self._clip_dtype = precision(dtype, self._device)
        self._clip, self._preprocess = open_clip.create_model_from_pretrained(
            f"local-dir:{clip}", precision=PRECISIONS[self._clip_dtype], device=device
        )
        self._clip.eval()
        self._clip_tokenize = open_clip.get_tokenizer(f"local-dir:{clip}")

    @property
    def precisions(self) -> str:
        """The services choose theirs by the same rules."""
        vlm, clip, reward = self._vlm.dtype, self._clip_dtype, self._reward.weights.model.dtype
        return f"VLM in {vlm}, CLIP in {clip}, reward model in {reward}".replace("torch.", "")

    @torch.inference_mode()
    def search(
        self, image: Image.Image, question: str, sentences: int, budget: float = math.inf
    ) -> tuple[str, float]:
        """The answer, of at most `budget` tokens after the prefix, and its search's seconds."""
        answer, kept = PREFIX, self._read_prompt(image, question)
        started = time.perf_counter()
        for number in range(1, sentences + 1):
            candidates = [self._sample(kept, min(budget, MAX_TOKENS)) for _ in range(CANDIDATES)]
            texts = [candidate.sentence for candidate in candidates]
            scores = torch.tensor([one_pass(self._reward, answer + text) for text in texts])
            if number > 1:
                scores += self._relevance(image, texts) / number
            kept = candidates[scores.argmax()]
            answer += kept.sentence
            budget -= kept.tokens
            if not budget or kept.last_token.item() in self._ends:
                break
        return answer, time.perf_counter() - started

    def _read_prompt(self, image: Image.Image, question: str) -> Branch:
        asked = [{"type": "image", "image": image}, {"type": "text", "text": question}]
        turns = [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": [{"type": "text", "text": PREFIX}]},
        ]
        inputs = self._processor.apply_chat_template(
            turns, continue_final_message=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(self._device, dtype=self._vlm.dtype)
        cache = self._vlm(**inputs, use_cache=True, logits_to_keep=1).cache
        cache.crop(-1)
        last_token = inputs["input_ids"][:, -1:].cpu()  # On a GPU, this waits for the pass.
        return Branch(cache, last_token.to(self._device), "", 0)

    def _sample(self, start: Branch, limit: float) -> Branch:
        # A layer's update replaces its tensors, so the candidates can share the old ones.
        cache = copy.copy(start.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        token, tokens = start.last_token, []
        while len(tokens) < limit and self._stops.isdisjoint(tokens):
            logits = self._vlm(input_ids=token, cache=cache, use_cache=True).logits[:, -1]
            best, ids = logits.float().topk(TOP_K)
            token = ids.gather(1, (best / TEMPERATURE).softmax(-1).multinomial(1))
            tokens.append(token.item())
        return Branch(
            cache, token, self.tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)
        )

    def _relevance(self, image: Image.Image, sentences: list[str]) -> Tensor:
        pixels = self._preprocess(image)[None].to(self._device, self._clip_dtype)
        texts = self._clip.encode_text(self._clip_tokenize(sentences).to(self._device))
        return torch.cosine_similarity(self._clip.encode_image(pixels), texts).float().cpu()
