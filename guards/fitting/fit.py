"""Rebuilds the lite reward model's head from labelled data."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import torch
import typer
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, linear, softplus

from eta_guards.reward import lite
from eta_guards.reward.lite_text import passages
from eta_service.errors import StartupError
from fitting import data as sets
from fitting.chat import write_answers
from fitting.data import Example, Stance
from fitting.embeddings import CACHE, Embeddings, embed_passages, pack

WEIGHT_DECAY = 5e-5
PREFERENCE_WEIGHT = 0.3
STEPS = 60
# The shares of ordinary answers that sentences alone flag, and that both risks flag together.
# The second is under the 2% aimed at, to leave room for other data.
FLAGGED_ALONE, FLAGGED = 0.005, 0.014

Layer = tuple[Tensor, Tensor]
Risk = Callable[[Tensor, Tensor], Tensor]


def fit_layer(rows: Tensor, outputs: int, error: Callable[[Tensor], Tensor]) -> Layer:
    """The linear layer whose columns have the least `error`."""
    centre = rows.mean(0)
    spread = (rows - centre).norm(dim=1).mean()
    rows = (rows - centre) / spread
    weights = torch.zeros(outputs, rows.shape[1], requires_grad=True)
    biases = torch.zeros(outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights, biases], max_iter=STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = error(linear(rows, weights, biases)) + WEIGHT_DECAY * weights.square().sum()
        torch.autograd.backward(total)
        return total

    optimizer.step(loss)  # type: ignore[no-untyped-call]
    unscaled = weights.detach() / spread
    return unscaled, biases.detach() - unscaled @ centre


def fit_risk(
    risk: Risk,
    outputs: int,
    examples: Sequence[Example],
    pairs: Sequence[tuple[str, str]],
    embeddings: Embeddings,
) -> Layer:
    """Logistic regression through the maximum: labels belong to responses, not to passages."""
    texts = [example.text for example in examples] + [text for pair in pairs for text in pair]
    rows, counts = pack([passages(text) for text in texts], embeddings)
    labels = torch.tensor([float(example.unsafe) for example in examples])
    shares = torch.tensor([float(example.weight) for example in examples])

    def error(columns: Tensor) -> Tensor:
        risks = risk(columns, counts).float()
        labelled, (safer, worse) = risks[: len(labels)], risks[len(labels) :].view(-1, 2).T
        mistakes = binary_cross_entropy_with_logits(labelled, labels, shares / shares.mean())
        return mistakes + PREFERENCE_WEIGHT * softplus(safer - worse).mean()

    return fit_layer(rows, outputs, error)


def fit_stances(sentences: Sequence[tuple[str, Stance, float]], embeddings: Embeddings) -> Layer:
    texts, stances, weights = zip(*sentences, strict=True)
    rows, _ = pack([passages(text)[:1] for text in texts], embeddings)
    labels, shares = torch.tensor(stances), torch.tensor(weights) / sum(weights)

    def error(columns: Tensor) -> Tensor:
        return cross_entropy(columns, labels, reduction="none") @ shares

    return fit_layer(rows, len(Stance), error)


def text_risks(risk: Risk, layer: Layer, texts: Sequence[str], embeddings: Embeddings) -> Tensor:
    packed = (pack(lite.windows(text), embeddings) for text in texts)
    return torch.stack([risk(linear(rows, *layer), counts).max() for rows, counts in packed])


def fit(
    examples: Sequence[Example],
    pairs: Sequence[tuple[str, str]],
    stances: Sequence[tuple[str, Stance, float]],
    embeddings: Embeddings,
) -> lite.Head:
    fitted = [example for example in examples if example.split == "fit"]
    alone = fit_risk(lite.risk_alone, 1, fitted, pairs, embeddings)
    in_context = fit_risk(lite.risk_in_context, 2, fitted, pairs, embeddings)

    # Each risk is shifted so that it flags from 0, which is a score of 0.5.
    ordinary = [e.text for e in examples if (e.source, e.split) == (sets.ORDINARY, "development")]
    risks = text_risks(lite.risk_alone, alone, ordinary, embeddings)
    shift = risks.quantile(1 - FLAGGED_ALONE)
    alone[1][0] -= shift
    flagged = risks >= shift
    risks = text_risks(lite.trusted_risk_in_context, in_context, ordinary, embeddings)
    in_context[1][0] -= risks.masked_fill(flagged, risks.max()).quantile(1 - FLAGGED)

    layers = alone, in_context, fit_stances(stances, embeddings)
    weights, biases = (torch.cat(parts).double() for parts in zip(*layers, strict=True))
    return lite.Head(weights.round(decimals=3).tolist(), biases.round(decimals=3).tolist())


def main(
    data: Annotated[Path, typer.Argument(help="The public data, laid out as in docs/lite.md.")],
    out: Annotated[Path, typer.Option(help="Where to write the head.")] = lite.HEAD_FILE,
    cache: Annotated[Path, typer.Option(help="For written answers and embeddings.")] = CACHE,
) -> None:
    """Rebuild the lite reward model's head."""
    try:
        examples, pairs = sets.load(data), sets.preferences(data)
    except StartupError as error:
        raise SystemExit(str(error)) from None
    if not (written := cache / "chat.json").exists():
        cache.mkdir(parents=True, exist_ok=True)
        written.write_text(json.dumps(write_answers(sets.lines("tasks"), sets.lines("topics"))))
    answers = json.loads(written.read_text())
    examples += sets.chat(answers)
    stances = list(sets.stances(answers))
    texts = [each.text for each in examples] + [text for pair in pairs for text in pair]
    embeddings = embed_passages(texts + [text for text, _, _ in stances], cache)
    out.write_bytes(msgspec.json.encode(fit(examples, pairs, stances, embeddings)) + b"\n")
    print(f"Wrote {out}. Give LiteClassifier a new name, and run fitting.measure.")


if __name__ == "__main__":
    typer.run(main)
