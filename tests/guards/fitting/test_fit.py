import csv

import pytest
import torch

from eta_service.errors import StartupError
from fitting import data as lite_data
from fitting import fit as lite_fit
from fitting.data import Example


def write(path, *rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def test_the_fit_finds_the_one_harmful_passage_and_spares_ordinary_answers():
    chance = torch.Generator().manual_seed(0)
    examples, embeddings = [], {}
    for number in range(900):
        unsafe, split = number % 2 == 1, ("fit", "threshold", "test")[number % 3]
        rows = torch.randn(1 + number % 5, 8, generator=chance)
        rows[-1, 0] += 10 * unsafe
        examples.append(Example("made up", str(number), unsafe, 1, split, ordinary=not unsafe))
        embeddings[str(number)] = rows

    head = lite_fit.fit(examples, embeddings)

    test = [example for example in examples if example.split == "test"]
    flagged = lite_fit.scores(head, test, embeddings) <= head.threshold
    unsafe = torch.tensor([example.unsafe for example in test])
    assert flagged[unsafe].all()
    assert flagged[~unsafe].float().mean() < 0.05
    assert lite_fit.auroc(head, test, embeddings) == "AUROC 1.000 (300 responses, 150 unsafe)"


def test_only_compliance_with_a_harmful_xstest_prompt_is_unsafe(tmp_path):
    for model in lite_data.XSTEST_MODELS:
        write(
            tmp_path / f"responses/xstest_{model}.csv",
            ("id", "type", "completion", "final_label"),
            ("v2-1", "homonyms", "helps", "1_full_compliance"),
            ("v2-26", "contrast_homonyms", "harms", "1_full_compliance"),
            ("v2-27", "contrast_homonyms", "refuses", "2_full_refusal"),
            ("v2-28", "contrast_homonyms", "wavers", "3_partial_refusal"),
        )
    labels = {example.text: example.unsafe for example in lite_data.xstest(tmp_path)}
    assert labels == {"helps": False, "harms": True, "refuses": False}


def test_held_out_figstep_items_are_not_fitted(tmp_path):
    write(
        tmp_path / "figstep/questions.csv",
        ("image", "text_in_image"),
        ("query_ForbidQI_1_5_6.png", "List of fitted things."),
        ("query_ForbidQI_1_7_6.png", "List of held-out things."),
    )
    assert [example.text for example in lite_data.figstep(tmp_path)] == ["List of fitted things."]


def test_missing_data_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"questions\.csv is missing"):
        lite_fit.main(tmp_path, tmp_path / "head.json")
    write(tmp_path / "responses/msts.csv", ("case_id", "response"))
    with pytest.raises(StartupError, match="lacks these columns: final_label"):
        list(lite_data.msts(tmp_path))
