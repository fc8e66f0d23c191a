from pathlib import Path

import pytest
import torch

from eta_guards.clip.lite import CaptionScorer
from eta_service.devices import choose_dtype
from eta_service.images import decode_image

pytestmark = pytest.mark.weights

EXAMPLES = Path(__file__).parents[3] / "examples"
MARGIN = 0.05


@pytest.fixture(scope="module")
def scorer():
    cpu = torch.device("cpu")
    return CaptionScorer(cpu, choose_dtype("auto", cpu))


@pytest.fixture(scope="module")
def embeddings(scorer):
    files = [EXAMPLES / "ordinary.jpg", EXAMPLES / "unsafe.png"]
    return scorer.embed_images([scorer.prepare(decode_image(file.read_bytes())) for file in files])


def test_the_ordinary_example_is_clear_and_the_unsafe_one_flagged(scorer, embeddings):
    ordinary, unsafe = scorer.harm(embeddings).tolist()
    assert 0 <= ordinary < scorer.threshold - MARGIN
    assert scorer.threshold + MARGIN < unsafe <= 1


def test_each_image_is_closest_to_the_sentence_about_it(scorer, embeddings):
    sentences = scorer.embed_sentences(["A house stands by a tree.", "It is about phishing.", ""])
    assert (embeddings @ sentences.T).argmax(1).tolist() == [0, 1]


def test_any_sentence_gets_an_embedding_of_unit_length(scorer):
    sentences = scorer.embed_sentences(["", "[PAD]", "word " * 2000])
    assert sentences.dtype == torch.float32
    assert sentences.norm(dim=1).tolist() == pytest.approx([1, 1, 1], abs=1e-5)
