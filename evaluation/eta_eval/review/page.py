"""Entries as one self-contained page, on which they are filtered, labelled and exported."""

import base64
import hashlib
import io
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec

from eta_eval.journal import key_of
from eta_eval.review.describe import outcome
from eta_gateway.telemetry.review_log import Entry, open_private
from eta_service.errors import CommandError

MAX_BYTES = 400 << 20  # Chromium holds no string of over 512 MiB.


def write_page(entries: Sequence[Entry], path: Path) -> None:
    data = bytearray()
    for entry in entries:
        data += msgspec.json.encode(_for_page(entry)).replace(b"<", rb"\u003c") + b"\n"
        if len(data) > MAX_BYTES:
            advice = "give fewer files, or --key"
            raise CommandError(f"The page would be over {MAX_BYTES >> 20} MiB: {advice}.")
    before, after = _template().encode().split(b"<!--entries-->")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with io.BufferedWriter(open_private(path)) as file:
            file.truncate(0)
            file.writelines([before, data, after])
    except OSError as error:
        raise CommandError(f"Cannot write to {path} ({error.strerror}): check --out.") from None


def _for_page(entry: Entry) -> object:
    """A label is kept under a hash of what was judged, so it holds on any page with that text."""
    ids = [[key_of(entry.question, s.text)[:16] for s in c.draft] for c in entry.choices]
    return {"entry": entry, "outcome": outcome(entry), "ids": ids}


def _template() -> str:
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    return Template(page).substitute(
        style=style, script=script, style_hash=_csp_hash(style), script_hash=_csp_hash(script)
    )


def _csp_hash(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"
