"""Logging in and out, the stylesheet and the script."""

import time
from importlib.resources import files

from fastapi import Request, Response

from perdure.engine.backend import Backend
from perdure.web.guard import SESSION_SECONDS, cookie_name
from perdure.web.inspector.pages import Form, bare_page, page_router, redirect, root_of, url
from perdure.web.responses import HEADERS, Refusal
from perdure.web.routing import Served

router = page_router()

_STATIC = {
    "inspector.css": "text/css",
    "inspector.js": "text/javascript",
    "diagram.css": "text/css",
    "diagram.js": "text/javascript",
}


@router.get("/ui/login")
def show_login(request: Request, next: str = "") -> Response:
    if request.app.state.guard.digest is None:
        return redirect(url(request))
    return bare_page(request, "login", next=next, unsent={})


@router.post("/ui/login")
def log_in(request: Request, form: Form, next: str = "") -> Response:
    """A form that was posted after its login had ended comes here with no token, and goes back to be looked over."""
    guard, unsent = request.app.state.guard, {name: form[name] for name in form.keys() - {"token", "next"}}
    if not guard.is_token(form.get("token", "").strip()):
        problem = "that is not this service's token" if "token" in form else None
        return bare_page(request, "login", 403, next=next, unsent=unsent, problem=problem)
    if not next.startswith("/ui/"):
        response = redirect(url(request))
    elif unsent:
        response = redirect(f"{root_of(request)}{next}{'&' if '?' in next else '?'}review=1", 307)
    else:
        response = redirect(root_of(request) + next)
    # The scheme is taken from the browser's `Origin`, since a proxy may have ended TLS before us.
    is_secure = request.headers.get("origin", str(request.url)).startswith("https:")
    response.set_cookie(
        cookie_name(request), guard.session(), SESSION_SECONDS, path=url(request), secure=is_secure, httponly=True
    )
    return response


@router.post("/ui/logout")
def log_out(request: Request, engine: Served) -> Response:
    if login := request.app.state.guard.login_of(request):
        Backend(engine).add_logout(login.id, login.expiry, int(time.time()))
    response = redirect(url(request, "login"))
    response.delete_cookie(cookie_name(request), path=url(request))
    return response


@router.get("/ui/static/{name}")
def get_static(name: str) -> Response:
    if name not in _STATIC:
        raise Refusal(404, "there is no such file")
    return Response((files(__package__) / "static" / name).read_bytes(), headers=HEADERS, media_type=_STATIC[name])


@router.get("/ui")
@router.api_route("/ui/{rest:path}", methods=["GET", "POST"])
def get_other(request: Request) -> Response:
    if request.path_params.get("rest"):
        raise Refusal(404, "there is no such page")
    return redirect(url(request))
