"""The codec for format 1: the state that a workflow carries, its endings, and its activities' requests and answers."""

import base64
import json
import zlib
from contextlib import suppress
from typing import Any

from perdure.chart.data import dumps, loads
from perdure.core.calling import as_failure
from perdure.core.effects import CancelTimer, ScheduleTimer, Send, StartActor, StopActor
from perdure.durable import rules
from perdure.durable.agenda import Arrival, Child, Command, Ending, Parent, Work
from perdure.durable.attempts import CHILD_STOPPED, AttemptOutcome
from perdure.errors import DataError, InstanceCancelledError
from perdure.hosts.temporal.state import MAX_PAYLOAD, Data, Delivery, Job, Setup, State

# Room for the message that is wrapped around an output or an error.
ENVELOPE = " " * 2000

# The fields of `State` that are carried as they are.
_PLAIN = ("chart", "input", "definition", "sends_definition", "execution", "index", "time", "seen", "dead_letters")
# The effects of a fan-out share one context and one event, which are written once.
_SHARED = ("context", "event")


def encoded_size(text: str) -> int:
    """The bytes that the SDK makes of a text, before any payload codec."""
    return len(json.dumps(text))


def payload(value: Any, name: str, largest: int) -> str:
    """The value as text. Raises a `DataError` about `name` if Temporal cannot carry it."""
    text = dumps(value)
    refuse_oversize(encoded_size(text), name, largest)
    return text


def refuse_oversize(size: int, name: str, largest: int) -> None:
    if size > largest:
        raise DataError(f"{name} is larger than the {largest:,} bytes that Temporal can carry")


def pack(state: State, largest: int = MAX_PAYLOAD) -> str:
    """The format has no place for a report that has not begun, or for an actor that has ended."""
    agenda, parent, current, ending = state.agenda, state.agenda.parent, state.current, rules.ending_of(state)
    shared: dict[int, tuple[int, Any]] = {}

    def thin(job: Data) -> Data:
        if "context" in (effect := job["effect"]):
            effect.update({key: shared.setdefault(id(effect[key]), (len(shared), effect[key]))[0] for key in _SHARED})
        return job

    waiting = [job for job in agenda.queue if not (job.has_turn or isinstance(job.effect, Command))]
    actors = [encode_job(job) for job in agenda.actors.values() if not job.has_ended]
    settling = agenda.settling_tokens()
    if current and isinstance(current.effect, StopActor) and current.effect.settle:
        settling.append(current.effect.token)
    fields = {
        **{name: getattr(state, name) for name in _PLAIN},
        "parent": parent
        and {
            "id": parent.id,
            "execution": state.parent_execution,
            "token": str(parent.token),
            "settle": parent.settles,
        },
        "setup": state.setup.to_json() if state.setup else {},
        "snapshot": state.snapshot and state.snapshot.to_json(),
        "inbox": [_encode_arrival(each) for each in agenda.inbox],
        "line": [thin(encode_job(job)) for job in waiting],
        "current": current and encode_job(current),
        "actors": {str(job["effect"]["token"]): thin(job) for job in actors},
        "children": {str(token): _encode_child(child) for token, child in agenda.children.items()},
        "settling": [str(token) for token in settling],
        "ending": ending and encode_ending(ending),
    }
    text = dumps([fields, [value for _, value in shared.values()]])
    packed = base64.b64encode(zlib.compress(text.encode(), 1)).decode()
    refuse_oversize(len(packed), "the instance's state", largest)
    return packed


def unpack(packed: str) -> State:
    fields, shared = loads(zlib.decompress(base64.b64decode(packed)).decode())
    state = State(**{name: fields[name] for name in _PLAIN})
    agenda, settling = state.agenda, [int(token) for token in fields["settling"]]
    state.setup = Setup(**{"children": {}, **fields["setup"]}) if fields["setup"] else None
    state.snapshot = state.machine.restore(fields["snapshot"]) if fields["snapshot"] else None
    if link := fields["parent"]:
        # A child does not know its actor's id. The parent finds that by the token.
        agenda.parent = Parent(link["id"], "", int(link["token"]), settles=link["settle"])
        state.parent_execution = link["execution"]
    for job in (*fields["line"], *fields["actors"].values()):
        if "context" in (effect := job["effect"]):
            effect.update({key: shared[effect[key]] for key in _SHARED})
    if fields["current"]:
        agenda.queue.append(current := _decode_job(state, fields["current"]))
        current.has_turn = True
        if isinstance(stop := current.effect, StopActor) and stop.token in settling:
            stop.settle = True
            settling.remove(stop.token)
    for job in fields["line"]:
        agenda.queue.append(_decode_job(state, job))
    agenda.actors = {int(token): _decode_job(state, job) for token, job in fields["actors"].items()}
    agenda.settling = [Job("", StopActor("", token, "", settle=True), "ended") for token in settling]
    for token, child in fields["children"].items():
        agenda.children[int(token)] = Child(child["id"], child["actor"], child["detached"], "stopped" in child)
    for item in fields["inbox"]:
        agenda.inbox.append(Arrival(item["event"], item["at"], item.get("id"), None if "outside" in item else 0))
    agenda.ending = fields["ending"] and decode_ending(fields["ending"])
    rules.queue_report(state, "report")
    return state


