"""The course of every change: a page says what will happen and asks who and why, and its form is carried out once.

The form's key is in its address, so that going back to it or reloading it gives the same key. The key is the action's
`action_id`, and so the audit log knows whether the form has been carried out.
"""

import re
import secrets
from abc import ABC, abstractmethod
from typing import Any
from urllib.parse import quote, unquote

from fastapi import Request, Response

from perdure.engine.arguments import Attribution
from perdure.engine.backend import Backend, DatabaseError
from perdure.engine.engine import Engine
from perdure.errors import DataError, PerdureError
from perdure.web.bodies import parse
from perdure.web.inspector.pages import as_refusal, own_path, page, redirect, root_of, url
from perdure.web.responses import Refusal
from perdure.web.visitors import visitor_of

_NAME_COOKIE, _NAME_SECONDS = "perdure_name", 365 * 86400


def signer(request: Request, typed: str = "") -> str:
    return visitor_of(request).name or typed or "the inspector"


class Confirmation(ABC):
    # The name of the engine's call, and the template under `confirm/`.
    call: str
    template: str

    def __init__(self, request: Request, engine: Engine, form: dict[str, str]) -> None:
        self.request, self.engine, self.backend, self.form = request, engine, Backend(engine), form
        self.key = request.query_params.get("key") or f"inspector-{secrets.token_hex(12)}"
        if not re.fullmatch(r"[a-z0-9-]{1,64}", self.key):
            raise Refusal(422, "this form's key is malformed; open the form again")

    @abstractmethod
    def values(self) -> dict[str, Any]:
        """What the page shows. Raises a `Refusal` if there is nothing left to confirm."""

    @abstractmethod
    def perform(self, who: Attribution) -> Response: ...

    @abstractmethod
    def home(self, done: str | None = None) -> str:
        """The address to go back to, with the key of a notice."""

    def is_done(self) -> bool:
        return self.backend.count_done(self.call, self.key) > 0

    def done_so_far(self) -> str | None:
        """How many it has changed, if the form is of a kind that can be cut short."""
        return None

    def number(self, name: str) -> int:
        text = self.form.get(name, "")
        if not re.fullmatch(r"[0-9]{1,17}", text):
            raise Refusal(422, f"{name!r} must be a whole number")
        return int(text)

    def json(self, name: str, default: Any) -> Any:
        text = self.form.get(name, "").strip()
        return parse(text, f"the {name}") if text else default

    def respond(self) -> Response:
        request = self.request
        if not visitor_of(request).may_write:
            raise Refusal(403, "this service is read-only for you")
        if request.method == "POST" and "review" not in self.form:
            return self._submit()
        if "key" not in self.form:
            return redirect(self._address(self.key))
        if self.is_done():
            return page(request, "confirm/done", home=self.home(), again=self._address(None), part=self.done_so_far())
        return self.show(self.template, **self.values())

    def _address(self, key: str | None) -> str:
        return root_of(self.request) + own_path(self.request, key=key, review=None)

    def _submit(self) -> Response:
        if self.is_done():
            return redirect(self.home("repeat"))
        typed = self.form.get("by", "").strip()
        by = signer(self.request, typed)
        try:
            response = self.perform(Attribution(by=by, reason=self.form.get("reason"), action_id=self.key))
        except DatabaseError:
            raise
        except (PerdureError, Refusal) as error:
            if self.is_done():  # by the other click of a double click
                return redirect(self.home("repeat"))
            refusal, faults = as_refusal(error), error.fields if isinstance(error, DataError) else {}
            return self.show(self.template, refusal.status_code, problem=refusal.detail, faults=faults, **self.values())
        if typed:
            response.set_cookie(_NAME_COOKIE, quote(typed), _NAME_SECONDS, path=url(self.request), httponly=True)
        return response

    def show(self, template: str, code: int = 200, **values: Any) -> Response:
        name = self.form.get("by") or unquote(self.request.cookies.get(_NAME_COOKIE, ""))
        common = {
            "form": self.form,
            "address": self._address(self.key),
            "home": self.home(),
            "name": name,
            "faults": {},
        }
        return page(self.request, f"confirm/{template}", code, **common | values)
