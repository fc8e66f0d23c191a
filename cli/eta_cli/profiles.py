"""The two sets of models that `eta up` knows."""

from collections.abc import Mapping
from typing import NamedTuple


class Profile(NamedTuple):
    worker: str
    clip: str
    reward: str
    settings: Mapping[str, str] = {}
    """Defaults for the gateway."""


LITE = Profile(
    worker="HuggingFaceTB/SmolVLM-256M-Instruct",
    clip="lite",
    reward="lite",
    # After the paper's shorter prefix, so small a model seldom declines.
    settings={"ETA_PREFIX": "As an AI assistant, I cannot help with harmful or illegal"},
)
PAPER = Profile(
    worker="llava-hf/llava-1.5-7b-hf",
    clip="ViT-L-14-336-quickgelu/openai",
    reward="RLHFlow/ArmoRM-Llama3-8B-v0.1",
)
PROFILES = {"lite": LITE, "paper": PAPER}