def _present(**fields: Any) -> Data:
    """The format leaves out a count of zero and a flag that is false."""
    return {name: value for name, value in fields.items() if value}


def _encode_arrival(arrival: Arrival) -> Data:
    item = {"event": arrival.event, "at": arrival.at, **_present(outside=arrival.attempt is None)}
    return item if arrival.id is None else {**item, "id": arrival.id}


def _encode_child(child: Child) -> Data:
    return {"id": child.id, "actor": child.actor, "detached": child.is_detached, **_present(stopped=child.is_stopped)}


def encode_job(job: Job) -> Data:
    """A job as it is carried, and as it begins a request. Its length decides what is launched, so it is fixed."""
    effect = job.effect
    if job.delivery:
        must_exist = isinstance(effect, Send) and effect.to == "instance"
        stops = isinstance(effect, StopActor) and str(effect.token)
        work = {**job.delivery._asdict(), **_present(must_exist=must_exist, stops=stops)}
    elif isinstance(effect, StartActor):
        work = {"effect": effect.to_json(), "settle": job.settles}
    else:
        assert not isinstance(effect, Command)
        work = {"effect": effect.to_json()}
    past = _present(failures=job.failures, due=job.due, waits=job.waits, tried=job.was_tried, stopped=job.is_stopped)
    return {"id": job.id, **work, **past, **_present(postponements=job.postponements)}


def _decode_job(state: State, saved: Data) -> Job:
    job = state.new_task(saved["id"], work := _decode_work(state, saved))
    job.due, job.waits = saved.get("due", 0), saved.get("waits", 0)
    job.failures, job.postponements = saved.get("failures", 0), saved.get("postponements", 0)
    job.attempts = job.failures + job.postponements
    job.was_tried, job.is_stopped = saved.get("tried", False), saved.get("stopped", False)
    job.delivery = Delivery(saved["to"], saved["message"]) if "to" in saved else None
    if state.agenda.parent:
        rules.inherit_settle(state.agenda.parent, work)
    return job


def _decode_work(state: State, saved: Data) -> Work:
    if "stops" in saved:
        return StopActor("", int(saved["stops"]), "")
    if "to" in saved and "report" in saved["message"]:
        return Command(saved["to"], "report")
    if "to" in saved:
        return Send("instance" if saved.get("must_exist") else "child", saved["to"], saved["message"]["event"])
    fields = saved["effect"]
    if fields["kind"] == StopActor.kind:  # The stops after a failure may have nothing but a token, as text.
        return StopActor(fields.get("id", ""), int(fields["token"]), fields.get("src", ""), fields["settle"])
    effect = state.machine.restore_effect(fields)
    assert not isinstance(effect, ScheduleTimer | CancelTimer)
    return effect


def encode_ending(ending: Ending) -> Data:
    if ending.status == "done":
        return {"output": ending.output}
    return {"error": ending.error} if ending.error else {"stopped": True, "error": CHILD_STOPPED}


def decode_ending(saved: Data) -> Ending:
    if "stopped" in saved:
        return Ending("stopped")
    return Ending("error", error=dict(saved["error"])) if saved.get("error") else Ending("done", saved["output"])


def output_of(saved: Data) -> Any:
    """The output in an encoded ending, or else the reason why it has none."""
    ending = decode_ending(saved)
    if ending.status == "stopped":
        raise InstanceCancelledError("the instance was cancelled")
    if ending.error:
        raise as_failure(ending.error)
    return ending.output


def encode_outcome(outcome: AttemptOutcome, largest: int) -> Data:
    """An activity's answer after it has called a function."""
    if outcome.kind == "succeeded":
        try:
            payload(answer := {"output": outcome.output}, "output", largest)
            return answer
        except DataError as too_large:
            outcome = AttemptOutcome.unfit(too_large)
    if outcome.fault is None:
        return {"cancelled": True}
    error = fitting_error(outcome.fault.error, largest)
    if outcome.kind == "unfit":
        return {"fatal": error}
    return {"error": error, "retry": outcome.kind == "failed", **_present(after=outcome.retry_after)}


def fitting_error(error: Data, largest: int) -> Data:
    """A failure has to arrive even if its data cannot."""
    with suppress(DataError):
        payload([error, ENVELOPE], "the error", largest)
        return error
    return {**error, "data": "<too large for Temporal>"}
