"""Misspelt event names.

Any event may come from outside, so no name is wrong by itself. A name is suspect when the chart's other mentions of it
are missing, and a name much like it has them.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from perdure.analysis.findings import Finding, finding
from perdure.analysis.spelling import misspelt_from
from perdure.analysis.tree import is_written, written_at
from perdure.analysis.usage import Usage
from perdure.chart import model
from perdure.chart.load import is_table
from perdure.chart.problems import Place, suggest
from perdure.core.machine import Machine

Role = Literal["taken", "deferred", "declared", "raised", "sent", "result"]


class _Mention(NamedTuple):
    """One that has no `place` is not the author's own, and is never reported."""

    name: str
    role: Role
    place: Place | None = None


def _mentions(machine: Machine, usage: Usage) -> Iterator[_Mention]:
    chart = machine.chart
    for state in chart.states:
        for event, group in state.on.items():
            for defers in (False, True):
                first = next((each for each in group if each.defers == defers), None)
                if first and not event.startswith("xstate.") and is_written(chart, first):
                    # In the XState format, a list of transitions stands under its event's name.
                    is_listed = first.place[-3:-1] == ("on", first.event) and isinstance(first.place[-1], int)
                    place = first.place[:-1] if is_listed else first.place
                    yield _Mention(event, "deferred" if defers else "taken", place)
        for spawn in (each for each in state.entry if isinstance(each, model.Spawn)):
            yield from (_Mention(event, "taken") for event in spawn.forwarded)
    for event in written_at(machine, (*chart.states[0].place, "schemas", "events")):
        yield _Mention(event, "declared", ("schemas", "events", event))
        # A model of the same name vouches for the spelling.
        if chart.event_models.get(event, "").casefold() == event.replace("_", "").casefold():
            yield _Mention(event, "declared")
    for posted in usage.posted:
        if posted.type is not None:
            yield _Mention(posted.type, "raised" if posted.is_raised else "sent", posted.place)
    # A table's rows take an invoke's result under these names.
    for id in usage.actors if is_table(machine.whole.chart.document) else ():
        yield from (_Mention(f"{id}.{outcome}", "result") for outcome in ("done", "error"))


def unknown_events(machine: Machine, usage: Usage) -> Iterator[Finding]:
    mentions = [each._replace(name=unicodedata.normalize("NFC", each.name)) for each in _mentions(machine, usage)]
    counts = Counter(each.name for each in mentions)
    taken = dict.fromkeys(each.name for each in mentions if each.role == "taken")
    announced = dict.fromkeys(each.name for each in mentions if each.role != "taken")
    unannounced = [name for name in taken if name not in announced and not name.endswith("*")]
    repeated = [name for name in unannounced if counts[name] > 1]
    sent = {each.name for each in mentions if each.role == "sent"}
    for name, role, place in mentions:
        if place is None or name.endswith("*") or role == "sent":
            continue
        if role == "taken":
            if name in announced:
                continue
            likelier = [each for each in announced if counts[each] >= counts[name]]
            likelier += [each for each in repeated if counts[each] > counts[name]]
            if near := misspelt_from(name, likelier):
                message = f"the event {name!r} is not declared, raised or deferred"
                yield finding(machine, "unknown-event", place, message, f"did you mean {near!r}?")
        elif taken.keys().isdisjoint(model.descriptors(name)):
            near = misspelt_from(name, taken)
            if near and counts[near] < counts[name] and near not in announced:
                continue  # The transition has the misspelling, and is reported.
            fix = f"did you mean {near!r}?" if near else None
            if role == "deferred":
                fix = fix or suggest(name, taken) or "add a transition for it, or remove it"
            elif role == "declared" and name not in sent:
                fix = fix or suggest(name, unannounced)
            if fix:
                yield finding(machine, "unknown-event", place, f"no transition takes the {role} event {name!r}", fix)
