"""One dead letter, and what an operator does with it."""

from dataclasses import replace
from typing import Any, Literal

from fastapi import Request, Response

from perdure.chart.data import brief
from perdure.engine.arguments import Attribution
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.engine.records import DeadLetter, Key, Message
from perdure.errors import InstanceNotFoundError
from perdure.web.inspector.confirmations import Confirmation
from perdure.web.inspector.formatting import in_full
from perdure.web.inspector.pages import Form, Name, page, page_router, redirect, url
from perdure.web.models import callers_event
from perdure.web.responses import Refusal
from perdure.web.routing import Served

router = page_router()

Verb = Literal["retry", "correct", "discard"]


def _letter(engine: Engine, id: str) -> DeadLetter:
    found = Backend(engine).dead_letter(id)
    if found is None:
        raise Refusal(404, f"there is no dead letter {brief(id)}; it may have been retried or discarded")
    return found[0]


def has_ended(engine: Engine, to: str | Key | None) -> bool:
    """Whether an event would be ignored for coming too late. A key leads only to a live instance."""
    try:
        return isinstance(to, str) and engine.get(to).status != "active"
    except InstanceNotFoundError:
        return False


class _Resolve(Confirmation):
    template = "dead_letter"

    def __init__(self, request: Request, engine: Engine, form: dict[str, str], id: str, verb: Verb) -> None:
        super().__init__(request, engine, form)
        self.id, self.verb = id, verb
        self.call = "skip_dead_letter" if verb == "discard" else "retry_dead_letter"

    def home(self, done: str | None = None) -> str:
        return url(self.request, "dead-letters", done=done)

    def values(self) -> dict[str, Any]:
        letter = _letter(self.engine, self.id)
        event = (letter.body or "") if letter.event is None else in_full(letter.event)
        is_late = self.verb != "discard" and has_ended(self.engine, letter.instance_id)
        return {"letter": letter, "verb": self.verb, "event": self.form.get("event", event), "is_late": is_late}

    def corrected(self) -> Message:
        """It keeps the letter's other options, such as its place in a sequence."""
        event, to = callers_event(self.json("event", None)), self.form.get("instance_id", "")
        original = self.backend.dead_letter_message(self.id)
        if original is None:
            return Message(to, event)
        return replace(original, event=event, instance_id=to, hold=None) if to else replace(original, event=event)

    def perform(self, who: Attribution) -> Response:
        if self.verb == "discard":
            self.engine.skip_dead_letter(self.id, **who)
            return redirect(self.home("discard"))
        corrected = self.corrected() if self.verb == "correct" else None
        is_late = has_ended(self.engine, (corrected or _letter(self.engine, self.id)).instance_id)
        self.engine.retry_dead_letter(self.id, corrected, **who)
        return redirect(self.home("too-late" if is_late else "requeue"))


@router.get("/ui/dead-letters/{id}")
def show_dead_letter(request: Request, engine: Served, id: Name) -> Response:
    return page(request, "dead_letter", letter=_letter(engine, id))


@router.api_route("/ui/dead-letters/{id}/{verb}", methods=["GET", "POST"])
def resolve(request: Request, engine: Served, id: Name, verb: Verb, form: Form) -> Response:
    return _Resolve(request, engine, form, id, verb).respond()
