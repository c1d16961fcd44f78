"""Checking an event as it comes in."""

from typing import Any

from perdure.chart import data
from perdure.chart.data import Event
from perdure.chart.writing import as_event
from perdure.core.operations import name_of
from perdure.core.snapshot import BETWEEN_RELATIVES, STOP, XSTATE_6_STOP
from perdure.errors import DataError


def event_data(event: Any) -> Event:
    """A checked copy of an event."""
    checked = data.check(as_event(event), "event")
    if not isinstance(checked, dict) or not isinstance(checked.get("type"), str):
        fields = {"type": "must be text"} if isinstance(checked, dict) else None
        raise DataError("an event is text, or a mapping with text as its 'type', or a model", fields)
    if not checked["type"].startswith("xstate."):  # Internal types hold states' ids, so they may be longer.
        name_of(checked["type"], "an event's type")
    return checked


def outside_event(event: Any) -> Event:
    """A checked copy of an event from outside, which cannot pass for a timer or an actor's result."""
    if event.__class__ is str and event.isidentifier() and len(event) <= 100:
        return {"type": event}
    checked = event_data(event)
    if checked["type"].startswith("xstate.") and checked["type"] != STOP:
        raise DataError(f"{data.brief(checked['type'])} is reserved: only the machine itself makes 'xstate.' events")
    return checked


def relayed_event(event: Any) -> Event:
    """As `outside_event`, for a host on which the messages of an instance's relatives come by the same way."""
    checked = event_data(event)
    return checked if checked["type"].startswith(BETWEEN_RELATIVES) else outside_event(checked)


def strict_event(event: Any) -> Event:
    """As `outside_event`, for what a client may have sent. That cannot stop the machine either."""
    checked = outside_event(event)
    if (type := checked["type"]) in (STOP, XSTATE_6_STOP):
        raise DataError(f"{type!r} is reserved: a strict send takes no 'xstate.' event; cancel the instance instead")
    return checked
