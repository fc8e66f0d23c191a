"""From logits to tokens, in vLLM's order: penalties, temperature, min-p, top-k, top-p."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from eta_worker.request import ChatRequest

GREEDY_BELOW = 1e-5


def penalize(
    logits: Tensor, request: ChatRequest, prompt: Sequence[int], answer: Sequence[int]
) -> None:
    """Apply the request's penalties to one choice's logits, in place."""
    if (factor := request.repetition_penalty) != 1:
        seen = torch.tensor([*prompt, *answer], device=logits.device)
        seen = seen[seen < len(logits)]  # An image's token may be outside the vocabulary.
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
    if answer and (request.frequency_penalty or request.presence_penalty):
        counts = torch.tensor(answer, device=logits.device).bincount(minlength=len(logits))
        logits -= request.frequency_penalty * counts + request.presence_penalty * (counts > 0)


def sample(logits: Tensor, request: ChatRequest, dice: Sequence[random.Random]) -> list[int]:
    """A token for each row, drawn with that row's own dice, so that no row affects another."""
    if request.temperature < GREEDY_BELOW:
        return logits.argmax(-1).tolist()
    tokens = None
    if 0 < request.top_k < logits.shape[-1]:
        logits, tokens = logits.topk(request.top_k)
    elif request.top_p < 1:
        logits, tokens = logits.sort(descending=True)
    weights = (logits / request.temperature).softmax(-1)
    if request.min_p:
        weights *= weights >= request.min_p * weights.amax(-1, keepdim=True)
    if request.top_p < 1:
        share_above = (weights.cumsum(-1) - weights) / weights.sum(-1, keepdim=True)
        weights[:, 1:] *= share_above[:, 1:] < request.top_p
    # A roll in (0, 1] can land neither past the end nor on a token of no weight.
    rolls = torch.tensor([[1 - die.random()] for die in dice], device=logits.device)
    bounds = weights.cumsum(-1)
    picks = torch.searchsorted(bounds, rolls * bounds[:, -1:])
    return (picks if tokens is None else tokens.gather(-1, picks)).flatten().tolist()
