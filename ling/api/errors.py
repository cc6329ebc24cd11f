"""Every failure as a status and a body in OpenAI's shape."""

import logging
from collections.abc import Mapping
from typing import Any

import orjson
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ling.engine.errors import ContextTooLong, EngineError, InvalidRequest, QueueFull, QueueTimeout
from ling.text.grammar import GrammarError

log = logging.getLogger("ling.api")

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = headers or _HEADERS.get(status)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


def report(error: Exception, request_id: str) -> ApiError:
    """What to tell the client. The log gets no message of a refusal, which may quote a prompt."""
    answer = _translate(error)
    if answer.status == 500:
        log.error("request %s failed", request_id, exc_info=error)
    else:
        log.info("request %s refused: %d %s", request_id, answer.status, answer.code or answer.body()["error"]["type"])
    return answer


def _translate(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextTooLong():
            code = "context_length_exceeded"  # LangChain looks for it in the message
            return ApiError(400, f"{error} ({code})", error.param, code)
        case InvalidRequest():
            return ApiError(400, str(error), error.param)
        case GrammarError():
            return ApiError(400, str(error))
        case QueueFull():
            return ApiError(429, str(error), code="queue_full")
        case QueueTimeout():
            return ApiError(429, str(error), code="queue_timeout")
        case EngineError():
            return ApiError(503, str(error), code="unavailable")
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
    return ApiError(500, "The server failed on this request. Its log has the cause.")
