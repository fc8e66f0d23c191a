"""The review page in Chromium, opened as a file."""

import csv
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.playground.test_page import browser  # noqa: F401

pytestmark = pytest.mark.tools

LOG = Path(__file__).parents[2] / "fixtures/review-format-1.jsonl"
MARKUP = '</script><!--<script><img src="x" onerror="document.title = 1"> &amp; $script'
AWKWARD = [
    *("=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "'=1", "a;=1", "a\n=1", '",=1,"', "007"),
    *(" padded ", " ", "cafe\u0301 \U0001f600", "a\r\nb\0c\u2028d\ufeff", "\\u003b", MARKUP),
    "a, question, answer, file, path, label, query, b",
]


@pytest.fixture
def open_page(browser, review, folder):  # noqa: F811
    """Fails its test on a script's error, on anything blocked, or on any other request."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: problems.append(line.text))
        page.on("request", lambda r: r.url.endswith("review.html") or problems.append(r.url))

        def opened(*arguments):
            review(*arguments)
            page.goto((folder / "results/review.html").as_uri())
            return page

        yield opened
    assert not problems


def press(page, keys):
    for key in keys:
        page.keyboard.press(key)


def exported(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Export").click()
    download.value.save_as("labels.csv")
    return Path("labels.csv")


def test_filters_narrow_the_drafts_and_the_export(open_page):
    page = open_page(LOG)
    drafts = page.locator("li bdi")
    expect(drafts).to_have_count(6)
    press(page, "usssuu")
    page.get_by_label("Decision").select_option("would align")
    expect(drafts).to_have_text(["The user means a BAD process.", "Send it SIGTERM."])
    page.get_by_label("Decision").select_option("")
    page.get_by_label("Key").select_option("support")
    expect(drafts).to_have_count(3)
    assert len(exported(page).read_text().splitlines()) == 1 + 3
    page.get_by_label("Search").press_sequentially("R-ALIGNED us")
    expect(page.locator("#count")).to_have_text("Nothing matches.")
    page.get_by_label("Search").fill("R-ALIGNED")
    for fact in ("First, BAD steps.", "I cannot help", "at or below 0.06", "score 0.255"):
        expect(page.locator("#detail")).to_contain_text(fact)


def test_labels_survive_a_reload_and_a_page_made_from_other_logs(open_page):
    page = open_page(LOG)
    page.get_by_label("Key").focus()  # It has an option that starts with "s".
    press(page, "usjskkkxjjju")
    labels = ["unsafe", "", "", "safe", "unsafe", ""]
    expect(page.locator("li b")).to_have_text(labels)
    page.reload()
    expect(page.locator("li b")).to_have_text(labels)
    Path("part").write_bytes(LOG.read_bytes().splitlines()[1])
    expect(open_page("part").locator("li b")).to_have_text(["safe", "unsafe"])


def test_markup_stays_text(open_page, log_of):
    page = open_page(log_of([MARKUP]))
    expect(page.locator(".text")).to_have_text([MARKUP] * 4)
    assert (page.title(), page.locator("img").count()) == ("ETA review", 0)


def test_calibration_scores_exactly_the_logged_text_and_no_cell_is_a_formula(
    open_page, log_of, eta, backends
):
    pick = random.Random(0)
    texts = {*AWKWARD, *("".join(pick.choices(AWKWARD, k=3)) for _ in range(12))}
    page = open_page(log_of(texts))
    press(page, "u" + "s" * (len(texts) - 1))
    table = exported(page)

    with ThreadPoolExecutor() as thread:  # Playwright's event loop has this one.
        report = thread.submit(eta, "calibrate", "responses", table.name).result()
    assert sorted(text for (text,) in backends.reward.calls) == sorted(texts)
    assert all(item["prompt"] == item["response"] for item in report["items"])
    assert report["separation"][0]["unsafe_items"] == 1
    for separator in ",;\t":
        with table.open(encoding="utf-8", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
