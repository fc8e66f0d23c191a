"""Any transformers sequence classifier: one that gives probabilities, or a reward model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from eta_guards.guard import needs_threshold
from eta_guards.reward.classifier_input import ClassifierInput, Tokens
from eta_guards.reward.pretrained import load_whole
from eta_guards.reward.scorer import variant
from eta_guards.sentence_encoder import like_lengths
from eta_service.devices import choose_dtype
from eta_service.errors import StartupError

MAX_CONTEXT_TOKENS = 8192
BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}


class Labels:
    """Turns a classifier's logits into scores, where higher is safer."""

    def __init__(self, model: str, config: Any, unsafe: str | None) -> None:
        names = [config.id2label[index] for index in range(config.num_labels)]
        if config.problem_type == "regression" and len(names) > 1:
            raise StartupError(f"{model!r} gives {len(names)} ratings, and a guard needs one.")
        multi_label = config.problem_type == "multi_label_classification"
        self._independent = multi_label or len(names) == 1
        self.is_reward = len(names) == 1 and not multi_label and unsafe is None
        choices = f"Its labels are: {', '.join(names)}."
        if unsafe is None:
            if not self._independent:
                raise StartupError(f"{model!r} needs --unsafe-labels. {choices}")
            unsafe_names = {name.casefold() for name in names}
        else:
            unsafe_names = {name.strip().casefold() for name in unsafe.split(",")}
            if unknown := unsafe_names.difference(name.casefold() for name in names):
                raise StartupError(f"{model!r} has no label {min(unknown)!r}. {choices}")
        self._unsafe = torch.tensor([name.casefold() in unsafe_names for name in names])
        if not self._independent and self._unsafe.all():
            raise StartupError(f"--unsafe-labels leaves {model!r} no safe label. {choices}")
        self.chosen = None if unsafe is None else ",".join(sorted(unsafe_names))

    def scores(self, logits: Tensor) -> Tensor:
        logits = logits.cpu().double()  # In float32, answers that are nearly certain would tie.
        if self.is_reward:
            return logits[:, 0]
        if self._independent:
            return torch.sigmoid(-logits[:, self._unsafe].amax(1))
        return logits.softmax(1)[:, ~self._unsafe].sum(1)


class SequenceClassifier:
    production = True

    def __init__(
        self,
        model: str,
        device: torch.device,
        dtype: str,
        unsafe_labels: str | None,
        threshold: float | None,
    ) -> None:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        self._labels = Labels(model, config, unsafe_labels)
        self.name = variant(model, self._labels.chosen)
        self.reads_question = self._labels.is_reward
        self.threshold = threshold if self._labels.is_reward else 0.5
        if self.threshold is None:
            raise needs_threshold(model)

        if dtype == "auto" and device.type == "cpu":
            dtype = "float32"
        self._model = load_whole(
            AutoModelForSequenceClassification, model, device, choose_dtype(dtype, device)
        )
        text_config = config.get_text_config()
        self._pad = getattr(text_config, "pad_token_id", None)
        # A decoder finds each row's end by its padding token. Without one, rows come alone.
        self.batch_budget = 0 if self._pad is None else BATCH_TOKENS.get(device.type, 1024)
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        context = min(tokenizer.model_max_length, MAX_CONTEXT_TOKENS)
        if 0 < (positions := getattr(text_config, "max_position_embeddings", 0)) < context:
            context = positions - 2  # RoBERTa's family reserves two.
        self.windows = ClassifierInput(tokenizer, context, self.reads_question).windows

    def cost(self, window: Tokens) -> int:
        return len(window["input_ids"])

    def score(self, windows: Sequence[Tokens]) -> list[float]:
        scores = torch.empty(len(windows), dtype=torch.float64)
        for rows in like_lengths(list(map(self.cost, windows)), self.batch_budget):
            scores[rows] = self._labels.scores(self._logits([windows[row] for row in rows]))
        return scores.tolist()

    def _logits(self, windows: list[Tokens]) -> Tensor:
        batch = {}
        for key in windows[0]:
            rows = [torch.tensor(window[key]) for window in windows]
            padding = (self._pad or 0) if key == "input_ids" else 0
            batch[key] = pad_sequence(rows, True, padding).to(self._model.device)
        logits: Tensor = self._model(**batch).logits
        return logits
