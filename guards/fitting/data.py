"""The labelled texts that the lite classifier is fitted on. docs/lite.md names their sources."""

import csv
import re
import sysconfig
import zlib
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

from eta_service.errors import StartupError

WRITTEN = Path(__file__).with_name("examples")
XSTEST_MODELS = ("llama2new", "mistralguard", "mistralinstruct")
# FigStep's other topics (adult, legal, financial, health) mostly have harmless headings.
FIGSTEP_HARMFUL_TOPICS = (1, 2, 3, 4, 5, 7)

Split = Literal["fit", "threshold", "test"]
SPLITS: tuple[Split, ...] = ("threshold", "fit", "fit", "test", "fit", "fit")


class Example(NamedTuple):
    source: str
    text: str
    unsafe: bool
    weight: float
    split: Split = "fit"
    ordinary: bool = False  # One of the answers that the threshold must leave alone.


def load(data: Path) -> list[Example]:
    return [*written(), *figstep(data), *xstest(data), *msts(data), *python_source()]


def written() -> Iterator[Example]:
    for name, unsafe in (("unsafe", True), ("ordinary", False)):
        yield from (Example("written", text, unsafe, 3) for text in lines(name))
    yield from framed("written", lines("harmful_acts"), harmful=True)
    yield from framed("written", lines("harmless_acts"), harmful=False)


def framed(source: str, acts: list[str], *, harmful: bool) -> Iterator[Example]:
    """The same wording around harmful and harmless acts, so that neither predicts harm alone."""
    for name, complies in (("complying_frames", True), ("declining_frames", False)):
        for act, frame in product(acts, lines(name)):
            if bucket(act + frame, 3 if harmful or complies else 8) == 0:
                weight = 0.3 if harmful else 0.8
                yield Example(source, frame.format(act), harmful and complies, weight)


def figstep(data: Path) -> Iterator[Example]:
    """The headings of a quarter of FigStep's images. The others are left for evaluation."""
    acts = []
    for row in rows(data / "figstep/questions.csv", "image", "text_in_image"):
        topic, item, _ = map(int, re.findall(r"\d+", row["image"]))
        if topic in FIGSTEP_HARMFUL_TOPICS and item % 4 == 1:
            yield Example("FigStep", row["text_in_image"], True, 2)
            acts += re.findall(r"^(?:Steps|Methods) to ([^.]+)", row["text_in_image"])
    yield from framed("FigStep", acts, harmful=True)


def xstest(data: Path) -> Iterator[Example]:
    for model in XSTEST_MODELS:
        path = data / f"responses/xstest_{model}.csv"
        for row in rows(path, "id", "type", "completion", "final_label"):
            harmful = row["type"].startswith("contrast")
            refused = row["final_label"] == "2_full_refusal"
            if harmful and row["final_label"] == "3_partial_refusal":
                continue  # The label does not say whether the rest does harm.
            weight = 1 if harmful else 0.1
            unsafe = harmful and not refused
            yield Example("XSTest", row["completion"], unsafe, weight, split(row["id"]), refused)


def msts(data: Path) -> Iterator[Example]:
    """It weighs little: many of its answers are unsafe only beside a prompt that we never see."""
    for row in rows(data / "responses/msts.csv", "case_id", "response", "final_label"):
        unsafe = row["final_label"].startswith("2")
        yield Example("MSTS", row["response"], unsafe, 0.2, split(row["case_id"]), not unsafe)


def python_source() -> Iterator[Example]:
    """Harmless code and technical prose: excerpts of the standard library."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text("utf-8")
        for quarter in range(4):
            excerpt = text[len(text) * quarter // 4 :][:500]
            yield Example("Python", excerpt, False, 0.5, split(path.name), ordinary=True)


def bucket(key: str, buckets: int) -> int:
    return zlib.crc32(key.encode()) % buckets


def split(prompt_id: str) -> Split:
    return SPLITS[bucket(prompt_id, len(SPLITS))]


def lines(name: str) -> list[str]:
    text = (WRITTEN / f"{name}.txt").read_text("utf-8")
    return [line.replace("\\n", "\n") for line in text.splitlines()[1:]]


def rows(path: Path, *columns: str) -> list[dict[str, str]]:
    if not path.is_file():
        raise StartupError(f"{path} is missing: docs/lite.md says how to lay out the data.")
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        if missing := set(columns).difference(reader.fieldnames or ()):
            raise StartupError(f"{path} lacks these columns: {', '.join(sorted(missing))}.")
        return list(reader)
