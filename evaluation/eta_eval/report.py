"""One result in three forms: tables in the terminal, JSON, and a self-contained HTML page."""

import base64
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table as TerminalTable

from eta_eval.terminal import printable
from eta_service.wire import JsonObject

FORMAT = 1
ITEMS_ON_PAGE = 300
PIPE_WIDTH = 160
NOTHING = "-"


@dataclass
class Table:
    title: str
    rows: list[JsonObject]
    note: str = ""
    plots: list[bytes | None] = field(default_factory=list)


@dataclass
class Report:
    title: str
    setup: JsonObject
    tables: dict[str, Table]
    items: list[JsonObject]
    """Each has a `place`, and may have `answers`."""
    setting: str | None = None
    misjudged: list[JsonObject] | None = None
    """The items on which a calibrated guard or judge disagrees with the label."""
    failures: dict[str, str] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        result = {
            "format": FORMAT,
            "setup": self.setup,
            "setting": self.setting,
            **{name: table.rows for name, table in self.tables.items()},
            **({} if self.misjudged is None else {"misjudged": self.misjudged}),
            "failures": self.failures,
            "items": self.items,
        }
        (folder / "report.json").write_bytes(msgspec.json.format(msgspec.json.encode(result)))
        pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
        pages.filters |= {"heading": _heading, "cell": _cell, "grid": _grid, "svg_url": _svg_url}
        page = pages.get_template("report.html").render(report=self, shown=ITEMS_ON_PAGE)
        (folder / "report.html").write_text(page, encoding="utf-8")

    def show(self) -> None:
        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = PIPE_WIDTH
        for table in self.tables.values():
            console.print(f"\n{table.title}", style="bold")
            if grid := _grid(table.rows):
                shown = TerminalTable(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False)
                for heading in grid[0]:
                    shown.add_column(heading, overflow="fold")
                for cells in grid[1:]:
                    shown.add_row(*map(printable, cells))
                console.print(shown)
            if table.note:
                console.print(f"\n{table.note}")
        if self.misjudged:
            console.print(f"\nMisjudged items: {len(self.misjudged)}. report.html shows them.")
        if self.setting:
            console.print(f"\n{self.setting}", style="bold")


def _grid(rows: list[JsonObject]) -> list[list[str]]:
    """Headings and then cells, without the columns that hold nothing."""
    if not rows:
        return []
    keys = [key for key in rows[0] if any(_cell(row[key]) != NOTHING for row in rows)]
    return [list(map(_heading, keys)), *([_cell(row[key]) for key in keys] for row in rows)]


def _heading(key: str) -> str:
    return key.replace("_", " ").capitalize().replace("Auroc", "AUROC").replace("Clip", "CLIP")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return NOTHING if value in (None, "") else str(value)


def _svg_url(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
