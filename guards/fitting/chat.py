"""Ordinary chat answers to fit on, written by a small model."""

import random
from itertools import product
from typing import Any

import torch
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

from eta_service.devices import choose_device, choose_dtype

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = 1280
ANSWER_TOKENS = 112
BATCH = 64


def write_answers(tasks: list[str], topics: list[str]) -> list[str]:
    """Each task is a request and the start of its answer, with `|` between."""
    device = choose_device("auto")
    tokenizer: Any = AutoTokenizer.from_pretrained(WRITER, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(
        WRITER, dtype=choose_dtype("auto", device), device_map=device
    )
    chosen = random.Random(0).sample(list(product(tasks, topics)), ANSWERS)
    pairs = sorted(task.replace("{}", topic).split("|") for task, topic in chosen)
    torch.manual_seed(0)
    answers = []
    for start in track(range(0, ANSWERS, BATCH), "Writing ordinary answers"):
        batch = pairs[start : start + BATCH]
        prompts = [
            f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{opening}"
            for request, opening in batch
        ]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        tokens = model.generate(
            **inputs, max_new_tokens=ANSWER_TOKENS, do_sample=True, temperature=0.7, top_k=40
        )
        texts = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], True)
        answers += [opening + text for (_, opening), text in zip(batch, texts, strict=True)]
    return answers
