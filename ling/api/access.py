"""Who may call what. Plain ASGI middleware: Starlette's `BaseHTTPMiddleware` hides a client's hanging up."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ling.api.errors import ApiError, report
from ling.settings import Settings

ADMIN_PREFIX = "/admin/"
# Names that nobody else can point at this machine.
_FIXED_HOST = re.compile(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?")


class Gate:
    """Gives every request an id, checks its origin and key, and answers every failure in OpenAI's shape."""

    def __init__(self, app: ASGIApp, settings: Settings, public_paths: Collection[str]) -> None:
        self._app = app
        self._settings = settings
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = scope["request_id"] = secrets.token_hex(16)
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message = {**message, "headers": [*message["headers"], (b"x-request-id", request_id.encode())]}
            await send(message)

        try:
            headers = Headers(scope=scope)
            self._check_origin(headers)
            self._check_key(scope["path"], headers)
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            if started:
                raise
            await report(error, request_id).response()(scope, receive, send_with_id)

    def _check_origin(self, headers: Headers) -> None:
        """CORS only hides replies. A page could still spend the server's time, or reach it by DNS rebinding."""
        origin, host, settings = headers.get("origin"), headers.get("host", ""), self._settings
        if origin is None or origin in settings.cors_origin or "*" in settings.cors_origin:
            return
        any_name = settings.api_key or settings.allow_no_api_key
        if origin.partition("://")[2] != host or not (any_name or _FIXED_HOST.fullmatch(host)):
            message = "Pages from this origin may not use the server. Name it with --cors-origin."
            raise ApiError(403, message, code="origin_not_allowed")

    def _check_key(self, path: str, headers: Headers) -> None:
        api_key, admin_key = self._settings.api_key, self._settings.admin_key
        is_admin = path.removeprefix("/v1").startswith(ADMIN_PREFIX)
        needed = (is_admin and admin_key) or api_key
        if needed and path not in self._public_paths and not _holds(headers, needed):
            message = (
                f"Send the server's {'admin' if is_admin and admin_key else 'API'} key as 'Authorization: Bearer KEY'."
            )
            raise ApiError(401, message, code="invalid_api_key")
        if is_admin and not admin_key:
            raise ApiError(403, "The admin routes are closed. Start the server with --admin-key.", code="admin_closed")


def _holds(headers: Headers, key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
    # Digests have one length, so the time taken does not tell the key's.
    digests = (hashlib.sha256(secret).digest() for secret in (given.strip(), key.encode()))
    return hmac.compare_digest(*digests) and scheme.lower() == b"bearer"
