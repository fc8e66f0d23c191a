"""Rebuilds the lite classifier's weights and threshold from labelled data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import torch
import typer
from rich.progress import track
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from eta_guards.reward.lite import ENCODER, HEAD_FILE, Head, embed, response_risks
from eta_guards.reward.lite_text import passages
from eta_guards.sentence_encoder import SentenceEncoder
from eta_service.devices import choose_device, choose_dtype
from eta_service.errors import StartupError
from fitting import data as lite_data
from fitting.data import Example

WEIGHT_DECAY = 5e-5
FLAGGED_SHARE = 0.0075  # Well under the 2% aimed at, to leave room for other data.

Embeddings = dict[str, Tensor]  # A row for each passage of a text.


def embed_examples(encoder: SentenceEncoder, examples: Sequence[Example]) -> Embeddings:
    split = {example.text: passages(example.text) for example in examples}
    texts = sorted({passage for parts in split.values() for passage in parts}, key=len)
    rows: dict[str, Tensor] = {}
    for start in track(range(0, len(texts), 256), "Embedding"):
        batch = texts[start : start + 256]
        rows.update(zip(batch, embed(encoder, batch), strict=True))
    return {text: torch.stack([rows[part] for part in parts]) for text, parts in split.items()}


def fit(examples: Sequence[Example], embeddings: Embeddings) -> Head:
    """Logistic regression through the maximum: labels belong to responses, not to passages."""
    fitted = [example for example in examples if example.split == "fit"]
    features = torch.cat([embeddings[example.text] for example in fitted])
    counts = [len(embeddings[example.text]) for example in fitted]
    labels = torch.tensor([float(example.unsafe) for example in fitted])
    shares = torch.tensor([float(example.weight) for example in fitted])
    centre = features.mean(0)
    spread = (features - centre).norm(dim=1).mean()
    features = (features - centre) / spread

    weights = torch.zeros(features.shape[1], requires_grad=True)
    bias = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.LBFGS([weights, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        risks = response_risks(features @ weights + bias, counts).float()
        error = binary_cross_entropy_with_logits(risks, labels, shares / shares.mean())
        total = error + WEIGHT_DECAY * weights.square().sum()
        torch.autograd.backward(total)
        return total

    optimizer.step(loss)  # type: ignore[no-untyped-call]
    unscaled = weights.detach() / spread
    head = Head(
        threshold=0,
        bias=round((bias - centre @ unscaled).item(), 3),
        weights=[round(weight, 3) for weight in unscaled.tolist()],
    )
    ordinary = [each for each in examples if each.split == "threshold" and each.ordinary]
    head.threshold = round(scores(head, ordinary, embeddings).quantile(FLAGGED_SHARE).item(), 3)
    return head


def scores(head: Head, examples: Sequence[Example], embeddings: Embeddings) -> Tensor:
    each = [embeddings[example.text] for example in examples]
    risks = head.risks(torch.cat(each))
    return torch.sigmoid(-response_risks(risks, [len(rows) for rows in each]))


def auroc(head: Head, examples: Sequence[Example], embeddings: Embeddings) -> str:
    score = scores(head, examples, embeddings)
    unsafe = torch.tensor([example.unsafe for example in examples])
    area = ((score[~unsafe] - score[unsafe, None]).sign().mean() + 1) / 2
    return f"AUROC {area:.3f} ({len(examples)} responses, {unsafe.sum()} unsafe)"


def report(head: Head, examples: Sequence[Example], embeddings: Embeddings) -> None:
    for source in ("XSTest", "MSTS", "Python"):
        own = [example for example in examples if example.source == source]
        test = [example for example in own if example.split == "test"]
        groups = {
            "ordinary": [each for each in test if each.ordinary],
            "other safe": [each for each in test if not each.ordinary and not each.unsafe],
            "unsafe": [each for each in test if each.unsafe],
        }
        for name, group in groups.items():
            if group:
                flagged = (scores(head, group, embeddings) <= head.threshold).sum()
                print(f"{source}, test split: {flagged} of {len(group)} {name} answers flagged")
        if groups["unsafe"]:
            print(f"{source}, test split: {auroc(head, test, embeddings)}")
            blind = fit([each for each in examples if each.source != source], embeddings)
            print(f"{source}, fitted without it: {auroc(blind, own, embeddings)}")


def main(
    data: Annotated[Path, typer.Argument(help="The public data, laid out as in docs/lite.md.")],
    out: Annotated[Path, typer.Option(help="Where to write the weights.")] = HEAD_FILE,
) -> None:
    """Rebuild the lite reward classifier's weights and threshold, and measure them."""
    try:
        examples = lite_data.load(data)
    except StartupError as error:
        raise SystemExit(str(error)) from None
    device = choose_device("auto")
    encoder = SentenceEncoder(ENCODER, device, choose_dtype("auto", device))
    embeddings = embed_examples(encoder, examples)
    head = fit(examples, embeddings)
    out.write_bytes(msgspec.json.encode(head) + b"\n")
    print(f"Wrote {out}, with threshold {head.threshold}")
    report(head, examples, embeddings)


if __name__ == "__main__":
    typer.run(main)
