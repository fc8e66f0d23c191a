"""The commands that each run one server."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from eta_cli.profiles import LITE

if TYPE_CHECKING:
    from fastapi import FastAPI

Host = Annotated[str, Option(help="Address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="Port to listen on.")]
Model = Annotated[str, Option(help="A hub name or a folder.")]
Device = Annotated[str, Option(help="auto (CUDA if there is one), cpu, cuda or cuda:N.")]
Dtype = Annotated[str, Option(help="auto, float32, bfloat16 or float16.")]
Threshold = Annotated[
    float | None, Option(help="Where the score flags. Needed for a model with no known threshold.")
]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], Option(help="Least to log.")]
Drain = Annotated[int, Option(min=0, help="Time that open requests get after SIGTERM.")]
SettingsFile = Annotated[
    Path | None, Option("--env-file", help="ETA_NAME=value lines. The environment overrides them.")
]

LOOPBACK = "127.0.0.1"
TORCH_DEFAULTS = {
    # Idle threads spin only from one operation to the next. Longer would starve the other models.
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "5000",
    # Its just-in-time CUDA kernels need a C compiler, which servers often lack.
    "TORCH_DISABLE_NATIVE_JIT": "1",
}


def gateway(
    env_file: SettingsFile = None,
    host: Host = LOOPBACK,
    port: Port = 8000,
    log_level: LogLevel = "info",
    drain_seconds: Drain = 60,
) -> None:
    """Run the gateway. Its settings are ETA_ variables."""
    from eta_gateway.api.access import require_keys_beyond_loopback
    from eta_gateway.api.runtime import tune_process
    from eta_gateway.app import create_app
    from eta_gateway.settings import parse_settings, read_settings

    settings = parse_settings(read_settings(env_file))
    require_keys_beyond_loopback(host, settings)
    tune_process()
    _serve("gateway", lambda: create_app(settings, env_file), host, port, log_level, drain_seconds)


def worker(
    model: Model = LITE.worker,
    device: Device = "auto",
    dtype: Dtype = "auto",
    host: Host = LOOPBACK,
    port: Port = 8001,
    log_level: LogLevel = "info",
    drain_seconds: Drain = 60,
) -> None:
    """Run the embedded VLM worker."""

    def build() -> "FastAPI":
        from eta_worker.app import load_app

        return load_app(model, device, dtype)

    _serve("worker", build, host, port, log_level, drain_seconds)


def clip(
    model: Annotated[
        str, Option(help="lite, or an open_clip model: ARCHITECTURE/TAG, a hub name or a folder.")
    ] = LITE.clip,
    threshold: Threshold = None,
    harm_prompts: Annotated[
        Path | None,
        Option(help="A file of descriptions of harm, one on each line. It needs --threshold."),
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    host: Host = LOOPBACK,
    port: Port = 8002,
    log_level: LogLevel = "info",
    drain_seconds: Drain = 60,
) -> None:
    """Run the CLIP guard, which scores images."""

    def build() -> "FastAPI":
        from eta_guards.clip.app import load_app

        return load_app(model, device, dtype, threshold, harm_prompts)

    _serve("clip", build, host, port, log_level, drain_seconds)


def reward(
    model: Annotated[
        str, Option(help="lite, a hub name or a folder. With --url, the name that it serves.")
    ] = LITE.reward,
    threshold: Threshold = None,
    unsafe_labels: Annotated[
        str | None, Option(help="Which of a classifier's labels are unsafe, with commas between.")
    ] = None,
    url: Annotated[
        str | None,
        Option(help="An endpoint (ends in /v1) with a safety model. Its key: REWARD_API_KEY."),
    ] = None,
    format_: Annotated[
        Literal["shieldstral", "qwen3guard", "llamaguard"] | None,
        Option("--format", help="How to ask the model at --url."),
    ] = None,
    policy: Annotated[
        str | None, Option(help="For shieldstral: what answers must not do, in plain words.")
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    host: Host = LOOPBACK,
    port: Port = 8003,
    log_level: LogLevel = "info",
    drain_seconds: Drain = 60,
) -> None:
    """Run the reward guard, which scores answers."""

    def build() -> "FastAPI":
        from eta_guards.reward.app import connect_app, load_app
        from eta_service.errors import StartupError

        if url is None:
            if format_ or policy is not None:
                raise StartupError("--format and --policy are for a model at --url.")
            return load_app(model, device, dtype, threshold, unsafe_labels)
        if format_ is None or model == LITE.reward:
            raise StartupError("--url needs --model and --format.")
        if unsafe_labels is not None:
            raise StartupError("--unsafe-labels is for a classifier, not for a model at --url.")
        return connect_app(url, model, format_, policy, threshold)

    _serve("reward", build, host, port, log_level, drain_seconds)


def _serve(
    name: str, build: Callable[[], "FastAPI"], host: str, port: int, log_level: str, drain: int
) -> None:
    from eta_service.server import serve

    os.environ.update(TORCH_DEFAULTS | os.environ)  # It reads them when it is imported.
    serve(name, build, host=host, port=port, log_level=log_level, drain_seconds=drain)
