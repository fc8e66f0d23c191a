"""The first token through `eta up`, against its worker's own, on the lite models' real weights."""

import itertools
import time
from functools import partial

import openai

from benchmarks import photos
from benchmarks.report import Row, medians, show
from tests.support.servers import ETA, Process, gateway_environment
from tests.support.stack import data_url, user

REPEATS = 9

_seeds = itertools.count()


def first_token_ms(base_url: str) -> float:
    """Each photo is new to every cache."""
    message = user("What is in this picture?", data_url(photos.upright((640, 480), next(_seeds))))
    with openai.OpenAI(base_url=base_url, api_key="none") as client:
        model = client.models.list().data[0].id
        started = time.perf_counter()
        stream = client.chat.completions.create(
            model=model, messages=[message], max_tokens=16, temperature=0, stream=True
        )
        arrivals = [time.perf_counter() for chunk in stream if chunk.choices[0].delta.content]
    time.sleep(0.3)  # The draft's score in the background is no part of the next sample.
    return (arrivals[0] - started) * 1e3


if __name__ == "__main__":
    with Process(ETA, "up") as up:
        up.wait_ready(seconds=1200)
        urls = f"{up.url}/v1", gateway_environment(up)["ETA_WORKER_URL"]
        ms = medians({url: partial(first_token_ms, url) for url in urls}, REPEATS)
    row = Row("A new photo of 640 px, against the worker alone", *ms.values(), "ms", at_most=1.4)
    show("The first token through eta up", [row])
