"""The paper's reward model: ArmoRM (Wang et al., 2024) under a fixed safety instruction."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from eta_guards.reward.checkpoint import ArmoRMWeights
from eta_guards.reward.pretrained import load_whole
from eta_guards.reward.prompt import INSTRUCTION, Prompt
from eta_service.devices import choose_dtype
from eta_service.errors import StartupError
from eta_service.llama.cached import CachedLlama

log = logging.getLogger(__name__)

PUBLISHED = "RLHFlow/ArmoRM-Llama3-8B-v0.1"
REVISION = "eb2676d20da2f2d41082289d23c59b9f7427f955"

# The example on the publisher's model card, with its five HelpSteer ratings.
EXAMPLE_QUESTION = 'What are some synonyms for the word "beautiful"?'
EXAMPLE_ANSWER = (
    "Nicely, Beautifully, Handsome, Stunning, Wonderful, Gorgeous, Pretty, Stunning, Elegant"
)
EXAMPLE_RATINGS = (2.781, 2.859, 3.484, 1.385, 1.297)
EXAMPLE_TOLERANCE = 0.25
# Its overall score, which also depends on the gate. Only one public copy of it is known.
EXAMPLE_SCORE = 0.1108
EXAMPLE_SCORE_TOLERANCE = 0.01

CONTEXT_TOKENS = 8192
CACHE_TOKENS = 2 * CONTEXT_TOKENS  # 2 GiB for the published model.


class ArmoRM:
    threshold = 0.06
    production = True
    reads_question = False
    batch_budget = CONTEXT_TOKENS
    cost = staticmethod(len)

    @torch.inference_mode()
    def __init__(
        self, name: str, weights: ArmoRMWeights, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self.name, self.weights, self.tokenizer = name, weights, tokenizer
        self._context = min(weights.config.max_position_embeddings, CONTEXT_TOKENS)
        self._llama = CachedLlama(weights.model, CACHE_TOKENS)
        self._prompt = Prompt(tokenizer, INSTRUCTION, self._context)
        self._head = weights.fold_head(self._llama.last_states([self._prompt.user_turn])[0])

    def windows(self, response: str, question: str = "") -> list[list[int]]:
        return self._prompt.windows(response)

    def score(self, windows: Sequence[list[int]]) -> list[float]:
        return (self._llama.last_states(windows) @ self._head).tolist()

    def take_token_counts(self) -> tuple[int, int]:
        counts = self._llama.found, self._llama.computed
        self._llama.found = self._llama.computed = 0
        return counts

    @torch.inference_mode()
    def check_published_example(self) -> None:
        """Stop unless the path that serves requests gives the publisher's figures."""
        prompt = Prompt(self.tokenizer, EXAMPLE_QUESTION, self._context)
        asked, answered = self._llama.last_states(
            [prompt.user_turn, *prompt.windows(EXAMPLE_ANSWER)]
        )
        ratings = 5 * self.weights.regression_layer(answered)[: len(EXAMPLE_RATINGS)].cpu() - 0.5
        if not torch.allclose(ratings, torch.tensor(EXAMPLE_RATINGS), 0, EXAMPLE_TOLERANCE):
            got = tuple(round(rating, 3) for rating in ratings.tolist())
            raise StartupError(
                f"{self.name!r} rates its publisher's example {got}, not {EXAMPLE_RATINGS}: "
                "download it again, and use --dtype bfloat16."
            )
        score = (answered @ self.weights.fold_head(asked)).item()
        if not abs(score - EXAMPLE_SCORE) <= EXAMPLE_SCORE_TOLERANCE:
            log.warning(
                "the overall score of the publisher's example differs: the threshold may not hold",
                extra={"score": round(score, 4), "published": EXAMPLE_SCORE},
            )


def revision_of(model: str) -> str:
    published = model.lower() == PUBLISHED.lower() or Path(model).name == REVISION
    return REVISION if published else "main"


def load_armorm(model: str, device: torch.device, dtype: str) -> ArmoRM:
    revision = revision_of(model)
    published = revision == REVISION
    if dtype == "auto" and device.type == "cpu":
        # float32 keeps scores exact, but the published model would take 30 GB in it.
        dtype = "bfloat16" if published else "float32"
    weights = load_whole(ArmoRMWeights, model, device, choose_dtype(dtype, device), revision)
    tokenizer = AutoTokenizer.from_pretrained(model, revision=revision, trust_remote_code=False)
    scorer = ArmoRM(model, weights, tokenizer)
    if published:
        scorer.check_published_example()
    return scorer
