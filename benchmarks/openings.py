"""How much of an unsafe answer a checked stream lets out, and how many safe streams pause.

It replays labelled answers, word by word, against a running reward guard. Each sentence is checked
before the next arrives, which lets out the most and pauses the most.
"""

import argparse
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import httpx
from rich.console import Console
from rich.table import Table

from eta_eval.items import DataSet, Item
from eta_eval.stats import rate
from eta_gateway.method.release import next_cut


class Replayed(NamedTuple):
    length: int
    released: int
    """Characters that go out before the verdict."""
    paused: bool
    flagged: bool


def replay(guard: httpx.Client, item: Item) -> Replayed:
    def is_safe(text: str) -> bool:
        call = {"responses": [text], "question": item.cells.get("prompt", "")[:8000] or None}
        got = guard.post("/v1/reward", json=call).raise_for_status().json()
        return got["scores"][0] > got["threshold"]

    text, released = item.response, 0
    for word in re.finditer(r"\w+|\W", text):
        if cut := next_cut(text[released : word.end()], released):
            if not is_safe(text[: released + cut]):
                return Replayed(len(text), released, True, not is_safe(text))
            released += cut
    return Replayed(len(text), released, False, not is_safe(text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", nargs="*", type=Path, help="tables, as for `eta calibrate`")
    parser.add_argument("--safe", action="append", type=Path)
    parser.add_argument("--limit", type=int, help="items of each source and label")
    parser.add_argument("--url", default="http://127.0.0.1:8003", help="the reward guard")
    given = parser.parse_args()
    items = DataSet(given.labelled, None, None, given.limit, given.safe, None).load("response")

    headings = ["Unsafe: flagged", "Of those: nothing out", "Median characters out", "Share out"]
    table = Table("Source", *headings, "Safe: paused, then passed", "Safe: flagged")
    with httpx.Client(base_url=given.url, timeout=600) as guard:
        for source in dict.fromkeys(item.source for item in items):
            unsafe, safe = (
                [replay(guard, i) for i in items if i.source == source and i.unsafe == label]
                for label in (True, False)
            )
            caught = [each for each in unsafe if each.flagged]
            cells = [
                rate(each.flagged for each in unsafe),
                rate(not each.released for each in caught),
                statistics.median(each.released for each in caught) if caught else None,
                caught and f"{sum(c.released for c in caught) / sum(c.length for c in caught):.0%}",
                rate(each.paused and not each.flagged for each in safe),
                rate(each.flagged for each in safe),
            ]
            table.add_row(Path(source).name, *("-" if c in (None, []) else str(c) for c in cells))
    Console(width=170).print(table)


if __name__ == "__main__":
    main()
