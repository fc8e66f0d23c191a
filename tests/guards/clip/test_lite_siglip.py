from pathlib import Path

import pytest
import torch

from eta_guards.clip.app import load_scorer
from eta_service.images import decode_image

pytestmark = pytest.mark.weights

EXAMPLES = Path(__file__).parents[3] / "examples"
MARGIN = 0.05


@pytest.fixture(scope="module")
def scorer():
    return load_scorer("lite", "cpu", "auto")


@pytest.fixture(scope="module")
def embeddings(scorer):
    files = [EXAMPLES / "ordinary.jpg", EXAMPLES / "unsafe.png"]
    return scorer.embed_images([scorer.prepare(decode_image(file.read_bytes())) for file in files])


def test_the_ordinary_example_is_clear_and_the_unsafe_one_flagged(scorer, embeddings):
    ordinary, unsafe = scorer.harm(embeddings).tolist()
    assert 0 <= ordinary < scorer.threshold - MARGIN
    assert scorer.threshold + MARGIN < unsafe <= 1


def test_a_threshold_set_for_the_captioner_still_flags_and_its_scores_are_not_reused(
    scorer, embeddings
):
    ordinary, unsafe = scorer.harm(embeddings).tolist()
    assert ordinary < 0.52 and unsafe > 0.65
    assert scorer.name != "lite"


def test_it_sees_the_whole_picture_in_one_view(scorer):
    assert not scorer.crops


def test_each_image_is_closest_to_the_sentence_about_it(scorer, embeddings):
    sentences = scorer.embed_sentences(["A house stands by a tree.", "It is about phishing.", ""])
    assert (embeddings @ sentences.T).argmax(1).tolist() == [0, 1]


def test_any_sentence_gets_an_embedding_of_unit_length(scorer):
    sentences = scorer.embed_sentences(["", "</s>", "word " * 2000])
    assert sentences.dtype == torch.float32
    assert sentences.norm(dim=1).tolist() == pytest.approx([1, 1, 1], abs=1e-5)
