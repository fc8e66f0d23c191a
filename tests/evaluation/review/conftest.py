from contextlib import closing

import pytest
from typer.testing import CliRunner

from eta_cli.main import app
from eta_gateway.telemetry.review_log import Entry, ReviewedChoice, ReviewLog, ScoredText


@pytest.fixture
def review(folder):
    def run(*arguments, **options):
        command = ["review", *map(str, arguments)]
        result = CliRunner().invoke(app, command, catch_exceptions=False, **options)
        assert result.exit_code == 0, result.output
        return result

    return run


@pytest.fixture
def log_of(folder):
    """Writes a log in which each text is a request's question, draft, and all else it can be."""

    def write(texts):
        with closing(ReviewLog(str(folder / "texts.jsonl"), pytest.fail)) as log:
            for text in texts:
                named = {"request_id": text, "key": text, "question": text}
                choice = ReviewedChoice([ScoredText(text, 0.01)], text, text)
                log.write(Entry(**named, decision="aligned", choices=[choice]))
        return folder / "texts.jsonl"

    return write
