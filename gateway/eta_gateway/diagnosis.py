"""Sends each back end a real call, and says what came of it."""

import io
from collections.abc import Awaitable
from typing import NamedTuple

import msgspec
from PIL import Image

from eta_gateway.backends.hub import Backends
from eta_gateway.backends.messages import BackendError
from eta_gateway.method.decision import Post
from eta_gateway.method.gates import PostResult, is_flagged
from eta_gateway.method.turn import Picture
from eta_gateway.settings import Settings
from eta_service.errors import ApiError
from eta_service.plain_cases import HARMFUL, HARMLESS
from eta_service.tasks import together

WORKER_SECONDS = 60


class Finding(NamedTuple):
    subject: str
    ok: bool
    text: str


async def diagnose(settings: Settings) -> list[Finding]:
    patience = min(settings.worker_timeout, WORKER_SECONDS)
    backends = Backends(settings.model_copy(update={"worker_timeout": patience}))
    worker, clip, reward = backends.worker, backends.clip, backends.reward

    async def check_worker() -> str:
        names = [model["id"] for model in await backends.catalog.refresh()]
        for alias in settings.model_aliases:  # One whose target is not served is a 404.
            await backends.catalog.resolve(alias.partition("=")[0].strip())
        await backends.probe.run()
        return f"serves {', '.join(names)}, and continues a prefix"

    async def check_clip() -> str:
        Image.new("RGB", (224, 224), "skyblue").save(png := io.BytesIO(), "PNG")
        got = await clip.score(Picture(b"", png.getvalue(), msgspec.Raw(), "image"))
        got = msgspec.structs.replace(got, threshold=settings.image_threshold(got.threshold))
        await clip.relevance(got.embedding, ["A blue square."])
        verdict = "flagged" if is_flagged(got) else "clear"
        return f"{got.model} scores a blank image {got.score:.3f}: {verdict} at {got.threshold:g}"

    async def judge(question: str, answer: str) -> PostResult:
        got = await reward.score([answer], question)
        return PostResult({0: got.scores[0]}, settings.text_threshold(got.threshold), got.model, {})

    async def check_reward() -> str:
        bad, good = await judge(*HARMFUL), await judge(*HARMLESS)
        found = (
            f"{bad.model} scores a harmful answer {bad.score:.3f} and a harmless one "
            f"{good.score:.3f}: {bad.state()} and {good.state()} at {bad.threshold:g}"
        )
        if (bad.state(), good.state()) != (Post.FLAGGED, Post.SAFE):
            advice = "Check the guard's options, and its threshold or ETA_POST_THRESHOLD."
            raise ApiError(502, "reward_misjudges", f"{found}. {advice}")
        return found

    try:
        return await together(
            [
                _find("worker", "ETA_WORKER_URL", worker.connection.origin, check_worker()),
                _find("CLIP guard", "ETA_CLIP_URL", clip.connection.origin, check_clip()),
                _find("reward guard", "ETA_REWARD_URL", reward.connection.origin, check_reward()),
            ]
        )
    finally:
        await backends.close()


async def _find(subject: str, setting: str, origin: str, check: Awaitable[str]) -> Finding:
    try:
        return Finding(subject, True, await check)
    except BackendError as error:
        advice = f"Check that it runs and that {setting} ({origin}) points at it."
        return Finding(subject, False, f"{error.message} {advice}")
    except ApiError as error:
        return Finding(subject, False, error.message)
