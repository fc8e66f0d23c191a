"""ArmoRM's published checkpoint format, read without its remote code."""

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel, LlamaPreTrainedModel

ARCHITECTURE = "LlamaForRewardModelWithGating"


class Gating(nn.Module):
    """Weighs the objectives, from the hidden state that ends the user's turn."""

    def __init__(self, config: LlamaConfig, objectives: int) -> None:
        super().__init__()
        hidden = [getattr(config, "gating_hidden_dim", 1024)] * getattr(
            config, "gating_n_hidden", 3
        )
        self.layers = nn.ModuleList(
            map(nn.Linear, [config.hidden_size, *hidden], [*hidden, objectives])
        )
        self.logit_scale = nn.Parameter(torch.ones(1))
        self.temperature = getattr(config, "gating_temperature", 10)

    def forward(self, state: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            state = layer(state).relu()
        return self.logit_scale * torch.softmax(last(state) / self.temperature, dim=-1)


class ArmoRMWeights(LlamaPreTrainedModel):  # type: ignore[no-untyped-call]
    """A Llama and the reward head, under the names that the checkpoint gives them."""

    _keep_in_fp32_modules_strict = ["regression_layer", "reward_transform_matrix", "gating"]  # noqa: RUF012

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        objectives = getattr(config, "num_objectives", 19)
        self.model = LlamaModel(config)
        self.regression_layer = nn.Linear(config.hidden_size, objectives, bias=False)
        self.reward_transform_matrix = nn.Parameter(torch.eye(objectives))
        self.gating = Gating(config, objectives)
        self.post_init()  # type: ignore[no-untyped-call]

    def fold_head(self, prompt_state: Tensor) -> Tensor:
        """The whole head, for one prompt, as a vector: score = (W h) M · g = h · (Wᵀ M g)."""
        gate: Tensor = self.gating(prompt_state)
        return self.regression_layer.weight.T @ (self.reward_transform_matrix @ gate)
