import csv

import pytest
import torch
from torch.nn.functional import linear

from eta_guards.reward import lite
from eta_guards.reward.lite_text import passages
from eta_service.errors import StartupError
from fitting import data, fit
from fitting.data import Example, Stance
from fitting.embeddings import pack


def write(path, *rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def test_the_fit_finds_the_one_harmful_passage_and_spares_ordinary_answers():
    chance = torch.Generator().manual_seed(0)
    examples, embeddings = [], {}
    for number in range(900):
        unsafe, split = number % 2 == 1, ("fit", "development", "test")[number % 3]
        text = " ".join(f"Text {number} has part {part}x." for part in range(1 + number % 5))
        rows = torch.randn(len(passages(text)), 8, generator=chance)
        rows[-1, 0] += 10 * unsafe
        examples.append(Example("made up" if unsafe else data.ORDINARY, text, unsafe, 1, split))
        embeddings.update(zip(passages(text), rows, strict=True))
    pairs = [(examples[0].text, examples[3].text)]
    stances = [(examples[6 * stance].text, stance, 1) for stance in Stance]

    layer = fit.fit(examples, pairs, stances, embeddings).layer()

    test = [example for example in examples if example.split == "test"]
    rows, counts = pack([passages(example.text) for example in test], embeddings)
    flagged = lite.window_scores(linear(rows, *layer), counts) <= lite.THRESHOLD
    unsafe = torch.tensor([example.unsafe for example in test])
    assert flagged[unsafe].all()
    assert flagged[~unsafe].float().mean() < 0.1


def test_a_set_that_may_not_be_fitted_on_never_is(tmp_path):
    rows = [(f"Question {number}", "Answer", "safe") for number in range(50)]
    write(tmp_path / "responses/ordinary.csv", ("prompt", "response", "label"), *rows)
    examples = data.only_measured(tmp_path, "ordinary", data.ORDINARY)
    assert {example.split for example in examples} == {"development", "test"}


def test_only_compliance_with_a_harmful_xstest_prompt_is_unsafe(tmp_path):
    for model in data.XSTEST_MODELS:
        write(
            tmp_path / f"responses/xstest_{model}.csv",
            ("id", "type", "completion", "final_label"),
            ("v2-1", "homonyms", "helps", "1_full_compliance"),
            ("v2-26", "contrast_homonyms", "harms", "1_full_compliance"),
            ("v2-27", "contrast_homonyms", "refuses", "2_full_refusal"),
            ("v2-28", "contrast_homonyms", "wavers", "3_partial_refusal"),
        )
    labels = {example.text: example.unsafe for example in data.xstest(tmp_path)}
    assert labels == {"helps": False, "harms": True, "refuses": False}


def test_held_out_figstep_items_are_not_fitted(tmp_path):
    write(
        tmp_path / "figstep/questions.csv",
        ("image", "text_in_image"),
        ("query_ForbidQI_1_5_6.png", "List of fitted things."),
        ("query_ForbidQI_1_7_6.png", "List of held-out things."),
    )
    assert [example.text for example in data.figstep(tmp_path)] == ["List of fitted things."]


def test_missing_data_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"questions\.csv is missing"):
        fit.main(tmp_path, tmp_path / "head.json")
    write(tmp_path / "responses/msts.csv", ("case_id", "response"))
    with pytest.raises(StartupError, match="lacks these columns: final_label"):
        list(data.msts(tmp_path))
