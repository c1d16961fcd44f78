"""The agenda as the text of its column. A key that would have its default is left out."""

from typing import Any

from perdure.chart.data import dumps, loads
from perdure.chart.rank import Rank
from perdure.durable.agenda import Arrival, Parent
from perdure.durable.attempts import Fault
from perdure.engine.instance import paged_queue, tasks
from perdure.engine.instance.actors import Actors, Need, Summary, token_of
from perdure.engine.instance.agenda import OpenIncident, Sequence, StoredAgenda, TaskQueue, TransitionLease, Windowed
from perdure.engine.instance.paged_queue import PagedQueue
from perdure.engine.instance.pages import REFERS, Pages
from perdure.engine.instance.series import Series
from perdure.engine.instance.tasks import TaskEncoder, decode_tasks
from perdure.engine.store.encryption import ENCRYPTED, unreadable
from perdure.engine.store.rows import Row

Data = dict[str, Any]

# By its key, each field that an incident may lack.
_INCIDENT_FIELDS = {name: name for name in ("attempts", "actor", "token", "event", "child", "origin")}
_INCIDENT_FIELDS |= {"effect": "effect_id", "escalates": "child_waits", "escalated": "is_escalated"}


def present(**fields: Any) -> Data:
    return {key: value for key, value in fields.items() if value is not None}


def encode_arrival(it: Arrival) -> Data:
    data = present(event=it.event, at=it.at, id=it.id, result=it.attempt, trace=it.trace, traceback=it.traceback)
    data |= present(unchecked=not it.is_checked or None, escalates=it.child_waits or None)
    return data | present(source=it.source, held=it.was_held or None)


def decode_arrival(data: Data) -> Arrival:
    arrival = Arrival(data["event"], data["at"], data.get("id"), data.get("result"))
    arrival.is_checked, arrival.child_waits = "unchecked" not in data, "escalates" in data
    arrival.trace, arrival.traceback = data.get("trace"), data.get("traceback")
    arrival.source, arrival.was_held = data.get("source"), "held" in data
    return arrival


def _encode_arrivals(arrivals: list[Arrival]) -> list[Data]:
    return list(map(encode_arrival, arrivals))


def _decode_arrivals(data: list[Data]) -> list[Arrival]:
    return list(map(decode_arrival, data))


def _encode_incident(it: OpenIncident) -> Data:
    data = {"kind": it.kind, "name": it.name, "at": it.at, "error": it.fault.error, "traceback": it.fault.traceback}
    data |= {key: value for key, name in _INCIDENT_FIELDS.items() if (value := getattr(it, name))}
    return data | {"escalates": it.child_waits} if it.child else data  # Format 1's readers need it even if false.


def _decode_incident(data: Data) -> OpenIncident:
    optional = {name: data[key] for key, name in _INCIDENT_FIELDS.items() if key in data}
    return OpenIncident(data["kind"], data["name"], data["at"], Fault(data["error"], data["traceback"]), **optional)


def _encode_sequence(it: Sequence) -> Data:
    gap = _encode_incident(it.gap) if it.gap else None
    return present(next=it.next, early=it.early or None, deadline=it.deadline, gap=gap, skipped=it.skipped or None)


def _decode_sequence(data: Data) -> Sequence:
    gap = _decode_incident(data["gap"]) if "gap" in data else None
    return Sequence(data["next"], data.get("early", []), data.get("deadline"), gap, data.get("skipped", []))


def decode(row: Row, context: dict[str, Any] | None = None) -> StoredAgenda:
    """Nothing is read from pages until a loaded instance says where they are. `context` is the instance's own."""
    queue, inbox = TaskQueue("line", decode_tasks), PagedQueue("inbox", _decode_arrivals)
    agenda = StoredAgenda(queue=queue, actors=Actors(), inbox=inbox, scopes=Series("scopes"))
    if not row.agenda:
        return agenda
    if row.agenda[0] == ENCRYPTED:
        raise unreadable(f"instance {row.id!r}")
    data = loads(row.agenda.removeprefix(REFERS))
    queue.first, queue.end, inbox.first, inbox.end = data.get("pages", (0, 0, 0, 0))
    if "line" in data:
        queue.front = decode_tasks(data["line"], context)
        while queue.front and queue.front[0].stage == "ended":
            agenda.settling.append(queue.front.pop(0))
    if "actors" in data:
        agenda.actors.loaded = {token_of(task): task for task in decode_tasks(data["actors"], context)}
    if "inbox" in data:
        inbox.front, first = _decode_arrivals(data["inbox"]), data["inbox"][0]
        agenda.transition_failures, agenda.transition_due = first.get("failures", 0), first.get("due", 0)
    if "retry" in data:
        agenda.transition_failures, agenda.transition_due = data["retry"]
    for block, unended, has_attached, needs in data.get("parked", ()):
        agenda.actors.parked[block] = Summary(unended, has_attached, [Need(*need) for need in needs])
    if "scopes" in data:
        agenda.scopes = Series.from_json("scopes", data["scopes"])
    if link := data.get("parent"):
        agenda.parent = Parent(row.parent or "", link["actor"], link["token"], link["detached"], "settle" in link)
    if "transition_lease" in data:
        agenda.transition_lease = TransitionLease._make(data["transition_lease"])
    agenda.incidents = [_decode_incident(each) for each in data.get("holds", ())]
    agenda.sequences = {source: _decode_sequence(each) for source, each in data.get("sequences", {}).items()}
    if "windows" in data:
        agenda.windows = {source: list(map(Windowed._make, each)) for source, each in data["windows"].items()}
    agenda.timestamps, agenda.is_paused = data.get("timestamps", {}), "paused" in data
    agenda.discarded_through, agenda.waits = data.get("discarded"), data.get("waits")
    agenda.progress_count = data.get("progress", 0)
    if "rank" in data:
        agenda.inherited_rank = Rank._make(data["rank"])
    return agenda


