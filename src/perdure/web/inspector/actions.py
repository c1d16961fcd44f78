"""What an operator does to one instance."""

from typing import Any, Literal

from fastapi import Request, Response

from perdure.chart.data import dumps
from perdure.engine.arguments import Attribution
from perdure.engine.backend import DatabaseError
from perdure.engine.engine import Engine
from perdure.engine.records import Instance, Timer
from perdure.errors import ConflictError, KeyTakenError, PerdureError
from perdure.errors import Refusal as EventRefusal
from perdure.web.inspector.confirmations import Confirmation, signer
from perdure.web.inspector.event_fields import Field, fields_of, payload_of
from perdure.web.inspector.formatting import changes, in_full
from perdure.web.inspector.pages import Form, Name, page_router, redirect, url
from perdure.web.models import callers_event
from perdure.web.responses import Refusal
from perdure.web.routing import Served

router = page_router()

Verb = Literal["send", "retry", "skip", "cancel", "pause", "resume", "rollback", "edit", "fork", "erase"]

# The most characters of a context that a form has, since they all have to be posted back.
_MAX_EDITED = 100_000


class _Action(Confirmation):
    def __init__(self, request: Request, engine: Engine, form: dict[str, str], id: str, verb: Verb) -> None:
        super().__init__(request, engine, form)
        self.id, self.call, self.template = id, verb, verb

    def home(self, done: str | None = None) -> str:
        segments = ["incidents"] if self.form.get("back") == "incidents" else ["instances", self.id]
        return url(self.request, *segments, done=done)

    def values(self) -> dict[str, Any]:
        instance = self.engine.get(self.id)
        return {"instance": instance, **self.preview(instance)}

    def preview(self, instance: Instance) -> dict[str, Any]:
        return {}

    def expect_seen(self) -> int:
        """A confirmation is for the version that its page showed, and not for a later incident or step."""
        if (seen := self.number("seen")) != self.engine.get(self.id).version:
            raise Refusal(409, "the instance changed while this page was open, so nothing was done; check it again")
        return seen


class _Send(_Action):
    def fields(self, instance: Instance) -> list[Field] | None:
        model = self.backend.machine(instance.definition).event_models.get(self.form.get("type", "").strip())
        return fields_of(model) if model and "payload" not in self.form else None

    def preview(self, instance: Instance) -> dict[str, Any]:
        return {"fields": self.fields(instance)}

    def perform(self, who: Attribution) -> Response:
        fields = self.fields(self.engine.get(self.id))
        payload = self.json("payload", {}) if fields is None else payload_of(fields, self.form)
        if not isinstance(payload, dict) or "type" in payload:
            raise Refusal(422, 'the payload must be a JSON object without "type", such as {"amount": 5}')
        event = callers_event({"type": self.form.get("type", "").strip(), **payload})
        # A form of release 0.1.0 has no key in its address, and its event is stored even if it is ignored.
        is_strict = "key" in self.request.query_params
        try:
            # A strict send that is refused leaves the key unused, so the form can be corrected and sent again.
            outcome = self.send(event, who, strict=is_strict)
        except EventRefusal as refusal:
            if refusal.kind != "waiting":
                raise Refusal(409, f"the event was refused: {refusal}") from refusal
            outcome = self.send(event, who, strict=False)
        except KeyTakenError:
            raise
        except ConflictError:  # This process lacks the guards, so a worker has to judge it.
            outcome = self.send(event, who, strict=False)
        return redirect(self.home("repeat" if outcome == "duplicate" else outcome))

    def send(self, event: dict[str, Any], who: Attribution, strict: bool) -> str:
        event_id = self.form.get("key") or self.key
        return self.engine.send(self.id, event, event_id, strict=strict, by=who["by"], reason=who["reason"]).outcome


class _OnIncident(_Action):
    def preview(self, instance: Instance) -> dict[str, Any]:
        if instance.incident is None:
            raise Refusal(409, f"instance {self.id!r} has no incident any more, so there is nothing to {self.call}")
        return {}

    def perform(self, who: Attribution) -> Response:
        if self.call == "retry":
            self.engine.retry(self.id, **who)
        else:
            self.engine.skip(self.id, self.json("output", None), expected_version=self.expect_seen(), **who)
        return redirect(self.home(self.call))


class _Control(_Action):
    """These calls leave an instance as it is where they do not apply, so the notice goes by what was recorded."""

    def preview(self, instance: Instance) -> dict[str, Any]:
        has_work = instance.paused if self.call == "resume" else self.call == "cancel" and instance.incident
        if instance.status != "active" and not has_work:
            raise Refusal(409, f"instance {self.id!r} has already ended, so there is nothing to {self.call}")
        return {}

    def perform(self, who: Attribution) -> Response:
        after: Instance = getattr(self.engine, self.call)(self.id, **who)
        if self.is_done():
            done = "dropped" if self.call == "cancel" and after.status != "stopped" else self.call
        else:
            done = "ended" if after.status != "active" else "was-paused" if after.paused else "not-paused"
        return redirect(self.home(done))


