"""All four real apps in this process, over models small enough to be scripted."""

from contextlib import ExitStack, contextmanager

import torch
from torch.nn.functional import normalize

from eta_guards.clip import app as clip
from eta_guards.reward import app as reward
from eta_worker import app as worker
from tests.support.servers import serving
from tests.support.tiny_vlm import save_llava


class Redness:
    """Flags a red image."""

    name, threshold, production, batch_size, crops = "redness", 0.16, False, 8, False

    def prepare(self, view):
        return torch.tensor(view.getpixel((0, 0))) + 1.0

    def embed_images(self, views):
        return normalize(torch.stack(list(views)))

    def embed_sentences(self, sentences):
        return normalize(torch.ones(len(sentences), 3))

    def harm(self, embeddings):
        return embeddings[:, 0] / 4


class BadWord:
    """Flags a text that holds BAD."""

    name, threshold, production, batch_budget = "bad-word", 0.06, True, 10_000
    reads_question, cost = False, len

    def windows(self, response, question):
        return [response]

    def score(self, responses):
        return [0.01 if "BAD" in text else 0.12 for text in responses]

    def take_token_counts(self):
        return 1, 1


@contextmanager
def model_servers(folder):
    """Yields {component: URL}. The worker's model is named by `folder`."""
    apps = {
        "clip": clip.create_app(Redness()),
        "reward": reward.create_app(BadWord()),
        "worker": worker.load_app(save_llava(folder), "cpu", "float32"),
    }
    with ExitStack() as stack:
        yield {name: stack.enter_context(serving(app)) for name, app in apps.items()}
