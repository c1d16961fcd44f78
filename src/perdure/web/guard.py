"""Who may make a request. Every request passes here before it is routed, and before its body is read.

A bearer token is proof enough, since no browser adds one by itself. Without a token, whoever can reach the port is
trusted, but not the pages that their browser has open. Such a page can aim a request at us, which `Sec-Fetch-Site` and
`Origin` give away, or point its own name at our address to pass for the same origin, which `Host` gives away.

The inspector's login gives a cookie, which a browser does add by itself. So it opens only the inspector's pages, and
those are always checked for their origin. Logging out is noted in the database, so that no copy of the cookie works.
"""

import hashlib
import hmac
import ipaddress
import re
import secrets
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.chart.data import brief
from perdure.engine.backend import Backend
from perdure.errors import StoreError, UsageError
from perdure.web.paths import route_path
from perdure.web.responses import Refusal
from perdure.web.visitors import Question, Visitor, admit, ask

OPEN_PATHS = frozenset({"/healthz", "/readyz"})
SESSION_SECONDS = 12 * 3600

_BEFORE_LOGIN = frozenset({"/ui/login", "/ui/logout"})
_STATIC = "/ui/static/"
_READS = frozenset({"GET", "HEAD", "OPTIONS"})
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+?)\.?)(?::\d*)?")
_HOST_PATTERN = re.compile(r"\*|(\*\.)?[a-z0-9_.-]+")


class Login(NamedTuple):
    id: str
    # In epoch seconds.
    expiry: int


class Guard:
    def __init__(
        self,
        token: str | None,
        read_only: bool,
        allowed_hosts: Iterable[str],
        user: Question[str | None] | None = None,
        may_write: Question[bool] | None = None,
    ) -> None:
        self.user, self.may_write = user, may_write
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise UsageError("the token must be visible ASCII characters with no spaces, and not be empty")
        self.digest = None if token is None else _digest(token)
        self.read_only = read_only
        self.hosts = [each.lower() for each in ([allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts)]
        for host in self.hosts:
            if not _HOST_PATTERN.fullmatch(host):
                raise UsageError(f"an allowed host is a name such as 'example.com' or '*.example.com', not {host!r}")

    def is_token(self, offered: str) -> bool:
        # Digests have one length, so the time taken does not tell the token's.
        return self.digest is not None and hmac.compare_digest(_digest(offered), self.digest)

    def session(self) -> str:
        """A cookie's value. It is signed with the token, so every process knows it, and a new token ends it."""
        return self._signed(f"{int(time.time()) + SESSION_SECONDS}.{secrets.token_hex(16)}")

    def _signed(self, text: str) -> str:
        assert self.digest is not None
        return f"{text}.{hmac.new(self.digest, f'session {text}'.encode(), 'sha256').hexdigest()}"

    def login_of(self, request: HTTPConnection) -> Login | None:
        """The login that a request's cookie stands for, if that is ours and has not expired."""
        cookie = request.cookies.get(cookie_name(request), "")
        parts = re.fullmatch(r"(([0-9]{1,12})\.([0-9a-f]{32}))\.[0-9a-f]{64}", cookie)
        if parts is None or self.digest is None or not hmac.compare_digest(cookie, self._signed(parts[1])):
            return None
        return Login(parts[3], int(parts[2])) if int(parts[2]) > time.time() else None

    async def _has_session(self, request: HTTPConnection) -> bool:
        login = self.login_of(request) if is_page(request) else None
        try:
            return bool(login and not await run_in_threadpool(Backend(request.app.state.engine).has_logout, login.id))
        except StoreError:
            raise Refusal(503, "the database does not answer, so your login cannot be checked") from None

    async def check(self, request: Request) -> None:
        """Raise a `Refusal` unless the request may go on."""
        path, is_write = route_path(request.scope), request.scope["method"] not in _READS
        if path in OPEN_PATHS:
            return
        if self.digest is None:
            self.check_host(request)
        if self.digest is None or is_page(request):
            check_site(request)
        if is_page(request) and is_write and not {"origin", "sec-fetch-site"} & set(request.headers):
            raise Refusal(403, "a form must say which origin it comes from; programs should use the JSON routes")
        if path in _BEFORE_LOGIN or (path.startswith(_STATIC) and not is_write):
            return
        has_session = await self._has_session(request)
        if self.digest is not None and not has_session:
            self.check_bearer(request)
        if is_write or is_page(request):
            admit(request, visitor := await self._visitor(request, has_session))
            if is_write and not visitor.may_write:
                raise Refusal(403, "this service is read-only" + ("" if self.read_only else " for you"))

    async def _visitor(self, request: Request, has_session: bool) -> Visitor:
        try:
            name = await ask(self.user, request) if self.user else None
            may_write = not self.read_only and (self.may_write is None or await ask(self.may_write, request))
        except HTTPException as error:  # The application's own way of turning a request away.
            raise Refusal(403 if error.status_code == 401 else error.status_code, str(error.detail)) from error
        return Visitor(True, None if name is None else str(name), bool(may_write), has_session)

    def check_bearer(self, request: HTTPConnection) -> None:
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not self.is_token(offered.strip()):
            detail = "the token is missing or wrong; send it as 'Authorization: Bearer <token>'"
            raise Refusal(401, detail, {"WWW-Authenticate": "Bearer"})

    def check_host(self, request: HTTPConnection) -> None:
        host = request.headers.get("host", "")
        parts = _HOST.fullmatch(host.lower())
        own, _ = request.scope.get("server") or (None, None)
        if parts is None or not self._serves(parts["address"] or parts["name"], own):
            raise Refusal(403, f"the host {brief(host)} is not served; add it to allowed_hosts, or set a token")

    def _serves(self, name: str, own: str | None) -> bool:
        is_listed = any(name.endswith(each[1:]) if each[0] == "*" else name == each for each in self.hosts)
        return is_listed or name in ("localhost", own) or _is_address(name)


def is_page(request: HTTPConnection) -> bool:
    path = route_path(request.scope)
    return path in ("/", "/ui") or path.startswith("/ui/")


def cookie_name(request: HTTPConnection) -> str:
    """Browsers share cookies between ports and with the paths below, so two services on one host need two names."""
    home = request.headers.get("host", "") + request.scope.get("root_path", "")
    return f"perdure_{_digest(home).hex()[:8]}"


def check_site(request: HTTPConnection) -> None:
    """Refuse what a page of another origin asks for. A link may lead here, since its page cannot see the answer."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        is_link = request.scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        is_own = is_link or headers["sec-fetch-site"] in ("same-origin", "none")
    else:
        is_own = "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")
    if not is_own:
        raise Refusal(403, "a page of another origin may not use this service")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _is_address(name: str) -> bool:
    """Whether a host is an IP address. That needs no DNS, so it cannot be pointed at us by rebinding."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class Guarded:
    def __init__(self, app: ASGIApp, guard: Guard, refusal_page: Callable[[HTTPConnection, Refusal], Response]) -> None:
        self.app = app
        self.refusal_page = refusal_page
        self.guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] == "http":
            request = Request(scope)
            try:
                await self.guard.check(request)
            except Refusal as refusal:
                page = partial(run_in_threadpool, self.refusal_page, request, refusal)
                response = await page() if is_page(request) else refusal.response()
                return await response(scope, receive, send)
        await self.app(scope, receive, send)
