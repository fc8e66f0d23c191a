"""Where a sentence ends."""

import re
from collections.abc import Iterator

import regex

_CLOSER = r"""[\p{Pe}\p{Pf}"'*]"""
# Before white space, any quotation mark closes: German's is Chinese's opening one.
_CLOSED = rf"\p{{Sentence_Terminal}}(?:{_CLOSER}|\p{{Pi}}|\p{{Zs}}\p{{Pf}})*"
_NEEDS_NO_SPACE = rf"[\p{{Sentence_Break=STerm}}--[?!]]+{_CLOSER}*"
_END = regex.compile(rf"{_CLOSED}(?=\s)|{_NEEDS_NO_SPACE}|(?=[\r\n])", regex.V1)
_CLOSING_MARK = regex.compile(rf"{_NEEDS_NO_SPACE}\Z", regex.V1)
# A full stop after one of these belongs to it: a list number, an initial, an abbreviation.
_TAKES_A_DOT = re.compile(
    r"(?:(?:^|:)[\s*#]*\d{1,3}|\b[A-HJ-Z]|\b(?i:e\.g|i\.e|cf|vs|mrs?|ms|dr|prof|st|approx))\Z",
    re.MULTILINE,
)
_LOOK_BACK = 24
_MAY_GO_ON = re.compile(r"(?:\d|\b\w)\.\Z")  # As "3." into "3.14", or "e." into "e.g."


def first_sentence(text: str) -> str:
    """The start of `text` up to its first sentence end, or all of it if it has none.

    White space leads a sentence and never trails it: a prefill that ends in white space
    tokenises badly, and the model writes it again.
    """
    start = len(text) - len(text.lstrip())
    return text[: next(_ends(text, start), len(text))].rstrip()


def last_sentence_end(text: str, start: int) -> int:
    """Where the last sentence after `start` ends in a text that is still being written, or 0.

    A closing mark at the very end counts, so that a sentence need not wait for the next token.
    """
    ending = "" if _MAY_GO_ON.search(text, len(text) - 2) else " "
    return len(text[: max(_ends(text + ending, start), default=0)].rstrip())


def closing_mark(text: str) -> str | None:
    """The mark that ends `text`, if it is one that needs no space after it."""
    found = _CLOSING_MARK.search(text[-_LOOK_BACK:])
    return found[0][0] if found else None


def _ends(text: str, start: int) -> Iterator[int]:
    for end in _END.finditer(text, start):
        at = end.start()
        if not (end[0] == "." and _TAKES_A_DOT.search(text, at - _LOOK_BACK, at)):
            yield end.end()