class _Rollback(_Action):
    def preview(self, instance: Instance) -> dict[str, Any]:
        to = self.number("to")
        try:
            snapshot, actors = self.backend.preview_rollback(self.id, max(to, 1))
        except DatabaseError:
            raise
        except PerdureError as error:
            raise Refusal(409, f"it cannot be rolled back: {error}") from error
        timers = [Timer(id, timer["due"]) for id, timer in snapshot.ledger.timers.items()]
        timers.sort(key=lambda each: each.due)
        changed = changes(instance.context, snapshot.context)
        return {"to": to, "snapshot": snapshot, "actors": actors, "timers": timers, "changed": changed}

    def perform(self, who: Attribution) -> Response:
        to, restarts = self.number("to"), "restart_actors" in self.form
        self.engine.rollback(self.id, to, restart_actors=restarts, expected_version=self.expect_seen(), **who)
        return redirect(self.home("rollback"))


class _WithContext(_Action):
    """The form has the context of the version `at`, and only the fields that differ from it are set."""

    def shown(self, version: int) -> tuple[dict[str, Any], list[str]]:
        """The fields that the form has, and the names of those that are too large for it."""
        context, fields, room = self.engine.snapshot_at(self.id, version).context, {}, _MAX_EDITED
        for name, value in context.items():
            if (size := len(in_full({name: value}))) <= room:
                fields[name], room = value, room - size
        return fields, [name for name in context if name not in fields]

    def preview(self, instance: Instance) -> dict[str, Any]:
        at = self.number("at") if self.form.get("at") else instance.version
        fields, left_out = self.shown(at)
        return {"at": at, "context": self.form.get("context", in_full(fields)), "left_out": left_out}

    def edited(self) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
        """The fields as they were shown, those that were set, and the names of those that were removed."""
        before, after = self.shown(self.number("at"))[0], self.json("context", None)
        if not isinstance(after, dict):
            raise Refusal(422, "the context must be a JSON object")
        fields = {name: it for name, it in after.items() if name not in before or dumps(it) != dumps(before[name])}
        return before, fields, [name for name in before if name not in after]


class _Edit(_WithContext):
    def perform(self, who: Attribution) -> Response:
        (before, fields, drop), now = self.edited(), self.engine.get(self.id)
        if not (fields or drop):
            raise Refusal(422, "nothing was changed in the context")
        # A busy instance may have moved on, which matters only where it has changed the same fields.
        for name in (*fields, *drop):
            if dumps(before.get(name)) != dumps(now.context.get(name)):
                raise Refusal(409, f"{name!r} changed while this page was open, so nothing was done; open it again")
        reason, by = who["reason"] or "", who["by"]
        self.engine.edit(
            self.id, fields, drop=drop, reason=reason, expected_version=now.version, by=by, action_id=self.key
        )
        return redirect(self.home("edit"))


class _Fork(_WithContext):
    def home(self, done: str | None = None) -> str:
        return url(self.request, "instances", self.new_id if done else self.id, done=done)

    @property
    def new_id(self) -> str:
        return self.form.get("id", "").strip() or f"{self.id[:200]}-fork-{self.key[-6:]}"

    def preview(self, instance: Instance) -> dict[str, Any]:
        values = super().preview(instance)
        snapshot = self.engine.snapshot_at(self.id, values["at"])
        return values | {"snapshot": snapshot, "actors": list(snapshot.ledger.actors), "new_id": self.new_id}

    def perform(self, who: Attribution) -> Response:
        (_, fields, drop), at, restarts = self.edited(), self.number("at"), "restart_actors" in self.form
        if drop:
            raise Refusal(422, f"a fork can set fields, but cannot remove {drop[0]!r}")
        if not self.engine.fork(self.id, at=at, id=self.new_id, fields=fields, restart_actors=restarts, **who).created:
            raise Refusal(409, f"another instance has the id {self.new_id!r}, so nothing was forked")
        return redirect(self.home("fork"))


class _Erase(_Action):
    def home(self, done: str | None = None) -> str:
        return url(self.request, "audit", instance=self.id, done=done) if done else super().home()

    def preview(self, instance: Instance) -> dict[str, Any]:
        return {"children": self.backend.count_children(self.id), "is_file": self.backend.sqlite_path is not None}

    def perform(self, who: Attribution) -> Response:
        self.engine.erase(self.id, vacuum="vacuum" in self.form, **who)
        return redirect(self.home("erase"))


_ACTIONS: dict[Verb, type[_Action]] = {
    "send": _Send,
    "retry": _OnIncident,
    "skip": _OnIncident,
    "cancel": _Control,
    "pause": _Control,
    "resume": _Control,
    "rollback": _Rollback,
    "edit": _Edit,
    "fork": _Fork,
    "erase": _Erase,
}


@router.api_route("/ui/instances/{id}/confirm/{verb}", methods=["GET", "POST"])
def confirm(request: Request, engine: Served, id: Name, verb: Verb, form: Form) -> Response:
    return _ACTIONS[verb](request, engine, form, id, verb).respond()


@router.post("/ui/instances/{id}/{verb}")
def act_at_once(
    request: Request,
    engine: Served,
    id: Name,
    verb: Literal["retry", "pause", "resume"],
    back: Literal["incidents"] | None = None,
) -> Response:
    """The pages of release 0.1.0 post these without a confirmation."""
    action = _ACTIONS[verb](request, engine, {"back": back or ""}, id, verb)
    return action.perform(Attribution(by=signer(request), action_id=action.key))
