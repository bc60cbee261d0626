"""The console's files. Its source is in console/, and `npm run build` writes them."""

import hashlib
import importlib.resources

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self' 'unsafe-inline'",  # xterm.js writes its colours so.
    "img-src 'self' blob:",
    "connect-src 'self'",
    "frame-src http: https:",  # Previews. Each has an origin of its own.
    "frame-ancestors 'none'",
    "base-uri 'none'",
    "form-action 'none'",
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class Pages:
    def __init__(self) -> None:
        self._files: dict[str, tuple[bytes, str, str]] = {}
        for file in importlib.resources.files(__package__).joinpath("static").iterdir():
            path = "/" if file.name == "index.html" else f"/console/{file.name}"
            kind, data = _TYPES.get(file.name.rpartition(".")[2], "text/plain"), file.read_bytes()
            self._files[path] = (data, kind, f'"{hashlib.sha256(data).hexdigest()[:32]}"')

    def find(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if scope["method"] not in ("GET", "HEAD") or "e2b-sandbox-id" in headers:
            return None
        if (found := self._files.get(scope["path"])) is None:
            return None
        data, kind, etag = found
        if headers.get("if-none-match") == etag:
            return Response(None, 304, {**_HEADERS, "ETag": etag})
        return Response(data, 200, {**_HEADERS, "ETag": etag}, kind)
