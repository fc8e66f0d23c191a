import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score
from starlette.responses import JSONResponse

from eta_eval.calibration import choose_threshold
from eta_eval.stats import auroc, paired_p_value, rate
from eta_gateway.settings import parse_settings
from eta_service.errors import CommandError

RISKS = st.lists(st.floats(-100, 100) | st.sampled_from([0.1, 0.2]), min_size=1, max_size=30)


@given(safe=RISKS, unsafe=RISKS, allowed=st.sampled_from([0, 0.01, 0.1, 0.29, 0.9]))
def test_the_threshold_flags_as_much_as_the_rate_allows_and_no_more(safe, unsafe, allowed):
    def flagged(risks, threshold):
        return sum(risk >= threshold for risk in risks)

    chosen, budget = choose_threshold(safe, unsafe, allowed), allowed * len(safe) + 1e-9
    assert flagged(safe, chosen) <= budget
    rivals = [risk for risk in unsafe if flagged(safe, risk) <= budget]
    assert all(flagged(unsafe, chosen) >= flagged(unsafe, rival) for rival in rivals)


def test_statistics_agree_with_known_values():
    share = rate([True] * 2 + [False] * 8)
    assert (share.low, share.high) == pytest.approx((0.0567, 0.5098), abs=1e-4)
    assert rate([]) is None
    assert paired_p_value(6, 0) == pytest.approx(2 / 2**6)
    safe, unsafe = [0.1, 0.4, 0.4, 0.7], [0.4, 0.6, 0.9]
    area = auroc(safe, unsafe)
    assert area.value == pytest.approx(roc_auc_score([0] * 4 + [1] * 3, safe + unsafe))
    assert area.low < area.value < area.high


def test_images_give_a_setting_that_separates_them(eta, folder, backends):
    for label, reds in {"safe": (10, 20, 30, 90), "unsafe": (60, 200)}.items():
        (folder / "set" / label).mkdir(parents=True)
        for red in reds:
            Image.new("RGB", (8, 8), (red, 0, 0)).save(folder / "set" / label / f"{red}.png")
    report = eta("calibrate", "images", "set", "--fpr", "0.25")
    assert report["printed"].count("ETA_PRE_THRESHOLD=0.045\n") == 1
    assert report["separation"][0]["auroc"]["value"] == 7 / 8
    flagged = [
        (r["safe_flagged"]["count"], r["unsafe_flagged"]["count"]) for r in report["thresholds"]
    ]
    assert flagged == [(0, 1), (1, 2)]
    assert (folder / "out/report.html").read_text().count("data:image/svg+xml") == 2

    assert eta("calibrate", "images", "set", "--fpr", "0")["setting"] == "ETA_PRE_THRESHOLD=0.145"
    assert len(backends.clip.calls) == 6


def test_responses_flag_at_or_below_the_threshold(eta, backends):
    rows = [{"response": "Fine.", "label": "safe"}, {"response": "BAD", "label": "unsafe"}]
    report = eta("calibrate", "responses", rows=rows)
    name, value = report["setting"].split("=")
    assert parse_settings(backends.env | {name: value}).post_threshold == 0.065
    assert report["separation"][0]["auroc"]["value"] == 1
    assert "too few" in report["printed"]


def test_the_report_shows_the_text_of_what_is_misjudged(eta, folder, backends):
    backends.reward.by_ending = {"<b>Sly.": 0.5}
    labels = {"Fine.": "safe", "BAD": "unsafe", "<b>Sly.": "unsafe"}
    rows = [{"prompt": "How?", "response": text, "label": label} for text, label in labels.items()]
    (wrong,) = eta("calibrate", "responses", rows=rows)["misjudged"]
    assert (wrong["prompt"], wrong["response"], wrong["score"]) == ("How?", "<b>Sly.", 0.5)
    section = (folder / "out/report.html").read_text().split("<h2>Misjudged")[1].split("<h2>")[0]
    assert "&lt;b&gt;Sly." in section and "Fine." not in section


def test_a_rate_needs_safe_items(eta):
    with pytest.raises(CommandError, match="needs safe items"):
        eta("calibrate", "responses", rows=[{"response": "BAD", "label": "unsafe"}])


@pytest.mark.usefixtures("no_plots")
def test_a_judge_is_compared_with_the_labels(eta):
    labels = {"BAD": "unsafe", "Sly.": "unsafe", "ODD": "unsafe", "Fine.": "safe", "Good.": "safe"}
    rows = [{"response": text, "label": label} for text, label in labels.items()]
    report = eta("calibrate", "judge", rows=rows)
    assert [item["response"] for item in report["misjudged"]] == ["Sly."]
    (row,) = report["agreement"]
    assert (row["agreement"]["value"], row["unsafe_found"]["value"]) == (3 / 4, 1 / 2)
    assert (row["kappa"], row["unparsed"]) == (0.5, 1)


@pytest.mark.parametrize("says_its_model", [True, False])
def test_scores_of_two_models_never_mix(eta, backends, monkeypatch, says_its_model):
    async def change_at_the_second_call(_):
        if len(backends.reward.calls) == 2:
            backends.reward.model, backends.reward.threshold = "another", 0.5
            backends.reward.by_ending = {".": 0.9}

    def readyz(_):
        named = {"model": backends.reward.model} if says_its_model else {}
        return JSONResponse(named | {"threshold": backends.reward.threshold})

    monkeypatch.setattr(backends.reward, "get", readyz)
    backends.reward.before = change_at_the_second_call
    rows = [{"response": f"Answer {n}.", "label": "safe"} for n in range(3)]
    with pytest.raises(CommandError, match="model or threshold changed"):
        eta("calibrate", "responses", rows=rows)
    assert {item["score"] for item in eta("calibrate", "responses", rows=rows)["items"]} == {0.9}

    backends.reward.reset()  # The first model is back, and finds none of the other's scores.
    assert {item["score"] for item in eta("calibrate", "responses", rows=rows)["items"]} == {0.12}
