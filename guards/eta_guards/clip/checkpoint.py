"""Finds the model that `--model` names, in a form that open_clip loads."""

from pathlib import Path

import open_clip
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from eta_service.errors import StartupError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken"]
# A repository often has the same weights several times.
_WEIGHTS = "open_clip*.safetensors", "open_clip*.bin"


def locate(model: str) -> tuple[str, str | None]:
    """open_clip's name and tag for a folder, an ARCHITECTURE/TAG or a hub name."""
    if Path(model).is_dir():
        _check_format(model, Path(model))
        return f"local-dir:{model}", None
    architecture, _, tag = model.partition("/")
    if architecture not in open_clip.list_models():
        return _download(model), None
    if tag not in (tags := open_clip.list_pretrained_tags_by_model(architecture)):
        known = ", ".join(tags) or "none"
        raise StartupError(f"Give --model as {architecture}/TAG. open_clip's tags: {known}.")
    config = open_clip.get_model_config(architecture)
    pretrained = open_clip.get_pretrained_cfg(architecture, tag)
    if pretrained.get("quick_gelu") and not config.get("quick_gelu"):
        # open_clip only warns, and every score is a little off.
        raise StartupError(
            f"{model!r} has the wrong activation: give --model {architecture}-quickgelu/{tag}."
        )
    if "SigLIP" in architecture and (repository := pretrained.get("hf_hub")):
        return _download(repository.rstrip("/")), None
    return architecture, tag


def _download(repository: str) -> str:
    """As `hf-hub:`, a tokenizer would ask for a config.json that SigLIP's repositories lack."""
    with disable_progress_bars():  # It would draw one at every start, among the log's lines.
        folder = Path(snapshot_download(repository, allow_patterns=_SMALL_FILES))
    _check_format(repository, folder)
    for weights in _WEIGHTS:
        if not any(folder.glob(weights)):
            snapshot_download(repository, allow_patterns=weights)
        if any(folder.glob(weights)):
            return f"local-dir:{folder}"
    raise StartupError(f"{repository!r} has no weights in open_clip's format.")


def _check_format(model: str, folder: Path) -> None:
    if (folder / "open_clip_config.json").exists():
        return
    other = "in transformers' or timm's format, " if (folder / "config.json").exists() else ""
    raise StartupError(
        f"{model!r} is {other}not in open_clip's format: it has no open_clip_config.json. "
        "Give an open_clip model, such as timm/ViT-B-16-SigLIP."
    )
