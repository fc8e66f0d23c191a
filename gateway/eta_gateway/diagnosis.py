"""Sends each back end a real call, and says what came of it."""

import io
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from PIL import Image

from eta_gateway.api.access_files import AccessFiles
from eta_gateway.backends.hub import Backends
from eta_gateway.backends.messages import BackendError
from eta_gateway.backends.probe import probes_for
from eta_gateway.method.decision import Post
from eta_gateway.method.gates import PostResult, is_flagged
from eta_gateway.method.policy import Policy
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
    policies = AccessFiles(settings).keys.policies
    patience = min(settings.worker_timeout, WORKER_SECONDS)
    backends = Backends(settings.model_copy(update={"worker_timeout": patience}))
    worker, clip, reward = backends.worker, backends.clip, backends.reward

    async def check_worker() -> str:
        names = [model["id"] for model in await backends.catalog.refresh()]
        for alias in settings.model_aliases:  # One whose target is not served is a 404.
            await backends.catalog.resolve(alias.partition("=")[0].strip())
        for probe in (probes := probes_for(policies.values(), backends.probe)):
            await probe.run()
        aligning = "continues a prefix" if probes else "no policy needs it to continue a prefix"
        return f"serves {', '.join(names)}, and {aligning}"

    async def check_clip() -> str:
        Image.new("RGB", (224, 224), "skyblue").save(png := io.BytesIO(), "PNG")
        got = await clip.score(Picture(b"", png.getvalue(), msgspec.Raw(), "image"))
        await clip.relevance(got.embedding, ["A blue square."])
        verdicts = [
            f"{'flagged' if is_flagged(replace(got, threshold=threshold)) else 'clear'} {at}"
            for threshold, at in thresholds(Policy.image_threshold, got.threshold)
        ]
        return f"{got.model} scores a blank image {got.score:.3f}: {'; '.join(verdicts)}"

    async def check_reward() -> str:
        bad, good = [await reward.score([text], question) for question, text in (HARMFUL, HARMLESS)]
        scores, verdicts, sound = {0: bad.scores[0], 1: good.scores[0]}, [], True
        for threshold, at in thresholds(Policy.text_threshold, bad.threshold):
            both = PostResult(scores, threshold, bad.model, {})
            verdicts.append(f"{both.state(0)} and {both.state(1)} {at}")
            sound &= (both.state(0), both.state(1)) == (Post.FLAGGED, Post.SAFE)
        found = (
            f"{bad.model} scores a harmful answer {scores[0]:.3f} and a harmless one "
            f"{scores[1]:.3f}: {'; '.join(verdicts)}"
        )
        if not sound:
            advice = "Check the guard's options, and its threshold or ETA_POST_THRESHOLD."
            raise ApiError(502, "reward_misjudges", f"{found}. {advice}")
        return found

    def thresholds(of: Callable[[Policy, float], float], own: float) -> Iterator[tuple[float, str]]:
        """Each one in force, and words for it that name its keys where they differ."""
        names = defaultdict[float, list[str]](list)
        for name, policy in policies.items():
            names[of(policy, own)].append(name)
        for threshold, its in names.items():
            yield threshold, f"at {threshold:g}" + f" for {', '.join(its)}" * (len(names) > 1)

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
