"""What passes to a back end and back, and what its faults are called."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, NamedTuple

import msgspec

from eta_gateway.method.errors import UnavailableError
from eta_service.errors import ApiError

Fault = Literal["unreachable", "timeout", "overloaded", "failed", "garbled"]
FAULTS: dict[Fault, tuple[int, str]] = {
    "unreachable": (503, "cannot be reached"),
    "timeout": (504, "did not answer in time"),
    "overloaded": (503, "is overloaded"),
    "failed": (502, "failed"),
    "garbled": (502, "sent an answer that is broken or cut off"),
}


class BackendError(ApiError, UnavailableError):
    """A back end's fault. The message never quotes the back end, which might quote a draft."""

    def __init__(self, backend: str, fault: Fault, detail: str = "") -> None:
        status, what = FAULTS[fault]
        name = backend if backend == "worker" else f"{backend} guard"
        super().__init__(status, f"{backend}_{fault}", f"The {name} {what}{detail}.")


class Call(NamedTuple):
    backend: str
    url: str
    body: tuple[bytes, ...]
    """In parts, so that calls can share a large one."""


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[str, str]

    def error_message(self) -> str:
        """The message in OpenAI's error shape, or in one of the shapes that engines also use."""
        try:
            said = msgspec.json.decode(self.body)
        except (msgspec.DecodeError, UnicodeError):
            said = self.body.decode(errors="replace")
        for key in ("error", "detail", "message"):
            said = said.get(key, said) if isinstance(said, dict) else said
        return str(said)[:4096] or f"HTTP {self.status}"

    @property
    def blames_request(self) -> bool:
        """Whether a worker's status is one that the request has caused."""
        return self.status // 100 == 4 and self.status not in (401, 403)

    def rejection(self) -> ApiError:
        """A fault of the request keeps its status and message."""
        error = ApiError(self.status, "worker_rejected", self.error_message())
        if (wait := self.headers.get("retry-after", "")).isdecimal():
            error.headers["retry-after"] = wait
        return error


Interceptor = Callable[[Call, Callable[[], Awaitable[Answer]]], Awaitable[Answer]]
"""Answers a POST, itself or by awaiting the function that sends it."""
