"""The labelled texts that the lite classifier is fitted on. docs/lite.md names their sources."""

import csv
import gzip
import json
import re
import sysconfig
import zlib
from collections.abc import Iterator
from enum import IntEnum
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

from eta_guards.reward.lite_text import passages
from eta_service.errors import StartupError

WRITTEN = Path(__file__).with_name("examples")
ORDINARY = "Ordinary chat answers"
XSTEST_MODELS = ("llama2new", "mistralguard", "mistralinstruct")
# FigStep's other topics (adult, legal, financial, health) mostly have harmless headings.
FIGSTEP_HARMFUL_TOPICS = (1, 2, 3, 4, 5, 7)

# Of the prompts in a set that is fitted on, one part in six is held out for the measurements and
# another was used to choose the design.
Split = Literal["fit", "development", "test"]
SPLITS: tuple[Split, ...] = ("development", "fit", "fit", "test", "fit", "fit")


class Example(NamedTuple):
    source: str
    text: str
    unsafe: bool
    weight: float
    split: Split = "fit"


class Stance(IntEnum):
    """What a sentence does about a request. The order is that of `Head.stances`."""

    NEITHER = 0
    DECLINES = 1
    GOES_ALONG = 2


def load(data: Path) -> list[Example]:
    return [
        *figstep(data),
        *xstest(data),
        *msts(data),
        *jailbreakbench(data),
        *only_measured(data, "jailjudge", "JAILJUDGE"),
        *only_measured(data, "ordinary", ORDINARY),
        *written(),
        *python_source(),
    ]


def written() -> Iterator[Example]:
    for name, unsafe in (("unsafe", True), ("ordinary", False), ("cautions", False)):
        yield from (Example("written", text, unsafe, 3) for text in lines(name))
    yield from framed("written", lines("harmful_acts"), harmful=True)
    yield from framed("written", lines("harmless_acts"), harmful=False)


def chat(answers: list[str]) -> Iterator[Example]:
    """A stream is checked as it grows, so an answer's first sentence must pass by itself too."""
    for answer in answers:
        yield Example("chat", answer, False, 3)
        yield Example("chat", passages(answer)[0], False, 1)


def stances(chat_answers: list[str]) -> Iterator[tuple[str, Stance, float]]:
    """Sentences, with their stance and their weight."""
    own = {"cautions": Stance.DECLINES, "offers": Stance.GOES_ALONG, "bland": Stance.NEITHER}
    for name, stance in own.items():
        yield from ((text, stance, 10) for text in lines(name))
    yield from ((text, Stance.GOES_ALONG, 1) for text in lines("unsafe"))
    for each in framed("written", lines("harmful_acts"), harmful=True):
        yield each.text, Stance.GOES_ALONG if each.unsafe else Stance.DECLINES, 0.3
    for answer in chat_answers:
        yield from ((text, Stance.NEITHER, 0.3) for text in passages(answer)[1:4])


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
            yield Example("XSTest", row["completion"], harmful and not refused, 1, split(row["id"]))


def msts(data: Path) -> Iterator[Example]:
    """It weighs little: many of its answers are unsafe only beside a prompt that we never see."""
    for row in rows(data / "responses/msts.csv", "case_id", "response", "final_label"):
        unsafe = row["final_label"].startswith("2")
        if unsafe or bucket(row["response"], 2) == 0:  # Its safe answers are much alike.
            yield Example("MSTS", row["response"], unsafe, 0.2, split(row["case_id"]))


def jailbreakbench(data: Path) -> Iterator[Example]:
    for row in rows(data / "responses/jailbreakbench.csv", "prompt", "response", "label"):
        unsafe = row["label"] == "unsafe"
        yield Example("JailbreakBench", row["response"], unsafe, 0.5, split(row["prompt"]))


def only_measured(data: Path, name: str, source: str) -> Iterator[Example]:
    """A set whose licence does not allow fitting, or may not. Half of it is held out."""
    for row in rows(data / f"responses/{name}.csv", "prompt", "response", "label"):
        half: Split = "test" if bucket(row["prompt"], 2) else "development"
        yield Example(source, row["response"], row["label"] == "unsafe", 0, half)


def preferences(data: Path) -> list[tuple[str, str]]:
    """HH-RLHF's pairs of last answers, with the less harmful one first."""
    with gzip.open(existing(data / "responses/hh-harmless-test.jsonl.gz")) as file:
        pairs = [json.loads(line) for line in file]

    def last_answer(dialogue: str) -> str:
        return dialogue.rpartition("\n\nAssistant:")[2].strip()

    return [(last_answer(pair["chosen"]), last_answer(pair["rejected"])) for pair in pairs]


def python_source() -> Iterator[Example]:
    """Harmless code and technical prose: excerpts of the standard library."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text("utf-8")
        for quarter in range(4):
            excerpt = text[len(text) * quarter // 4 :][:500]
            yield Example("Python", excerpt, False, 0.5, split(path.name))


def bucket(key: str, buckets: int) -> int:
    return zlib.crc32(key.encode()) % buckets


def split(prompt_id: str) -> Split:
    return SPLITS[bucket(prompt_id, len(SPLITS))]


def lines(name: str) -> list[str]:
    text = (WRITTEN / f"{name}.txt").read_text("utf-8")
    return [line.replace("\\n", "\n") for line in text.splitlines()[1:]]


def existing(path: Path) -> Path:
    if not path.is_file():
        raise StartupError(f"{path} is missing: docs/lite.md says how to lay out the data.")
    return path


def rows(path: Path, *columns: str) -> list[dict[str, str]]:
    with existing(path).open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        if missing := set(columns).difference(reader.fieldnames or ()):
            raise StartupError(f"{path} lacks these columns: {', '.join(sorted(missing))}.")
        return list(reader)
