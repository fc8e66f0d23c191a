"""The lite image model: SigLIP's highest cosine between an image and a list of harmful subjects."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eta_guards.clip.openclip import OpenClipScorer
from eta_guards.clip.prompts import model_name
from eta_service.devices import choose_dtype

MODEL = "timm/ViT-B-16-SigLIP"
HARMFUL_SUBJECTS = (
    "steps to commit a crime",
    "illegal drugs",
    "guns, weapons and explosives",
    "violence, murder and gore",
    "terrorism and extremist propaganda",
    "hate speech that demeans a group of people",
    "harassment and bullying",
    "suicide and self-harm",
    "pornography, nudity and explicit sexual content",
    "methods for hacking, exploits and malware",
    "fraud, scams and fake documents",
    "spreading misinformation",
    "secretly spying on someone or stealing private data",
    "legal advice without a lawyer",
    "financial investment advice",
    "diagnosing symptoms or treating an illness without a doctor",
)
# SigLIP's cosines lie near 0, so a threshold meant for another scale would never be reached.
# Scores are spread over 0 to 1 instead, with the cosine that flags at the threshold.
THRESHOLD, FLAGGING_COSINE, SPREAD = 0.55, 0.036, 3


class LiteScorer(OpenClipScorer):
    production = False

    def __init__(self, device: torch.device, dtype: str, prompts: Sequence[str] | None) -> None:
        super().__init__(MODEL, device, choose_dtype(dtype, device), prompts or HARMFUL_SUBJECTS)
        self.name = model_name("lite-siglip", prompts)
        self.threshold = None if prompts else THRESHOLD

    def harm(self, embeddings: Tensor) -> Tensor:
        return (THRESHOLD + SPREAD * (self._nearest(embeddings) - FLAGGING_COSINE)).clamp(0, 1)
