"""The CLIP guard, over HTTP, against one open_clip call for each image's three views."""

import io
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import open_clip
import torch
from PIL import Image

from benchmarks.checkpoints import parse_options, peak_memory, write_clip
from benchmarks.report import Row, medians, show
from eta_guards.clip.app import load_app
from eta_guards.clip.openclip import HARM, PRECISIONS, precision
from eta_guards.clip.views import views
from tests.support.servers import serving

PHOTOS = {"640 px": ((640, 480), 32), "12 megapixels": ((4000, 3000), 16)}
REPEATS = 3

Score = Callable[[bytes], float]


def photo(size: tuple[int, int], seed: int) -> bytes:
    """Soft shapes with fine detail, which JPEG compresses about as well as a photograph."""
    random = np.random.default_rng(seed)
    shapes, detail = (
        Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8)).resize(size)
        for width, height in ((8, 6), (size[0] // 3, size[1] // 3))
    )
    file = io.BytesIO()
    Image.blend(shapes, detail, 0.2).save(file, "JPEG", quality=90)
    return file.getvalue()


def plain_scorer(folder: str, device: str, dtype: torch.dtype) -> Score:
    name = f"local-dir:{folder}"
    model, preprocess = open_clip.create_model_from_pretrained(
        name, precision=PRECISIONS[dtype], device=device
    )
    with torch.inference_mode():
        harm = model.eval().encode_text(open_clip.get_tokenizer(name)([HARM]).to(device))

    @torch.inference_mode()
    def score(data: bytes) -> float:
        cut = views(Image.open(io.BytesIO(data)), model_crops=True)
        pixels = torch.stack([preprocess(view) for view in cut]).to(device, dtype)
        cosines = torch.cosine_similarity(model.encode_image(pixels).float(), harm)
        return max(cosines.max().item(), 0)

    return score


def compare(kind: str, served: Score, plain: Score, target: float | None) -> list[Row]:
    size, count = PHOTOS[kind]
    photos = [photo(size, seed) for seed in range(count)]
    scores: dict[Score, list[float]] = {}

    def rate(score: Score, at_once: int, images: list[bytes] = photos) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(at_once) as pool:
            scores[score] = list(pool.map(score, images))
        return len(images) / (time.perf_counter() - started)

    rates = medians({"ours": lambda: rate(served, count), "plain": lambda: rate(plain, 1)}, REPEATS)
    difference = np.abs(np.subtract(scores[served], scores[plain])).max()
    print(
        f"{kind}, {len(photos[0]) / 1e6:.2f} MB: scores differ by at most {difference:.1e}; "
        f"their mean is {statistics.mean(scores[plain]):.1e}."
    )
    alone = rate(served, 1, photos[:4])
    return [
        Row(f"{kind}: {count} at once", rates["ours"], rates["plain"], "images/s", target),
        Row(f"{kind}: one alone", 1e3 / alone, 1e3 / rates["plain"], "ms"),
    ]


def main() -> None:
    options = parse_options(__doc__)
    dtype = precision(options.dtype, torch.device(options.device))
    with tempfile.TemporaryDirectory() as folder:
        write_clip(Path(folder), options.size)
        plain = plain_scorer(folder, options.device, dtype)
        app = load_app(folder, options.device, options.dtype, threshold=0.16)
    with serving(app) as url, httpx.Client(base_url=url, timeout=None) as client:

        def served(data: bytes) -> float:
            return client.post("/v1/image", content=data).raise_for_status().json()["score"]

        target = {"tiny": None, "small": 1, "paper": 2}[options.size]
        rows = [row for kind in PHOTOS for row in compare(kind, served, plain, target)]
    show(f"CLIP guard: {options.size} CLIP (random weights), {dtype} on {options.device}", rows)
    print(f"Peak memory, with the baseline's copy of the model: {peak_memory(options.device)}")


if __name__ == "__main__":
    main()
