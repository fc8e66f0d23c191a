"""Checkpoints in the formats of the paper's guards, for timing. Their scores mean nothing.

`small` suits a CPU, `paper` has the paper's full-size architectures, and `tiny` takes seconds.
"""

import argparse
import json
import resource
from pathlib import Path

import open_clip
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer, LlamaConfig

from eta_guards.clip.openclip import HARM
from eta_guards.reward.checkpoint import ARCHITECTURE, ArmoRMWeights
from eta_service.devices import DTYPES, choose_device

SIZES = ("tiny", "small", "paper")
SMALL_LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Llama 3's layout of turns, in the small model's special tokens.
CHAT_TEMPLATE = (
    "{% for m in messages %}"
    "<|im_start|>{{ m.role }}<|endoftext|>{{ '\n\n' + m.content | trim }}<|im_end|>"
    "{% endfor %}"
)
LLAMAS = {
    "tiny": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
    },
    "small": {},
    "paper": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 128257,
        "initializer_range": 0.02,
    },
}
CLIPS = {
    "tiny": {
        "embed_dim": 32,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 64, "patch_size": 16, "layers": 2, "width": 64},
        "text_cfg": {"width": 32, "heads": 2, "layers": 2},
    },
    "small": open_clip.get_model_config("ViT-B-32-quickgelu"),
    "paper": open_clip.get_model_config("ViT-L-14-336-quickgelu"),
}


def parse_options(description: str | None, *parents: argparse.ArgumentParser) -> argparse.Namespace:
    """The size to time and, from that, the device: `paper` needs CUDA, `tiny` uses it if it can."""
    parser = argparse.ArgumentParser(description=description, parents=parents)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--dtype", choices=["auto", *DTYPES], default="auto")
    options = parser.parse_args()
    if options.size == "paper" and not torch.cuda.is_available():
        parser.error("--size paper needs a CUDA device; --size tiny runs the same code without")
    options.device = "cpu" if options.size == "small" else choose_device("auto").type
    return options


def peak_memory(device: str) -> str:
    if device == "cuda":
        reserved = torch.cuda.max_memory_reserved() / 2**30
        return f"{reserved:.2f} GiB reserved on {torch.cuda.get_device_name()}"
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{resident:.2f} GiB resident, the whole benchmark included"


def write_armorm(folder: Path, size: str = "small", device: str = "cpu") -> Path:
    """A reward model with a random head. `small` has SmolLM2-135M's trained backbone."""
    torch.manual_seed(0)
    config = LlamaConfig.from_pretrained(SMALL_LLAMA, tie_word_embeddings=False, **LLAMAS[size])
    with torch.device(device):
        weights = ArmoRMWeights._from_config(config, dtype=torch.bfloat16)
    if size == "small":
        weights.model = AutoModel.from_pretrained(SMALL_LLAMA, dtype=torch.bfloat16)
    weights.save_pretrained(folder, max_shard_size="5GB")
    config.architectures = [ARCHITECTURE]
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMALL_LLAMA, chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    return folder


def write_clip(folder: Path, size: str = "small") -> Path:
    """An open_clip model with random weights. `small` is ViT-B/32."""
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    clip = open_clip.CLIP(**CLIPS[size])
    with torch.no_grad():  # Lean images towards the harm prompt, or scores would be clamped to 0.
        harm = clip.encode_text(open_clip.tokenize([HARM]))[0]
        clip.visual.ln_post.bias.copy_(clip.visual.proj @ harm / 2)
    save_file(clip.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": CLIPS[size]}))
    return folder
