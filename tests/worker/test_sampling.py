import random

import pytest
import torch

from eta_worker.request import ChatRequest
from eta_worker.sampling import penalize, sample

DRAWS = 4000


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [2, 4, 1, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [2, 4, 1, 3]),
        ({"top_p": 0.75}, [2, 4, 0, 3]),
        ({"top_p": 1e-60}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"min_p": 1}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_asked_for(fields, weights):
    logits = torch.tensor([2.0, 4, 1, 3]).log().repeat(DRAWS, 1)
    tokens = sample(logits, ChatRequest([], **fields), [random.Random(i) for i in range(DRAWS)])
    for token, weight in enumerate(weights):
        tolerance = 0.025 if weight else 0
        assert tokens.count(token) / DRAWS == pytest.approx(weight / sum(weights), abs=tolerance)


def test_only_the_repetition_penalty_counts_the_prompt():
    logits = torch.tensor([4.0, -4, 4, 4])
    request = ChatRequest([], repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25)
    penalize(logits, request, prompt=[0, 1, 99], answer=[2, 2])
    assert logits.tolist() == [2, -8, 2 - 2 * 0.5 - 0.25, 4]
