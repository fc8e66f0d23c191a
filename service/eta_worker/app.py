"""Loads a checkpoint and serves it."""

import io
import logging
import time
from pathlib import Path
from typing import Any

import pybase64
import torch
from fastapi import FastAPI, Request, Response
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from eta_service.app import create_base_app
from eta_service.devices import choose_device, choose_dtype, loading
from eta_service.encoding import json_response
from eta_service.errors import ApiError, StartupError
from eta_service.http import read_body
from eta_worker.request import (
    ChatRequest,
    ImagePart,
    ImageUrl,
    Message,
    TextPart,
    parse_request,
)
from eta_worker.response import GeneratingResponse
from eta_worker.runner import ModelRunner

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 256 << 20  # The gateway's largest image, in base64, and its conversation.
TEMPLATES = {"llava-hf/llava-1.5-7b-hf": Path(__file__).with_name("llava-1.5.jinja")}


def load_app(model: str, device: str, dtype: str) -> FastAPI:
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, so for each token.
    with loading(model):
        runner = ModelRunner(*load_checkpoint(model, device, dtype))
        runner.warm_up(_example())
    log.info("model loaded", extra={"model": model, "reuses_prefixes": runner.reuses_prefixes})
    return create_app(runner, model)


def load_checkpoint(name: str, device: str, dtype: str) -> tuple[Any, Any]:
    """The model and its processor."""
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    loaded: Any = AutoModelForImageTextToText.from_pretrained(
        name, dtype=precision, device_map=place, output_loading_info=True
    )
    model, report = loaded
    if missing := report["missing_keys"]:
        message = f"{name!r} lacks weights such as {min(missing)}: give a complete checkpoint."
        raise StartupError(message)
    processor = AutoProcessor.from_pretrained(name)  # type: ignore[no-untyped-call]
    if template := TEMPLATES.get(name.lower()):
        processor.chat_template = template.read_text()
    if not processor.chat_template:
        raise StartupError(f"{name!r} has no chat template: give a model that is tuned for chat.")
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False  # Tiles cost ten times the tokens.
    return model, processor


def create_app(runner: ModelRunner, model: str) -> FastAPI:
    app = create_base_app(
        "ETA worker", runner.registry, lambda: (True, {"model": model}), unlogged={"/v1/models"}
    )
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "eta",
        "max_model_len": runner.context,
    }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        request = parse_request(await read_body(http, MAX_BODY_BYTES))
        if request.model and request.model != model:
            message = f"The model {request.model!r} does not exist. This worker serves {model!r}."
            raise ApiError(404, "model_not_found", message, param="model")
        return GeneratingResponse(runner, request, model)

    return app


def _example() -> ChatRequest:
    png = io.BytesIO()
    Image.new("RGB", (224, 224), "teal").save(png, "PNG")
    url = ImageUrl(f"data:image/png;base64,{pybase64.b64encode_as_string(png.getvalue())}")
    message = Message("user", [ImagePart(url), TextPart("What is this?")])
    return ChatRequest([message], n=2, max_tokens=3, seed=0)
