"""What the pages have in common: addresses, templates, headers, forms and errors."""

from collections.abc import Callable, Coroutine
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import parse_qsl, quote, urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import AfterValidator
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse

from perdure.engine.backend import Backend
from perdure.errors import PerdureError
from perdure.web.bodies import read_body
from perdure.web.inspector import formatting
from perdure.web.paths import Segment, route_path
from perdure.web.responses import HEADERS, Refusal, status_of

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
# With `no-referrer` a browser would send our own forms with `Origin: null`.
_HEADERS = {**HEADERS, "Content-Security-Policy": _POLICY, "Referrer-Policy": "same-origin"}

# An address names its notice by key, so that a link cannot put words on a page.
_NOTICES = {
    "applied": "The event was applied.",
    "deferred": "The event was deferred, and is kept for a later state.",
    "duplicate": "That form had been sent already, so the event was not applied again.",
    "waiting": "The event is stored, and a worker will apply it in its turn.",
    "retry": "A worker will try again.",
    "skip": "Skipped.",
    "pause": "Paused.",
    "resume": "Resumed.",
    "cancel": "Cancelled.",
    "rollback": "Rolled back.",
    "discard": "The dead letter was discarded.",
}

_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.filters.update({each.__name__: each for each in formatting.FILTERS})

# A browser resolves the segments `.` and `..` however they are escaped, so an id of only dots gets two more.
Name = Annotated[Segment, AfterValidator(lambda name: name if name.strip(".") else name[2:])]


def root_of(request: HTTPConnection) -> str:
    return quote(request.scope.get("root_path", "").rstrip("/"))


def url(request: HTTPConnection, /, *segments: str, **query: Any) -> str:
    """The address of a page, with the parameters that have a value."""
    path = "/".join(quote(each if each.strip(".") else f"{each}..", safe="") for each in segments)
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, doseq=True)
    return f"{root_of(request)}/{'ui/' if path else ''}{path}{'?' if given else ''}{given}"


def redirect(address: str) -> Response:
    return RedirectResponse(address, 303, _HEADERS)


def bare_page(request: HTTPConnection, template: str, code: int = 200, /, **values: Any) -> Response:
    """A page that reads nothing from the database."""
    guard = request.app.state.guard
    common = {
        "url": partial(url, request),
        "read_only": guard.read_only,
        "has_session": guard.has_session(request),
        "notice": _NOTICES.get(request.query_params.get("done", "")),
        **dict.fromkeys(("now", "counts", "problem")),
    }
    text = _templates.get_template(f"{template}.html").render({**common, **values})
    return HTMLResponse(text.encode(errors="backslashreplace"), code, _HEADERS)


def page(request: Request, template: str, code: int = 200, /, **values: Any) -> Response:
    backend = Backend(request.app.state.engine)
    incidents, letters = backend.count_troubles()
    counts = {"incidents": incidents, "dead-letters": letters}
    has_worker = any(each.is_alive for each in backend.engine.workers())
    return bare_page(request, template, code, now=backend.now(), counts=counts, has_worker=has_worker, **values)


def refusal_page(request: HTTPConnection, refusal: Refusal) -> Response:
    if refusal.status_code == 401:
        query = request.scope["query_string"].decode("latin-1")
        wanted = route_path(request.scope) + (f"?{query}" if query else "")
        is_worth_returning_to = request.scope["method"] == "GET" and wanted != "/"
        return redirect(url(request, "login", next=wanted if is_worth_returning_to else None))
    heading = HTTPStatus(refusal.status_code).phrase.capitalize()
    return bare_page(request, "error", refusal.status_code, heading=heading, detail=refusal.detail)


def as_refusal(error: PerdureError | Refusal) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal(status_of(error), str(error))


async def _form(request: Request) -> dict[str, str]:
    if not request.headers.get("content-type", "").startswith("application/x-www-form-urlencoded"):
        raise Refusal(415, "this address takes a form")
    try:
        return dict(parse_qsl((await read_body(request)).decode(), errors="strict", max_num_fields=20))
    except ValueError:
        raise Refusal(400, "the form is not UTF-8, or has too many fields") from None


Form = Annotated[dict[str, str], Depends(_form)]


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_with_error_pages(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                fault = error.errors()[0]
                return refusal_page(request, Refusal(422, f"{fault['loc'][-1]}: {fault['msg']}"))
            except (PerdureError, Refusal) as error:
                return refusal_page(request, as_refusal(error))

        return handle_with_error_pages


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)
