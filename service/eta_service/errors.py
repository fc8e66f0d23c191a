"""The two ways a process fails on purpose: it refuses a request, or it stops its command."""

from typing import Any

from starlette.responses import Response

from eta_service.encoding import json_response


class CommandError(Exception):
    """Stops a command. The message is one line that says what to do."""


class StartupError(CommandError):
    """A server cannot start: its settings, its port or its model are wrong."""


class ApiError(Exception):
    """Answers a request in OpenAI's error shape.

    The message goes to the client and may quote its input. Only `code` may be logged.
    """

    def __init__(self, status: int, code: str, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.headers = {"retry-after": "1"} if status in (429, 503) else {}

    def at(self, param: str) -> "ApiError":
        """The same error, naming the field that caused it."""
        return ApiError(self.status, self.code, f"{param}: {self.message}", param=param)

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": self.message,
                "type": kinds.get(self.status, kind),
                "param": self.param,
                "code": self.code,
            }
        }

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_request", message, param=param)


def internal_error() -> ApiError:
    return ApiError(
        500, "internal_error", "Internal error. The server's log has this request's id."
    )