def delivery_leases(text: str) -> list[str]:
    """The name of the lease on the queue of an agenda, if it has one. Messages are delivered under that lease."""
    queue = decode_tasks(loads(text.removeprefix(REFERS)).get("line", [[]]))
    return [task.lease.name for task in queue if task.lease]


def encode(agenda: StoredAgenda, pages: Pages, context: dict[str, Any], context_size: int) -> str | None:
    """What the row is to have. Whatever would make that long is written to `pages`."""
    queue, inbox, actors, most = agenda.queue, agenda.inbox, agenda.actors, paged_queue.PAGE_SIZE
    if agenda.is_empty:
        return None
    short = 4 * tasks.MAX_WITH_TASK
    may_be_short = not (queue.tail or inbox.tail) and len(actors.loaded) <= most
    if may_be_short and context_size + len(pages.row.agenda or "") < short:
        # Most agendas are short. Measuring each pending context and event would double the cost of encoding them.
        text = _text(agenda, TaskEncoder(pages, agenda.scopes, context, None))
        if text is None or len(text) <= short:
            return text
    encoder = TaskEncoder(pages, agenda.scopes, context, context_size)
    if queue.tail:
        encoder.for_row(queue.front)  # so that the contexts join their series in order, and differ little
        queue.write_tail(encoder.for_page)
    if inbox.tail:
        inbox.write_tail(_encode_arrivals)
    if len(actors.loaded) > 3 * most and sum(not task.lease for task in actors.loaded.values()) > 3 * most:
        actors.park(encoder, keep=most)
    text = _text(agenda, encoder)
    if text is not None and len(text) > 2 * paged_queue.PAGE_TEXT:
        # The tasks under one lease have to stay together.
        lease = queue.front[0].lease if queue.front else None
        queue.shorten_front(lease.span if lease else 1, encoder.for_page)
        inbox.shorten_front(1, _encode_arrivals)
        actors.park(encoder, keep=0)
        text = _text(agenda, encoder)
    return text


def _text(agenda: StoredAgenda, encoder: TaskEncoder) -> str | None:
    queue, inbox, actors, parent, data = agenda.queue, agenda.inbox, agenda.actors, agenda.parent, Data()
    if actors.loaded:
        data["actors"] = encoder.for_row(actors.loaded.values())
    if queue.front or agenda.settling:
        data["line"] = encoder.for_row(agenda.settling + queue.front)
    if inbox.front:
        data["inbox"] = _encode_arrivals(inbox.front)
        if agenda.transition_failures:
            data["inbox"][0].update(failures=agenda.transition_failures, due=agenda.transition_due)
    elif agenda.transition_failures:
        data["retry"] = [agenda.transition_failures, agenda.transition_due]
    if queue.first < queue.end or inbox.first < inbox.end:
        data["pages"] = [queue.first, queue.end, inbox.first, inbox.end]
    if actors.parked:
        data["parked"] = [(block, *actors.parked[block]) for block in sorted(actors.parked)]
    if agenda.scopes.head and _keeps_scopes(agenda, encoder.pages):
        data["scopes"] = agenda.scopes.to_json()
    if parent is not None and not parent.is_told:
        link = {"actor": parent.actor, "token": parent.token, "detached": parent.is_detached}
        data["parent"] = link | present(settle=parent.settles or None)
    if agenda.incidents:
        data["holds"] = list(map(_encode_incident, agenda.incidents))
    if agenda.sequences:
        data["sequences"] = {source: _encode_sequence(each) for source, each in agenda.sequences.items()}
    if agenda.timestamps or agenda.is_paused or agenda.transition_lease or agenda.discarded_through is not None:
        data |= present(timestamps=agenda.timestamps or None, paused=agenda.is_paused or None)
        data |= present(transition_lease=agenda.transition_lease, discarded=agenda.discarded_through)
    if agenda.windows:
        data["windows"] = agenda.windows
    if agenda.progress_count and (queue.front or actors):
        data["progress"] = agenda.progress_count
    if agenda.waits or agenda.inherited_rank:
        data |= present(waits=agenda.waits, rank=agenda.inherited_rank)
    return (REFERS if actors.parked or agenda.scopes.head or agenda.windows else "") + dumps(data) if data else None


def _keeps_scopes(agenda: StoredAgenda, pages: Pages) -> bool:
    """Drop the scopes that no task uses. Which the tasks in pages use is not known, so they keep them all."""
    if agenda.queue.first == agenda.queue.end and not agenda.actors.parked:
        if used := [task.scope.base for task in (*agenda.queue.front, *agenda.actors.loaded.values()) if task.scope]:
            agenda.scopes.drop_before(pages, min(used))
        else:
            agenda.scopes.clear(pages)
    return agenda.scopes.head is not None
