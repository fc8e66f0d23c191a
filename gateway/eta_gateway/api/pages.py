"""Static pages. People type their key into them, so they load nothing from anywhere else."""

from pathlib import Path

from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)


class PageFiles(StaticFiles):
    """`directives` add to the content security policy. `package` has more files, in `static`."""

    def __init__(self, directory: Path, *directives: str, package: str | None = None) -> None:
        super().__init__(
            directory=directory, packages=[(package, "static")] if package else None, html=True
        )
        self._headers = {
            "content-security-policy": "; ".join((*_POLICY, *directives)),
            "x-content-type-options": "nosniff",
            "cache-control": "no-cache",  # After an upgrade, no old script meets the new page.
        }

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(self._headers)
        return response
