"""The CLIP guard's server: `POST /v1/image` and `POST /v1/relevance`."""

import io
from collections.abc import Sequence
from pathlib import Path

import torch
from fastapi import FastAPI, Request, Response
from PIL import Image
from torch import Tensor

from eta_guards.clip import embedding
from eta_guards.clip.lite import LiteScorer
from eta_guards.clip.openclip import THRESHOLDS, OpenClipScorer, precision
from eta_guards.clip.prompts import read_prompts
from eta_guards.clip.scorer import ImageScorer
from eta_guards.clip.views import views
from eta_guards.guard import (
    LITE,
    MAX_TEXT_BYTES,
    Guard,
    check_count,
    check_threshold,
    finite,
    needs_threshold,
)
from eta_service.batching import Work
from eta_service.devices import choose_device, loading
from eta_service.encoding import json_response
from eta_service.errors import StartupError
from eta_service.http import decode_json, read_body
from eta_service.images import decode_image
from eta_service.wire import (
    MAX_IMAGE_BYTES,
    MAX_TEXTS_PER_CALL,
    ImageScore,
    RelevanceRequest,
    RelevanceScores,
)

MAX_QUEUED_ITEMS = 1024
MAX_QUEUED_BYTES = 4 * MAX_IMAGE_BYTES


def load_scorer(
    model: str, device: str, dtype: str, prompts: Sequence[str] | None = None
) -> ImageScorer:
    with loading(model):
        place = choose_device(device)
        if model == LITE:
            return LiteScorer(place, dtype, prompts)
        return OpenClipScorer(model, place, precision(dtype, place), prompts)


def load_app(
    model: str, device: str, dtype: str, threshold: float | None, harm_prompts: Path | None = None
) -> FastAPI:
    # What is wrong with the options is said before gigabytes are downloaded.
    check_threshold(threshold)
    prompts = read_prompts(harm_prompts) if harm_prompts else None
    if threshold is None and prompts:
        raise StartupError("A threshold belongs to its prompts: give --threshold with them.")
    if threshold is None and model not in (LITE, *THRESHOLDS):
        raise needs_threshold(model)
    with loading(model):
        return create_app(load_scorer(model, device, dtype, prompts), threshold, warm_up=True)


def create_app(
    scorer: ImageScorer, threshold: float | None = None, *, warm_up: bool = False
) -> FastAPI:
    guard = Guard(
        "clip", scorer, threshold, max_items=MAX_QUEUED_ITEMS, max_length=MAX_QUEUED_BYTES
    )

    def prepare(data: bytes) -> list[Tensor]:
        return [scorer.prepare(view) for view in views(decode_image(data), scorer.crops)]

    def score_images(images: list[list[Tensor]]) -> list[ImageScore]:
        every_view, size = [view for image in images for view in image], scorer.batch_size
        counts = [len(image) for image in images]
        with guard.inference():
            starts = range(0, len(every_view), size)  # One wide image can overfill a batch.
            rows = torch.cat([scorer.embed_images(every_view[at : at + size]) for at in starts])
            scores = finite(each.max().item() for each in torch.split(scorer.harm(rows), counts))
        return [
            ImageScore(score, guard.threshold, scorer.name, embedding.encode(each, scorer.name))
            for score, each in zip(scores, map(_vectors, torch.split(rows, counts)), strict=True)
        ]

    def embed_sentences(sentences: list[str]) -> list[embedding.Vectors]:
        with guard.inference():
            return list(_vectors(scorer.embed_sentences(sentences)))

    image_work = Work(score_images, len, scorer.batch_size, prepare)
    sentence_work = Work(embed_sentences, lambda _: 1, MAX_TEXTS_PER_CALL)

    @guard.app.post("/v1/image")
    async def image(request: Request) -> Response:
        """Score the image whose bytes are the body."""
        data = await read_body(request, MAX_IMAGE_BYTES)
        [score] = await guard.submit(request, image_work, [data])
        return json_response(score)

    @guard.app.post("/v1/relevance")
    async def relevance(request: Request) -> Response:
        """Score `{"embedding": str, "sentences": [str]}`: each sentence against the image."""
        call = decode_json(await read_body(request, MAX_TEXT_BYTES), RelevanceRequest)
        check_count(call.sentences, "sentences")
        seen = embedding.decode(call.embedding, scorer.name)
        sentences = await guard.submit(request, sentence_work, call.sentences)
        return json_response(RelevanceScores([embedding.relevance(seen, s) for s in sentences]))

    if warm_up:
        example = io.BytesIO()
        Image.radial_gradient("L").save(example, "JPEG")
        guard.batcher.warm_up(image_work, [example.getvalue()])
        guard.batcher.warm_up(sentence_work, ["", "A dark spot on a light ground."])
    return guard.app


def _vectors(embeddings: Tensor) -> embedding.Vectors:
    finite([embeddings.sum().item()])
    return embeddings.numpy()
