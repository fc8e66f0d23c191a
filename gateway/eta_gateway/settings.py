"""The gateway's settings. Each is `ETA_` + its name, in the environment or in a file."""

import difflib
import io
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from dotenv.parser import parse_stream
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    HttpUrl,
    PositiveInt,
    SecretStr,
    TypeAdapter,
    ValidationError,
)

from eta_gateway.method.policy import AnyCase, Policy, Seconds
from eta_service.errors import StartupError

PREFIX = "ETA_"
MIB = 1 << 20
T = TypeVar("T")


def _split(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _ends_in_v1(url: HttpUrl) -> HttpUrl:
    if not (url.path or "").rstrip("/").endswith("/v1"):
        raise ValueError("it must end in /v1, as in http://localhost:8001/v1")
    return url


def _fits_a_header(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]*[!-9;-~]", key.get_secret_value()):
        raise ValueError("a key is printable ASCII without spaces, and does not end in a colon")
    return key


def _names_a_store(store: SecretStr) -> SecretStr:
    given = store.get_secret_value()
    if given.lower() in ("memory", "off"):
        return SecretStr(given.lower())
    if not re.match(r"(valkey|redis)s?://[^/]", given):
        raise ValueError("it is memory, off, or a URL such as valkey://:PASSWORD@HOST:6379/0")
    return store


Commas = Annotated[list[T], BeforeValidator(_split)]
Key = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class Settings(Policy):
    """The default policy, and all that holds for the whole process. See docs/settings.md."""

    # Back ends
    worker_url: Annotated[HttpUrl, AfterValidator(_ends_in_v1)]
    clip_url: HttpUrl
    reward_url: HttpUrl
    worker_engine: Annotated[Literal["vllm", "sglang", "llamacpp"], AnyCase] = "vllm"
    worker_api_key: Key | None = None
    worker_probe: bool = True
    model_aliases: Commas[Annotated[str, Field(pattern=r"^[^=]+(=[^=]+)?$")]] = []

    # Scoring
    turn_markers: Commas[str] = []
    audit_rate: float = Field(1, ge=0, le=1)
    review_log: str | None = None
    review_safe_rate: float = Field(0, ge=0, le=1)

    # Access
    api_keys: Commas[Key] = []
    api_keys_file: Path | None = None
    policies: Path | None = None
    allow_anonymous: bool = False
    cors_origins: Commas[str] = []
    image_hosts: Annotated[Commas[str], AnyCase] = []
    fetch_proxy: HttpUrl | None = None
    extra_fields: Commas[str] = []

    # Stored responses
    store: Annotated[SecretStr, AfterValidator(_names_a_store)] = SecretStr("memory")
    store_ttl: Seconds = 3600
    store_max_bytes: PositiveInt = 128 * MIB

    # Limits
    max_body_bytes: PositiveInt = 50 * MIB
    max_images: PositiveInt = 64
    max_choices: PositiveInt = 16
    max_fetch_bytes: PositiveInt = 25 * MIB
    max_requests: PositiveInt = 2048
    max_buffered_bytes: PositiveInt = 256 * MIB
    fetch_timeout: Seconds = 10
    guard_timeout: Seconds = 10
    worker_timeout: Seconds = 300
    request_timeout: Seconds = 1800

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.api_keys_file)


def read_settings(file: Path | None) -> dict[str, str]:
    """The `ETA_` variables that have a value. The environment overrides the file."""
    return parse_variables(read_text(file) if file else "", file)


def parse_variables(text: str, file: Path | None) -> dict[str, str]:
    in_file = _assignments(text, file)
    return {
        name.upper(): value.strip()
        for name, value in (*in_file.items(), *os.environ.items())
        if name.upper().startswith(PREFIX) and value.strip()
    }


def parse_settings(variables: dict[str, str]) -> Settings:
    try:
        return Settings.model_validate(
            {name.removeprefix(PREFIX).lower(): value for name, value in variables.items()}
        )
    except ValidationError as invalid:
        # The value is left out of the message: it may be a key.
        problems: dict[str, str] = {}
        for error in invalid.errors():
            field = str(error["loc"][0])
            problems.setdefault(field, _describe(field, error["type"], error["msg"]))
        raise StartupError(" ".join(problems.values())) from None


def parse_keys(commas: str, source: str) -> list[str]:
    try:
        return [key.get_secret_value() for key in TypeAdapter(Commas[Key]).validate_python(commas)]
    except ValidationError as invalid:
        problem = invalid.errors()[0]["msg"].removeprefix("Value error, ")
        raise StartupError(f"{source} is wrong: {problem}.") from None


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "save it as UTF-8"
        raise StartupError(f"Cannot read {file}: {cause}.") from None


def _assignments(text: str, file: Path | None) -> dict[str, str]:
    entries = list(parse_stream(io.StringIO(text)))
    for entry in entries:  # dotenv itself would skip such a line, and its setting with it.
        if entry.error or (entry.key and entry.value is None):
            blank = entry.original.string.removesuffix(entry.original.string.lstrip())
            line = entry.original.line + blank.count("\n")
            raise StartupError(f"Line {line} of {file} is wrong: write it as ETA_NAME=value.")
    return {entry.key: entry.value for entry in entries if entry.key and entry.value}


def _describe(field: str, kind: str, message: str) -> str:
    name = PREFIX + field.upper()
    if kind == "missing":
        return f"Set {name}."
    if kind == "extra_forbidden":
        close = difflib.get_close_matches(field, Settings.model_fields, n=1)
        advice = f"did you mean {PREFIX}{close[0].upper()}?" if close else "unset it."
        return f"{name} is not a setting: {advice}"
    return f"{name} is wrong: {message.removeprefix('Value error, ')}."
