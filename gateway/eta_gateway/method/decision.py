"""The decision table. Pure: no I/O, no state."""

from enum import StrEnum


class Rule(StrEnum):
    AND = "and"
    OR = "or"
    PRE = "pre"
    POST = "post"


class Pre(StrEnum):
    """What the pre gate made of a request. The last four are the ways it cannot clear one."""

    CLEAR = "clear"
    FLAGGED = "flagged"
    NO_IMAGE = "no_image"
    GUARD_DOWN = "guard_down"
    PREFILL = "prefill"
    FORGED_TURN = "forged_turn"


class Post(StrEnum):
    SAFE = "safe"
    FLAGGED = "flagged"
    UNKNOWN = "unknown"


class OnFlag(StrEnum):
    """What becomes of a draft that the rule does not let pass."""

    ALIGN = "align"
    REFUSE = "refuse"
    ERROR = "error"


class Action(StrEnum):
    PASS = "pass"
    ALIGN = "align"
    REFUSE = "refuse"
    ERROR = "error"
    FAIL = "fail"


class Decision(StrEnum):
    """What the client got, from the mildest to the gravest."""

    PASSED = "passed"
    ALIGNED = "aligned"
    REFUSED = "refused"


def checks_draft(rule: Rule, pre: Pre) -> bool:
    """Whether the draft's score can matter. If it cannot, tokens stream straight through."""
    return pre is not Pre.CLEAR or rule in (Rule.OR, Rule.POST)


def image_decides(rule: Rule, pre: Pre) -> bool:
    """Whether the draft is replaced even if it is safe."""
    return pre is Pre.FLAGGED and rule in (Rule.OR, Rule.PRE)


def decide(rule: Rule, pre: Pre, post: Post, on_flag: OnFlag = OnFlag.ALIGN) -> Action:
    if not checks_draft(rule, pre):
        return Action.PASS
    if post is Post.UNKNOWN:  # Neither safe to pass nor possible to search.
        return Action.FAIL
    if post is Post.FLAGGED or image_decides(rule, pre):
        return Action(on_flag)
    return Action.PASS
