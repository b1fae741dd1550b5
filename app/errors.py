"""Every failure, in OpenAI's envelope."""

import json
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass
class ErrorDetail:
    message: str
    type: str
    param: str | None
    code: str | None


@dataclass
class ErrorResponse:
    error: ErrorDetail


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        kind = TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": vars(ErrorDetail(message, kind, param, code))}

    def response(self) -> Response:
        # Escaped to ASCII, since a message may quote text that is not valid Unicode.
        return Response(json.dumps(self.body), self.status, self.headers, "application/json")


def _from_validation(error: RequestValidationError) -> ApiError:
    problem: dict[str, Any] = error.errors()[0]
    if problem["type"] == "json_invalid":
        cause = f"{problem['ctx']['error']} at character {problem['loc'][1]}"
        return ApiError(f"The body is not valid JSON: {cause}.")
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"][1:])[1:200]
    if not path:
        return ApiError("The body must be a JSON object, sent with Content-Type: application/json.")
    return ApiError(f"{path}: {problem['msg'].removeprefix('Value error, ')}.", path)


def _from_framework(request: Request, error: HTTPException) -> ApiError:
    if error.status_code == 400:  # FastAPI could not parse the body: it is not UTF-8, say
        return ApiError(f"The body is not valid JSON: {error.__cause__}.")
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}."
    if error.status_code == 404:
        message += " An OpenAI client's base URL ends in /v1, once. /docs lists the routes."
    return ApiError(message, status=error.status_code, headers=dict(error.headers or {}))


async def _respond(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = _from_validation(error)
    elif isinstance(error, HTTPException):
        error = _from_framework(request, error)
    if not isinstance(error, ApiError):
        error = ApiError("The server failed. Its log has the cause.", status=500)
    return error.response()


def handle_errors(app: FastAPI) -> None:
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _respond)
