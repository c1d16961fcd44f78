"""What the pages have in common: addresses, templates, headers, forms and errors."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import AfterValidator
from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse

from perdure.engine.backend import Backend
from perdure.errors import PerdureError
from perdure.logs import logger
from perdure.web.bodies import read_body
from perdure.web.inspector import formatting
from perdure.web.paths import Segment, route_path
from perdure.web.responses import HEADERS, Refusal, status_of
from perdure.web.visitors import visitor_of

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
    "waiting": "The event is stored, and a worker will apply it in its turn.",
    "ignored": "The event was ignored. The timeline says why.",
    "repeat": "That form had been sent already and was carried out then, so nothing was done again.",
    "retry": "A worker will try again.",
    "skip": "Skipped.",
    "pause": "Paused.",
    "resume": "Resumed.",
    "cancel": "Cancelled.",
    "ended": "It had already ended, so nothing was changed.",
    "dropped": "It had already ended. The effects that its incident held were discarded.",
    "was-paused": "It was paused already, so nothing was changed.",
    "not-paused": "It was not paused, so nothing was changed.",
    "rollback": "Rolled back.",
    "edit": "The context was changed.",
    "fork": "This is the new instance.",
    "erase": "The instance was erased.",
    "requeue": "The dead letter was handed to its instance again.",
    "too-late": "The dead letter is gone, but its instance has ended, so the event is ignored.",
    "discard": "The dead letter was discarded.",
}
_SECTIONS = {
    "instances": "Instances",
    "incidents": "Incidents",
    "dead-letters": "Dead letters",
    "audit": "Audit log",
}
_MAX_FIELDS = 1000

_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.filters.update({each.__name__: each for each in formatting.FILTERS})


def _name(segment: str) -> str:
    """A browser resolves the segments `.` and `..` however they are escaped, so an id of only dots gets two more."""
    return segment if segment.strip(".") else segment[2:]


Name = Annotated[Segment, AfterValidator(_name)]


def root_of(request: HTTPConnection) -> str:
    return quote(request.scope.get("root_path", "").rstrip("/"))


def url(request: HTTPConnection, /, *segments: str, **query: Any) -> str:
    """The address of a page, with the parameters that have a value."""
    path = "/".join(quote(each if each.strip(".") else f"{each}..", safe="") for each in segments)
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, doseq=True)
    return f"{root_of(request)}/{'ui/' if path else ''}{path}{'?' if given else ''}{given}"


def own_path(request: HTTPConnection, /, **changes: str | None) -> str:
    """This request's path and query below the prefix, with some parameters set or taken away."""
    kept = [pair for pair in request.query_params.multi_items() if pair[0] not in changes]
    query = urlencode([*kept, *(pair for pair in changes.items() if pair[1] is not None)])
    return route_path(request.scope) + (f"?{query}" if query else "")


def redirect(address: str, code: int = 303) -> Response:
    """With 307, the browser sends its form there too."""
    return RedirectResponse(address, code, _HEADERS)


def bare_page(request: HTTPConnection, template: str, code: int = 200, /, **values: Any) -> Response:
    """A page that reads nothing from the database."""
    visitor = visitor_of(request)
    common = {
        "url": partial(url, request),
        "read_only": visitor.is_admitted and not visitor.may_write,
        "has_session": visitor.has_session,
        "user": visitor.name,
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


def _ways_on(request: HTTPConnection, status: int) -> list[tuple[str, str]]:
    """The label and address of the pages that are nearest to one that failed."""
    section, name, *rest = [*route_path(request.scope).split("/")[2:], "", ""]
    is_read, id, ways = request.scope["method"] == "GET", _name(unquote(name)), list[tuple[str, str]]()
    if status >= 500 and is_read:
        ways.append(("Try again", root_of(request) + own_path(request)))
    if section == "instances" and id and (any(rest) or request.query_params):
        ways.append(("Go to the instance", url(request, section, id)))
    elif section == "instances" and id and status == 404:
        ways.append(("Search for it", url(request, section, search=id)))
    section = name if section == "bulk" else section
    nearest = [(_SECTIONS[section], url(request, section))] if section in _SECTIONS else []
    return [*ways, *nearest, ("Charts", url(request))]


def refusal_page(request: HTTPConnection, refusal: Refusal) -> Response:
    status, is_read = refusal.status_code, request.scope["method"] == "GET"
    if status == 401:
        # A form goes along to the login, which gives it back afterwards.
        wanted = own_path(request)
        return redirect(url(request, "login", next=None if wanted == "/" else wanted), 303 if is_read else 307)
    values: dict[str, Any] = {"heading": HTTPStatus(status).phrase.capitalize(), "detail": refusal.detail}
    values |= {"ways": _ways_on(request, status), "is_in_doubt": status >= 500 and not is_read}
    if isinstance(request, Request) and visitor_of(request).is_admitted and status < 500:
        with suppress(PerdureError):  # The navigation has counts, which the page can do without.
            return page(request, "error", status, **values)
    return bare_page(request, "error", status, **values)


def as_refusal(error: PerdureError | Refusal) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal(status_of(error), str(error))


async def _form(request: Request) -> dict[str, str]:
    """The parameters of the address, and the fields that were posted to it."""
    if request.method == "GET":
        return dict(request.query_params)
    body = await read_body(request)
    if body and not request.headers.get("content-type", "").startswith("application/x-www-form-urlencoded"):
        raise Refusal(415, "this address takes a form")
    try:
        text = body.decode()
        return {**request.query_params, **dict(parse_qsl(text, True, errors="strict", max_num_fields=_MAX_FIELDS))}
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
                refusal = Refusal(422, f"{fault['loc'][-1]}: {fault['msg']}")
            except (PerdureError, Refusal) as error:
                refusal = as_refusal(error)
            except Exception:
                logger.exception("A page of the inspector failed")
                refusal = Refusal(500, "the page failed; the server's log says why")
            return await run_in_threadpool(refusal_page, request, refusal)

        return handle_with_error_pages


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)
