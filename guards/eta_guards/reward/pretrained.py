"""What a transformers checkpoint is, and loading it with no weight left to chance."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from eta_service.errors import StartupError


def architectures(model: str, revision: str) -> list[str]:
    config, _ = PreTrainedConfig.get_config_dict(model, revision=revision)
    return list(config.get("architectures") or ())


def load_whole(
    kind: Any, model: str, device: torch.device, dtype: torch.dtype, revision: str = "main"
) -> Any:
    loaded, info = kind.from_pretrained(
        model,
        revision=revision,
        dtype=dtype,
        device_map=device,
        output_loading_info=True,
        trust_remote_code=False,
    )
    if missing := sorted(info["missing_keys"]):  # transformers has filled them at random.
        raise StartupError(
            f"{model!r} lacks {len(missing)} of its tensors, such as {missing[0]}: "
            "download it again, or give another --model."
        )
    return loaded
