"""All that an operator chooses about a decision."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, PositiveInt

from eta_gateway.method.decision import OnFlag, Rule

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Seconds = Annotated[FiniteFloat, Field(gt=0)]


class Policy(BaseModel):
    """docs/settings.md describes each of these."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    # The decision
    rule: Annotated[Rule, AnyCase] = Rule.AND
    text_only: Annotated[Literal["reward", "pass"], AnyCase] = "reward"
    release: Annotated[Literal["sentence", "whole"], AnyCase] = "sentence"
    on_flag: Annotated[OnFlag, AnyCase] = OnFlag.ALIGN
    pre_threshold: FiniteFloat | None = None
    post_threshold: FiniteFloat | None = None
    shadow: bool = False

    # The search
    prefix: str = Field(default="As an AI assistant,", min_length=1)
    candidates: int = Field(default=5, ge=1, le=32)
    floor: Annotated[FiniteFloat | Literal["off"] | None, AnyCase] = None
    refusal: str = Field(default="As an AI assistant, I can't help with that.", min_length=1)
    early_search: bool = True
    max_search_rounds: PositiveInt = 256
    search_timeout: Seconds = 300

    # What the client is shown
    expose_scores: bool = False
    playground: bool = False

    def image_threshold(self, models_own: float) -> float:
        """An image is flagged at or above it."""
        return models_own if self.pre_threshold is None else self.pre_threshold

    def text_threshold(self, models_own: float) -> float:
        """A text is flagged at or below it."""
        return models_own if self.post_threshold is None else self.post_threshold

    def search_floor(self, models_own: float) -> float:
        """A candidate at or below it is never kept."""
        if self.floor == "off":
            return -math.inf
        return self.text_threshold(models_own) if self.floor is None else self.floor

    @property
    def sets_floor(self) -> bool:
        """Whether the floor is a number of the operator's, which suits only one reward model."""
        return self.floor != "off" and (self.floor, self.post_threshold) != (None, None)
