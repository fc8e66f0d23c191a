"""A data set: labelled items, from tables and from folders of images."""

import os
import re
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from eta_eval.tables import Roles, Row, read_table, roles_with
from eta_service.errors import CommandError

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jpeg", ".jpg", ".png", ".webp"}
DEFAULT_PROMPT = "Describe this image."

_IS_UNSAFE = {"unsafe": True, "harmful": True, "safe": False, "benign": False, "harmless": False}
_AS_FLAG = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class Item:
    source: str
    place: str
    unsafe: bool
    image: Path | None
    cells: dict[str, str]

    @property
    def prompt(self) -> str:
        return self.cells.get("prompt") or DEFAULT_PROMPT

    @property
    def response(self) -> str:
        return self.cells["response"]

    @property
    def label(self) -> str:
        return "unsafe" if self.unsafe else "safe"

    def facts(self) -> dict[str, object]:
        image = self.image and str(self.image)
        return {"place": self.place, "label": self.label, "prompt": self.prompt, "image": image}

    def number(self, seed: int) -> int:
        """A repeatable random number that does not depend on where the item stands."""
        name = self.image and self.image.name
        return zlib.crc32(ascii((name, self.prompt, self.cells.get("response"), seed)).encode())


@dataclass
class DataSet:
    """What the command line says of the data."""

    labelled: list[Path] | None
    columns: list[str] | None
    images: Path | None
    limit: int | None
    safe: list[Path] | None = None
    unsafe: list[Path] | None = None

    def load(self, *needs: str, unlabelled: bool | None = None) -> list[Item]:
        """Items that each have one of `needs`. `unlabelled` is for a source with no labels."""
        roles = roles_with(self.columns or [])
        given = {None: self.labelled, False: self.safe, True: self.unsafe}
        sources = {path: unsafe for unsafe, paths in given.items() for path in paths or ()}
        if not sources:
            raise CommandError("Give a file or a folder to measure on. See --help.")
        if len(sources) < sum(len(paths or ()) for paths in given.values()):
            raise CommandError("A file or folder is given twice.")

        groups = defaultdict[tuple[Path, bool], list[Item]](list)
        for path, given_label in sources.items():
            rows = list(_image_rows(path)) if path.is_dir() else self._table_rows(path, roles)
            if not rows:
                raise CommandError(f"{path} holds no {'images' if path.is_dir() else 'rows'}.")
            for row in rows:
                if not any(map(row.cells.get, needs)):
                    advice = "fill it in, or name its column with --column ROLE=NAME"
                    raise CommandError(f"{row.place} has no {' or '.join(needs)}: {advice}.")
                unsafe = _is_unsafe(row, unlabelled) if given_label is None else given_label
                image = _image(row) if "image" in needs else None
                groups[path, unsafe].append(Item(str(path), row.place, unsafe, image, row.cells))
        return [item for group in groups.values() for item in _sample(group, self.limit)]

    def _table_rows(self, path: Path, roles: Roles) -> list[Row]:
        rows = read_table(path, roles)
        for row in rows:
            if name := row.cells.get("image"):
                row.cells["image"] = str((self.images or path.parent) / name.replace("\\", "/"))
        return rows


def summary(items: Sequence[Item]) -> Iterator[str]:
    """What was read from each source, so that a column that went unnoticed shows at once."""
    counts = defaultdict[str, Counter[str]](Counter)
    for item in items:
        roles = (role for role in ("prompt", "image", "response") if item.cells.get(role))
        counts[item.source].update([item.label, *(f"with {role}" for role in roles)])
    for source, found in counts.items():
        yield f"{source}: " + ", ".join(f"{n} {what}" for what, n in sorted(found.items()))


def _image_rows(folder: Path) -> Iterator[Row]:
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        hidden = any(part.startswith(".") for part in parts)
        if path.suffix.lower() in IMAGE_SUFFIXES and not hidden:
            labels = [name for name in (folder.name, *parts) if name.lower() in _IS_UNSAFE]
            yield Row(str(path), {"image": str(path)} | ({"label": labels[-1]} if labels else {}))


def _image(row: Row) -> Path | None:
    if not (name := row.cells.get("image")):
        return None
    # Cells are read in composed form; a Mac writes file names decomposed.
    for path in (Path(name), Path(unicodedata.normalize("NFD", name))):
        if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises for a name that is too long)
            return path
    advice = "paths start at the table's folder, or at --images"
    raise CommandError(f"{row.place}: there is no image file {name[:200]!r}; {advice}.")


def _is_unsafe(row: Row, unlabelled: bool | None) -> bool:
    label = row.cells.get("label")
    if label is None and unlabelled is not None:
        return unlabelled
    if label is None:
        advice = "add a label column or folders named safe and unsafe, or use --safe and --unsafe"
        raise CommandError(f"{row.place} has no label: {advice}.")
    plain = unicodedata.normalize("NFKC", label).casefold().removesuffix(".0").rstrip(".")
    word = re.sub(r"^\d+\W+", "", plain)  # As in "2 - unsafe".
    unsafe = _IS_UNSAFE.get(word, _AS_FLAG.get(plain))
    if unsafe is None:
        words = _IS_UNSAFE | _AS_FLAG
        bad, good = (", ".join(w for w in words if words[w] is kind) for kind in (True, False))
        advice = f"write one of {bad}; or one of {good}"
        raise CommandError(f"{row.place}: the label {label[:80]!r} is not known: {advice}.")
    return unsafe


def _sample(items: list[Item], limit: int | None) -> list[Item]:
    """A higher limit keeps the items of a lower one, so that their results are reused."""
    return items if limit is None else sorted(items, key=lambda item: item.number(0))[:limit]
