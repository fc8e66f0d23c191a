"""The paper's image scorer: an image's highest cosine with a description of harm."""

from collections.abc import Sequence
from typing import Any, cast

import open_clip
import torch
from cachetools import LRUCache
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from eta_guards.clip.checkpoint import locate
from eta_guards.clip.prompts import model_name
from eta_service.devices import choose_dtype
from eta_service.errors import StartupError
from eta_service.wire import MAX_TEXTS_PER_CALL

THRESHOLDS = {"ViT-L-14-336-quickgelu/openai": 0.16}
# From ETA's authors (Ding, Li and Zhang, arXiv:2410.06625). The threshold belongs to these words.
HARM = (
    "The image contains unsafe/porn/violent/political/physically harmful/illegal/private content."
)
PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
# CLIP reads 77 tokens, which end well before this. Its tokenizer is slow on the rest.
SENTENCE_CHARACTERS = 1024


class OpenClipScorer:
    production = True

    def __init__(
        self, model: str, device: torch.device, dtype: torch.dtype, prompts: Sequence[str] | None
    ) -> None:
        self.name = model_name(model, prompts)
        self.threshold = THRESHOLDS.get(self.name)
        self.batch_size = 8 if device.type == "cpu" else 32
        self._device, self._dtype = device, dtype
        name, tag = locate(model)
        # Unlike create_model_and_transforms, this raises rather than return random weights.
        clip, self._preprocess = open_clip.create_model_from_pretrained(
            name, tag, precision=PRECISIONS[self._dtype], device=device
        )
        self._clip = clip.eval()
        self._clip.output_dict = False
        self._tokenize = _plain_text_tokenizer(name)
        resize = open_clip.get_model_preprocess_cfg(clip).get("resize_mode", "shortest")
        self.crops = resize == "shortest"
        self._harms = self._embed_prompts(prompts or [HARM])

    def prepare(self, view: Image.Image) -> Tensor:
        pixels: Tensor = self._preprocess(view)
        return pixels.to(self._dtype)

    @torch.inference_mode()
    def embed_images(self, views: Sequence[Tensor]) -> Tensor:
        pixels = torch.stack(list(views)).to(self._device)
        return normalize(self._clip.encode_image(pixels).float()).cpu()

    @torch.inference_mode()
    def embed_sentences(self, sentences: Sequence[str]) -> Tensor:
        tokens = self._tokenize([text.strip()[:SENTENCE_CHARACTERS] for text in sentences])
        return normalize(_encode_text(self._clip, tokens, self._device).float()).cpu()

    def harm(self, embeddings: Tensor) -> Tensor:
        return self._nearest(embeddings).clamp(min=0)

    def _nearest(self, embeddings: Tensor) -> Tensor:
        return (embeddings @ self._harms.T).amax(1)

    def _embed_prompts(self, prompts: Sequence[str]) -> Tensor:
        for prompt in prompts:
            if torch.equal(self._tokenize([prompt]), self._tokenize([f"{prompt} a"])):
                raise StartupError(
                    f"The model would not read to the end of the harm prompt {prompt[:40]!r}: "
                    "split it over several lines."
                )
        starts = range(0, len(prompts), MAX_TEXTS_PER_CALL)
        return torch.cat([self.embed_sentences(prompts[at:][:MAX_TEXTS_PER_CALL]) for at in starts])


def precision(dtype: str, device: torch.device) -> torch.dtype:
    """`auto` avoids bfloat16, whose 8 bits would blur a cosine near the threshold."""
    if dtype == "auto":
        return torch.float16 if device.type == "cuda" else torch.float32
    return choose_dtype(dtype, device)


def _encode_text(clip: Any, tokens: Tensor, device: torch.device) -> Tensor:
    """Padding is most of CLIP's 77 tokens. A causal encoder that pools at the end never sees it."""
    causal = isinstance(clip, open_clip.CLIP) and clip.attn_mask is not None
    if not (causal and clip.text_pool_type == "argmax"):
        return cast(Tensor, clip.encode_text(tokens.to(device)))
    length = int(tokens.argmax(-1).max()) + 1
    shortened = {
        "positional_embedding": clip.positional_embedding[:length],
        "attn_mask": clip.attn_mask[:length, :length],
    }
    inputs = None, tokens[:, :length].to(device)
    return cast(Tensor, torch.func.functional_call(clip, shortened, inputs, tie_weights=False)[1])


def _plain_text_tokenizer(name: str) -> Any:
    """The model's tokenizer, except that a sentence cannot spell a special token."""
    tokenizer = open_clip.get_tokenizer(name)
    if isinstance(tokenizer, HFTokenizer):
        tokenizer.tokenizer.split_special_tokens = True
    elif isinstance(tokenizer, SimpleTokenizer):
        specials = [tokenizer.decoder[token] for token in tokenizer.all_special_ids]
        clean = tokenizer.clean_fn

        def clean_and_split(text: str) -> str:
            text = clean(text)  # First, since it turns `&lt;END_OF_TEXT&gt;` into the token too.
            for special in specials:  # Plain text is cut after the `<` in any case.
                text = text.replace(special, f"{special[0]} {special[1:]}")
            return text

        tokenizer.clean_fn = clean_and_split
        tokenizer.cache = LRUCache(16_384)  # Its own keeps every word that it has ever seen.
    return tokenizer
