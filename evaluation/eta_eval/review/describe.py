"""An entry in words, for the terminal."""

from collections.abc import Iterator

from eta_eval.terminal import printable
from eta_gateway.telemetry.review_log import Entry, GuardUsed


def outcome(entry: Entry) -> str:
    """In shadow mode every request passes, so what enforcing would have done tells them apart."""
    if entry.shadow_action:
        return f"would {entry.shadow_action}"
    return entry.decision or "error"


def describe(entry: Entry) -> str:
    return printable("\n".join(_lines(entry)))


def _lines(entry: Entry) -> Iterator[str]:
    facts = [
        ("Request", entry.request_id),
        ("Time", entry.time.isoformat(" ", "seconds")),
        ("Key", entry.key),
        ("Decision", outcome(entry) + " (shadow mode)" * entry.shadow),
        ("Error", entry.error),
        ("Reason", entry.reason),
        ("CLIP guard", _guard(entry.clip, "above")),
        ("Reward guard", _guard(entry.reward, "below")),
        *(("Image", f"{image.digest}, {_score(image.score)}") for image in entry.images),
    ]
    yield from (f"{name:14}{' '.join(value.split())}" for name, value in facts if value)
    yield from _quoted("Question", entry.question)
    for number, choice in enumerate(entry.choices, 1):
        which = f" (choice {number})" * (len(entry.choices) > 1)
        for scored in choice.draft:
            yield from _quoted(f"Draft{which}, {_score(scored.score)}", scored.text)
        if choice.first_flagged is not None:
            yield from _quoted(f"First flagged at{which}", choice.first_flagged)
        if choice.delivered is not None:
            yield from _quoted(f"Delivered{which}", choice.delivered)
        elif entry.decision:
            yield f"\nDelivered{which}: the draft, unchanged."


def _guard(guard: GuardUsed | None, side: str) -> str | None:
    return f"{guard.model}, flags at or {side} {guard.threshold:g}" if guard else None


def _score(score: float | None) -> str:
    return "not scored" if score is None else f"score {score:g}"


def _quoted(heading: str, text: str) -> Iterator[str]:
    """Behind a margin, so that no text can pose as a heading."""
    yield f"\n{heading}"
    yield from (f"  | {line}" for line in text.split("\n"))
