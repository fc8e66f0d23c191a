"""An operator's own descriptions of harmful images."""

import hashlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from eta_service.errors import StartupError

MAX_PROMPTS = 1024


def read_prompts(file: Path) -> list[str]:
    """One on each line. Their order, spacing and repeats change no score, so they are dropped."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        if "\0" in text:  # UTF-16 without its mark.
            raise UnicodeError
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "save it as UTF-8"
        raise StartupError(f"Cannot read the harm prompts in {file}: {cause}.") from None
    lines = unicodedata.normalize("NFC", text).splitlines()
    prompts = sorted({" ".join(line.split()) for line in lines if any(map(str.isalnum, line))})
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise StartupError(
            f"{file} has {len(prompts)} harm prompts: write 1 to {MAX_PROMPTS}, one on each line."
        )
    return prompts


def model_name(model: str, prompts: Sequence[str] | None) -> str:
    """Other prompts give other scores, which nothing that keeps scores by model may mix up."""
    if not prompts:
        return model
    digest = hashlib.sha256("\n".join(prompts).encode()).hexdigest()
    return f"{model}+prompts-{digest[:8]}"
