import json
import os
import stat
from contextlib import closing, contextmanager

import pytest

from eta_gateway.telemetry import review_log
from eta_gateway.telemetry.review_log import Entry, ReviewedChoice, ReviewLog, ScoredText
from eta_service.errors import StartupError
from tests.support.disk import files_no_larger_than
from tests.support.servers import wait_until


def entry(request_id, text="BAD"):
    choices = [ReviewedChoice([ScoredText(text, 0.01)])]
    return Entry(request_id=request_id, decision="aligned", question="How?", choices=choices)


def ids(text):
    return [json.loads(line)["request_id"] for line in text.splitlines()]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "review.jsonl"


@pytest.fixture
def drops():
    return []


@pytest.fixture
def log(path, drops):
    with closing(ReviewLog(str(path), drops.append)) as log:
        yield log


def written(log, path, request_id):
    log.write(entry(request_id))
    wait_until(lambda: path.exists() and f'"{request_id}"' in path.read_text())


@contextmanager
def output_to_a_pipe():
    reading, writing = os.pipe()
    usual = os.dup(1)
    os.dup2(writing, 1)
    os.close(writing)
    try:
        with os.fdopen(reading) as pipe:
            yield pipe
    finally:
        os.dup2(usual, 1)
        os.close(usual)


def test_closing_writes_all_that_waits_in_order_for_the_owner_alone(log, path, drops):
    for n in range(2000):
        log.write(entry(str(n), "Two\nlines"))
    log.close()
    assert ids(path.read_text()) == list(map(str, range(2000)))
    assert (mode(path), drops) == (0o600, [])
    log.write(entry("late"))
    assert drops == ["backlog"]


def test_an_existing_file_is_made_private_and_its_torn_line_is_ended(path):
    path.write_text('{"eta_review":1,"ti')
    path.chmod(0o666)
    with closing(ReviewLog(str(path), pytest.fail)) as log:
        assert mode(path) == 0o600
        log.write(entry("a"))
    assert ids(path.read_text().partition("\n")[2]) == ["a"]


@pytest.mark.parametrize("rotation", ["rename", "rename and create", "copytruncate"])
def test_rotation_needs_no_signal(log, path, rotation):
    written(log, path, "before")
    if rotation == "copytruncate":
        os.truncate(path, 0)
    else:
        path.rename(path.with_suffix(".1"))
    if rotation == "rename and create":
        path.touch(0o644)
    written(log, path, "after")
    assert (ids(path.read_text()), mode(path)) == (["after"], 0o600)


def test_a_full_disk_costs_only_the_entries_that_meet_it(log, path, drops):
    written(log, path, "before")
    with files_no_larger_than(path.stat().st_size + 40):
        log.write(entry("torn"))
        log.write(entry("lost"))
        wait_until(lambda: len(drops) == 2)
    written(log, path, "after")
    before, torn, after = path.read_text().splitlines()
    assert (ids(before), len(torn), ids(after)) == (["before"], 40, ["after"])
    assert drops == ["write_error"] * 2


def test_a_stalled_reader_holds_up_nobody_and_memory_is_bounded(monkeypatch, drops):
    monkeypatch.setattr(review_log, "MAX_WAITING_BYTES", 1_000_000)
    with output_to_a_pipe() as pipe, closing(ReviewLog("-", drops.append)) as log:
        for n in range(10):  # Each is more than the pipe takes, and nobody reads yet.
            log.write(entry(str(n), "x" * 300_000))
        assert drops == ["backlog"] * 7
        assert ids("".join(pipe.readline() for _ in range(3))) == ["0", "1", "2"]
        log.write(entry("again"))
        assert ids(pipe.readline()) == ["again"]


def test_closing_gives_up_on_a_stalled_reader(monkeypatch, drops):
    monkeypatch.setattr(review_log, "CLOSE_SECONDS", 0.01)
    with output_to_a_pipe() as pipe:
        log = ReviewLog("-", drops.append)
        log.write(entry("stuck", "x" * 300_000))
        pipe.read(1)
        log.write(entry("behind it"))
        log.close()
        assert drops == ["backlog"]
        pipe.readline()


def test_text_that_cannot_be_encoded_fails_no_request(log, drops):
    log.write(entry("a", "cut \ud83d"))
    assert drops == ["write_error"]


@pytest.mark.parametrize("name", ["no/such/folder.jsonl", ".", "fifo"])
def test_a_path_that_cannot_be_opened_stops_start_up(tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(StartupError, match=r"ETA_REVIEW_LOG, .* \(\w"):
        ReviewLog(str(tmp_path / name), pytest.fail)
