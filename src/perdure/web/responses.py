"""What goes out: JSON that keeps every value as it is, pages of it, and errors as problem details (RFC 9457)."""

from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from itertools import islice
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Match

from perdure import errors
from perdure.chart.data import dumps, joined_path
from perdure.chart.records import fields_of
from perdure.engine.backend import Scan
from perdure.engine.plain import plain, plain_reason
from perdure.errors import path_text
from perdure.logs import logger

Item = TypeVar("Item")

PROBLEM = "application/problem+json"
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

_MAX_FAULTS = 10
_MAX_FIELDS = 100
_STATUSES: dict[type, int] = {
    errors.InstanceNotFoundError: 404,
    errors.ConflictError: 409,
    errors.InstanceCancelledError: 409,
    errors.Failure: 409,
    errors.Refusal: 409,
    errors.DataError: 422,
    errors.UsageError: 422,
    errors.TransitionError: 422,
    errors.StoreError: 503,
}


MAX_PAGE_SIZE = 8 << 20


class Json(JSONResponse):
    def __init__(self, content: Any, status_code: int = 200, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(content, status_code, {**HEADERS, **(headers or {})})

    def render(self, content: Any) -> bytes:
        # A message may quote a lone surrogate that was refused. Python's escape for it is also JSON's.
        return dumps(plain(content)).encode(errors="backslashreplace")


class _Problem(Json):
    media_type = PROBLEM


def page(found: Scan[Item] | Iterable[Item], limit: int, cursor: Callable[[Item], Any], **more: Any) -> Json:
    """`found` has one item more than the `limit` if another page follows. Large items make the page shorter."""
    if isinstance(found, Scan):
        return found.into(lambda items: page(items, limit, cursor, **more))
    items, size, last = list[Any](), 0, None
    for item in found:
        if len(items) == limit or size >= MAX_PAGE_SIZE:
            return Json({"items": items, "next": last})
        items.append(plain(item))
        size, last = size + len(dumps(items[-1])), cursor(item)
    return Json({"items": items, "next": None, **more})


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None, **members: Any) -> Response:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    if status == 422:
        faults = islice(members.get("fields", {}).items(), _MAX_FIELDS)
        members["fields"] = {path[:200]: reason for path, reason in faults if path}
    return _Problem({**body, **members}, status, headers)


class Refusal(HTTPException):
    """A request that is not carried out, for a reason that is HTTP's and not the engine's."""

    def response(self) -> Response:
        return problem(self.status_code, self.detail, self.headers)


def status_of(error: errors.PerdureError) -> int:
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)


def _allowed(request: Request) -> str:
    """All the methods that a path takes. The router itself names only those of the first route that has it."""
    methods = ("DELETE", "GET", "POST", "PUT")
    tried = (
        (each, route.matches({**request.scope, "method": each})) for each in methods for route in request.app.routes
    )
    return ", ".join(method for method, (match, _) in tried if match is Match.FULL)


async def _refused(request: Request, error: HTTPException) -> Response:
    if isinstance(error, Refusal):
        return error.response()
    if error.status_code == 404:
        return problem(404, "there is no such route; /openapi.json lists them, and a slash in an id is written %2F")
    if error.status_code == 405:
        allowed = _allowed(request)
        return problem(405, f"this route takes {allowed}", {"Allow": allowed})
    return problem(error.status_code, error.detail, error.headers)


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    faults = [f"{path_text(each['loc']):.100}: {each['msg']}" for each in error.errors()[:_MAX_FAULTS]]
    fields: dict[str, str] = {}
    for place in dict.fromkeys(each["loc"][0] for each in error.errors()):
        found = [{**each, "loc": each["loc"][1:]} for each in error.errors() if each["loc"][0] == place]
        fields |= fields_of(found, error.body) if place == "body" else {each["loc"][0]: each["msg"] for each in found}
    for each in error.errors():
        if isinstance(cause := each.get("ctx", {}).get("error"), errors.DataError) and cause.fields:
            fields.pop(outer := path_text(each["loc"][1:]), None)
            fields |= {joined_path(outer, inner): reason for inner, reason in cause.fields.items()}
    return problem(422, "; ".join(faults), fields=fields)


async def _failed(request: Request, error: errors.PerdureError) -> Response:
    status, code = status_of(error), type(error).__name__
    if isinstance(error, errors.Failure):
        failure = {"type": error.type, "message": str(error), "data": error.data}
        return problem(status, str(error), code=code, error=failure)
    if isinstance(error, errors.Refusal):
        return problem(status, str(error), code=code, reason=plain_reason(error))
    if isinstance(error, errors.DataError):
        return problem(status, str(error), code=code, fields=error.fields)
    if status >= 500:
        logger.error("A request failed: %s", error)
    return problem(status, str(error), {"Retry-After": "1"} if status == 503 else None, code=code)


async def _crashed(request: Request, error: Exception) -> Response:
    return problem(500, "the request failed; the server's log says why")


def handle_errors(app: FastAPI) -> None:
    app.exception_handler(HTTPException)(_refused)
    app.exception_handler(RequestValidationError)(_invalid)
    app.exception_handler(errors.PerdureError)(_failed)
    app.exception_handler(Exception)(_crashed)
