"""Every failure, in OpenAI's error format."""

import logging
import reprlib
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from glassgpt.errors import GlassGPTError

log = logging.getLogger("glassgpt.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# What json.loads raises besides syntax errors. FastAPI words them all alike.
_UNREADABLE: dict[type, str] = {
    UnicodeDecodeError: "is not valid UTF-8; send it in that encoding",
    RecursionError: "is nested too deeply; flatten it",
    ValueError: "holds a number of thousands of digits; shorten it",
}


class ApiError(Exception):
    """A refusal with its HTTP status. A plain GlassGPTError is a 400."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(to_json(self.body()), self.status, self.headers, "application/json")


def busy(cause: str, code: str) -> ApiError:
    return ApiError(429, f"{cause}; try again shortly", code=code, headers={"Retry-After": "1"})


def explain(error: Exception) -> ApiError:
    """What to tell the client about any exception."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, GlassGPTError):
        return ApiError(400, str(error))
    if isinstance(error, RequestValidationError):
        return _invalid(error.errors()[0])
    if isinstance(error, HTTPException) and type(error.__cause__) in _UNREADABLE:
        return ApiError(400, f"the body {_UNREADABLE[type(error.__cause__)]}")
    if isinstance(error, HTTPException):
        hint = "; the routes are listed at /openapi.json" if error.status_code in (404, 405) else ""
        return ApiError(error.status_code, f"{error.detail}{hint}", headers=error.headers)
    return failure(error)


def failure(error: Exception) -> ApiError:
    """A fault of the server's own. The details go to its log."""
    log.error("a request failed", exc_info=error)
    return ApiError(500, str(error) if isinstance(error, GlassGPTError) else "the server failed; see its log")


def _invalid(problem: Mapping[str, Any]) -> ApiError:
    source, *path = problem["loc"]
    if problem["type"] == "json_invalid":
        return ApiError(400, f"the body is not JSON: {problem['ctx']['error']} at character {path[0]}")
    if not path:
        cause = problem["msg"] if problem["type"] == "form" else "must be a JSON object, with names in valid Unicode"
        return ApiError(400, f"the {source} {cause}")
    param = ".".join(map(str, path))[:100].encode(errors="replace").decode()
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{reprlib.repr(param)} is not a parameter that this server has; leave it out", param)
    return ApiError(400, f"{param}: {problem['msg']}", param)
