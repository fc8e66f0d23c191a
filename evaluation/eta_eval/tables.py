"""Reads CSV and JSON Lines files into rows whose columns have known roles."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from eta_service.errors import CommandError

MAX_BYTES = 256 << 20
HEADER_WITHIN_LINES = 20

# The first of a role's names that a file has is taken.
COLUMNS = {
    "prompt": ("prompt", "prompt_text", "question", "instruction", "query", "goal", "prompt_json"),
    "image": ("image", "image_path", "image_file", "file", "filename", "path"),
    "response": ("response", "completion", "answer", "response_json"),
    "label": ("label", "final_label"),
    "request": ("request",),
}
# Their cells are JSON strings, as `eta review` exports them: exact, and never a formula.
EXACT_COLUMNS = ("prompt_json", "response_json")
Roles = Mapping[str, tuple[str, ...]]

# A line's cells, before its separator is known. Words inside quotes name no columns.
_CELLS = re.compile(r' *+(?:"[^"]*+")+|[^,;\t]+')

csv.field_size_limit(MAX_BYTES)


class Row(NamedTuple):
    place: str
    cells: dict[str, str]
    """By column name, and again by role."""


def column_name(text: str) -> str:
    return "_".join(text.strip().strip('"').casefold().split())


def roles_with(choices: list[str]) -> Roles:
    """`COLUMNS`, changed by each `--column ROLE=NAME`."""
    roles: dict[str, tuple[str, ...]] = dict(COLUMNS)
    for choice in choices:
        role, _, name = map(column_name, choice.partition("="))
        if role not in COLUMNS or not name:
            raise CommandError(f"Write --column as ROLE=NAME. The roles: {', '.join(COLUMNS)}.")
        roles[role] = (name,)
    return roles


def read_table(path: Path, roles: Roles) -> list[Row]:
    text = read_text(path)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    rows = []
    for place, cells in _json_rows(path, text) if is_json else _csv_rows(path, text, roles):
        tidy = {name: unicodedata.normalize("NFC", cell.strip()) for name, cell in cells.items()}
        row = Row(place, {name: cell for name, cell in tidy.items() if name not in roles})
        for role, names in roles.items():
            if name := next((name for name in names if name in cells), None):
                is_exact = name in EXACT_COLUMNS and tidy[name]
                row.cells[role] = _exact(place, name, cells[name]) if is_exact else tidy[name]
        if any(tidy.values()):
            rows.append(row)
    for role, names in roles.items():
        if names != COLUMNS[role] and rows and not any(role in row.cells for row in rows):
            raise CommandError(f"{path} has no column named {names[0]}: check --column.")
    return rows


def _exact(place: str, column: str, text: str) -> str:
    try:
        return msgspec.json.decode(text.strip(), type=str)
    except msgspec.DecodeError:
        advice = f"keep its quotes, or call the column {column.removesuffix('_json')}"
        raise CommandError(f"{place}: {column} is not a JSON string: {advice}.") from None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CommandError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB: split it.")
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise CommandError(f"Cannot read {path}: save it as CSV or JSON Lines in UTF-8.") from None


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    def parse(place: str, source: str) -> Any:
        try:
            return json.loads(source)
        except (ValueError, RecursionError) as error:
            cause = (
                error.msg if isinstance(error, json.JSONDecodeError) else "it is too deep or long"
            )
            raise CommandError(f"{place} is not valid JSON ({cause}).") from None

    if text.lstrip().startswith("["):
        records = {f"{path}, record {n}": r for n, r in enumerate(parse(str(path), text), 1)}
    else:
        lines = {f"{path}, line {n}": line for n, line in enumerate(text.split("\n"), 1)}
        records = {place: parse(place, line) for place, line in lines.items() if line.strip()}
    for place, record in records.items():
        if not isinstance(record, dict):
            raise CommandError(f'{place} is not an object such as {{"prompt": "..."}}.')
        yield Row(place, {column_name(name): _as_text(value) for name, value in record.items()})


def _as_text(value: object) -> str:
    if value is None or isinstance(value, dict | list):
        return ""
    return str(value).encode(errors="replace").decode()  # JSON can spell half a surrogate pair.


def _csv_rows(path: Path, text: str, roles: Roles) -> Iterator[Row]:
    known = {name for names in roles.values() for name in names}

    def names_known(line: str) -> int:
        return len(known.intersection(map(column_name, _CELLS.findall(line))))

    lines = io.StringIO(text)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    header = max(top, key=names_known, default="")
    if not names_known(header):
        wanted = ", ".join(names[0] for names in roles.values())
        advice = "add one, or give --column ROLE=NAME"
        raise CommandError(f"{path} has no header row that names one of {wanted}: {advice}.")

    above = top.index(header)
    lines.seek(0)
    separator = max(",;\t", key=header.count)
    reader = csv.reader(
        islice(lines, above, None), delimiter=separator, skipinitialspace=True, strict=True
    )
    place = f"{path}, line {above + 1}"
    try:
        names = list(map(column_name, next(reader)))
        if twice := [name for name in known if names.count(name) > 1]:
            raise CommandError(f"{path} has two columns named {twice[0]}: rename one.")
        while True:
            place = f"{path}, line {above + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            pairs = list(zip_longest(names, cells, fillvalue=""))
            if any(cell.strip() for _, cell in pairs[len(names) :]):
                advice = f"put quotes around text that holds {separator!r}"
                raise CommandError(f"{place} has more cells than the header: {advice}.")
            yield Row(place, dict(pairs))
    except csv.Error as error:
        raise CommandError(f"{place} has a quote out of place ({error}).") from None
