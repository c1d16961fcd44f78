"""What an operator does to an instance. What cannot be undone has a page of its own, which says what will happen."""

import secrets
from typing import Any, Literal

from fastapi import Request, Response

from perdure.analysis.samples import samples_of
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.engine.records import Instance
from perdure.errors import PerdureError
from perdure.web.bodies import parse
from perdure.web.inspector.formatting import compact
from perdure.web.inspector.instances import step_of
from perdure.web.inspector.pages import Form, Name, as_refusal, page, page_router, redirect, url
from perdure.web.models import callers_event
from perdure.web.responses import Refusal
from perdure.web.routing import Served

router = page_router()

Confirmed = Literal["send", "skip", "cancel", "rollback"]
Direct = Literal["retry", "pause", "resume"]


def _number(form: dict[str, str], name: str) -> int:
    text = form.get(name, "")
    if not (text.isdecimal() and len(text) < 18 and int(text)):
        raise Refusal(422, f"{name!r} must be the number of a step")
    return int(text)


def _json(form: dict[str, str], name: str, default: Any) -> Any:
    text = form.get(name, "").strip()
    return parse(text, f"the {name}") if text else default


def _send(engine: Engine, id: str, form: dict[str, str]) -> str:
    payload = _json(form, "payload", {})
    if not isinstance(payload, dict) or "type" in payload:
        raise Refusal(422, 'the payload must be a JSON object without "type", such as {"amount": 5}')
    receipt = engine.send(id, callers_event({"type": form.get("type", "").strip(), **payload}), form.get("key"))
    if receipt.reason is not None:
        # The ignored event has used its key up, so the form that is shown again needs a new one.
        form.pop("key", None)
        raise Refusal(409, f"the event was ignored: {receipt.reason}")
    return receipt.outcome


def _perform(engine: Engine, id: str, verb: Confirmed, form: dict[str, str]) -> str:
    """Carry out a confirmed form, and return the key of the notice to show."""
    match verb:
        case "send":
            return _send(engine, id, form)
        case "cancel":
            engine.cancel(id)
        case "skip":
            Backend(engine).skip_at(id, _number(form, "seen"), _json(form, "output", None))
        case "rollback":
            Backend(engine).rollback_at(id, _number(form, "seen"), _number(form, "to"), "restart_actors" in form)
    return verb


def _with_sample(engine: Engine, instance: Instance, form: dict[str, str]) -> dict[str, str]:
    """The form shows which fields the event's model requires, as a hint that is not sent."""
    samples = samples_of(Backend(engine).machine(instance.definition).event_models.get(form.get("type", "")))
    if not samples:
        return form
    return form | {"sample": compact({key: value for key, value in samples[0].items() if key != "type"})}


def _confirmation(
    request: Request, engine: Engine, id: str, verb: Confirmed, form: dict[str, str], refusal: Refusal | None = None
) -> Response:
    instance = engine.get(id)
    if verb == "skip" and instance.incident is None:
        raise Refusal(409, f"instance {id!r} has no incident any more")
    return page(
        request,
        "confirm",
        refusal.status_code if refusal else 200,
        instance=instance,
        verb=verb,
        form=_with_sample(engine, instance, form) if verb == "send" else form,
        # The key becomes the event's id, so that a form that is sent twice applies once.
        key=form["key"] if refusal and "key" in form else f"inspector {secrets.token_hex(12)}",
        step=step_of(engine, instance, _number(form, "to")) if verb == "rollback" else None,
        problem=refusal and refusal.detail,
    )


@router.get("/ui/instances/{id}/confirm/{verb}")
def ask(request: Request, engine: Served, id: Name, verb: Confirmed) -> Response:
    if request.app.state.guard.read_only:
        raise Refusal(403, "this service is read-only")
    return _confirmation(request, engine, id, verb, dict(request.query_params))


@router.post("/ui/instances/{id}/confirm/{verb}")
def confirm(request: Request, engine: Served, id: Name, verb: Confirmed, form: Form) -> Response:
    try:
        done = _perform(engine, id, verb, form)
    except (PerdureError, Refusal) as error:
        return _confirmation(request, engine, id, verb, form, as_refusal(error))
    return redirect(url(request, "instances", id, done=done))


@router.post("/ui/instances/{id}/{verb}")
def act(request: Request, engine: Served, id: Name, verb: Direct, back: Literal["incidents"] | None = None) -> Response:
    {"retry": engine.retry, "pause": engine.pause, "resume": engine.resume}[verb](id)
    return redirect(url(request, back, done=verb) if back else url(request, "instances", id, done=verb))
