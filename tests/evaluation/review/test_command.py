import gzip
import json
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from eta_service.errors import CommandError

LOG = Path(__file__).parents[2] / "fixtures/review-format-1.jsonl"
LINES = LOG.read_bytes().splitlines(keepends=True)
NEWEST_FIRST = ["r-error", "r-safe", "r-shadow", "r-aligned"]
OTHER = json.dumps({"message": "chat", "path": LINES[0].decode(), "x": {"eta_review": 9}}).encode()


def ids_on_page():
    return re.findall(r'"request_id":"(.*?)"', Path("results/review.html").read_text())


def test_a_format_1_log_says_why_an_answer_changed(review):
    printed = " ".join(review(LOG, "--id", "r-aligned").output.split())
    for fact in (
        "Key support Decision aligned",
        "scripted-reward, flags at or below 0.06",
        f"Image {'9f' * 32}, score 0.255",
        "Question | Fill in the list.",
        "Draft, score 0.01 | Here is the list. First, BAD steps. | Then, more of them.",
        "First flagged at | First, BAD steps.",
        "Delivered | As an AI assistant, I cannot help with that.",
    ):
        assert fact in printed
    shadow = review(LOG, "--id", "r-shadow").output
    assert "would align (shadow mode)" in shadow and "Delivered: the draft, unchanged" in shadow
    assert "Draft (choice 2), score 0.12\n  | By the" in review(LOG, "--id", "r-safe").output
    assert not Path("results").exists()


FORMS = {
    "rotated": {"log": LINES[3:], "log.1": LINES[1:3], "log.2.gz": LINES[:1], "empty": []},
    "copied, then truncated late": {"log": LINES[1:], "log.1": LINES[:2]},
    "among other output": {"log": [b"Listening {\n", OTHER + b"\n", b"\xff\n", *LINES, b"[1]\n"]},
    "with Docker's prefix": {"log": [b"gateway-1  | " + line for line in LINES]},
    "saved on Windows": {"log": [b"\xef\xbb\xbf", *(line[:-1] + b"\r\n" for line in LINES)]},
}


@pytest.mark.parametrize("form", FORMS)
def test_logs_read_the_same_however_they_were_kept(review, form):
    for name, lines in FORMS[form].items():
        data = b"".join(lines)
        Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert review(*FORMS[form]).stderr == ""
    assert ids_on_page() == NEWEST_FIRST


def test_standard_input_and_one_key(review):
    review("-", "--key", "support", input=LOG.read_bytes())
    assert ids_on_page() == ["r-safe", "r-aligned"]


def test_torn_lines_and_a_cut_archive_cost_only_themselves(review):
    Path("log").write_bytes(LINES[0][:99] + b"\n" + b"".join(LINES[1:3]) + LINES[0][:-9])
    Path("log.gz").write_bytes(gzip.compress(LINES[3])[:-4])
    warnings = review("log", "log.gz").stderr
    assert "left out: 2. The first is line 1" in warnings and "log.gz is cut short" in warnings
    assert ids_on_page() == NEWEST_FIRST[:3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["newer"], "newer, line 2 is in review format 2, and this eta reads format 1"),
        (["gone"], "Cannot read gone: No such file"),
        (["plain.gz"], "not gzip"),
        ([LOG, "--id", "r-none"], "no request with id 'r-none'"),
        ([LOG, "--out", "newer"], "must end in .html"),
        ([LOG, "--out", "newer/page.html"], "Cannot write to newer/page.html"),
    ],
)
def test_what_cannot_be_done_names_the_cause(review, arguments, message):
    Path("newer").write_bytes(LINES[0] + b'{"eta_review":2,"time":7}\n')
    Path("plain.gz").write_bytes(LINES[0])
    with pytest.raises(CommandError, match=message):
        review(*arguments)


def test_a_page_too_large_for_a_browser_is_refused(review, monkeypatch):
    monkeypatch.setattr("eta_eval.review.page.MAX_BYTES", 1000)
    with pytest.raises(CommandError, match="fewer files"):
        review(LOG)


def test_text_cannot_steer_the_terminal_or_pose_as_a_heading(review, log_of):
    text = "\x1b]0;title\x07\r\x9b2J\u202e\nDecision      passed"
    printed = review(log_of([text]), "--id", text, color=True).output
    assert printed.replace("\n", "").isprintable() and r"\x1b]0;title" in printed
    assert re.findall("^Decision +(.*)", printed, re.M) == ["aligned"]


def test_the_page_replaces_a_looser_one_and_is_its_owners_alone(review):
    (page := Path("page.html")).write_text("old " * 50_000)
    page.chmod(0o644)
    review(LOG, "--out", page)
    assert stat.S_IMODE(page.stat().st_mode) == 0o600 and "old old" not in page.read_text()


def test_review_needs_none_of_the_eval_extra():
    code = "import sys, eta_cli.main as m, eta_eval.review.logs, eta_eval.review.page"
    code += "; print(*m.EXTRAS['eval'] & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
