"""`eta review`: what the gateway's review logs hold."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from eta_eval.terminal import printable
from eta_service.errors import CommandError


def review(
    logs: Annotated[
        list[Path], Argument(help="Review logs, rotated and gzipped ones too. - is standard input.")
    ],
    request_id: Annotated[
        str | None, Option("--id", help="Print this request, by its x-request-id, and no page.")
    ] = None,
    key: Annotated[str | None, Option(help="Only the requests of this key name.")] = None,
    out: Annotated[Path, Option(help="The page to write.")] = Path("results/review.html"),
) -> None:
    """Show why an answer changed, or write a page on which to label logged drafts."""
    from eta_eval.review.describe import describe
    from eta_eval.review.logs import read_logs
    from eta_eval.review.page import write_page

    if out.suffix.lower() not in (".html", ".htm"):  # Nor can a slip then write over a log.
        raise CommandError("--out names the page, so it must end in .html.")
    entries = read_logs(
        logs,
        wanted=lambda entry: request_id in (None, entry.request_id) and key in (None, entry.key),
        warn=lambda message: echo(printable(message), err=True),
    )
    if not entries:
        asked = [f" {k} {v!r}" for k, v in (("with id", request_id), ("of key", key)) if v]
        advice = "A request with no flagged draft is logged only at ETA_REVIEW_SAFE_RATE."
        raise CommandError(f"The logs hold no request{''.join(asked)}. {advice}")
    if request_id is not None:
        echo("\n\n".join(map(describe, entries)))  # A client may use one id several times.
    else:
        write_page(entries, out)
        echo(f"Wrote {out}. Requests: {len(entries):,}. It holds users' text, as the logs do.")
