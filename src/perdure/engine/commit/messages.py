"""Checking what a caller gives, and making requests of it."""

import secrets
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

from perdure.chart.data import check
from perdure.chart.durations import milliseconds, precise_instant
from perdure.chart.records import SENDER
from perdure.core.events import outside_event, strict_event
from perdure.engine.arguments import correlation_key, identifier, instance_key, whole
from perdure.engine.commit.requests import NewInstance, Request, SendEvent, Start
from perdure.engine.instance.audit import Act
from perdure.engine.instance.catalog import Catalog
from perdure.engine.records import Key, Message
from perdure.engine.settings import Settings
from perdure.errors import DataError, PerdureError, UsageError

_OPTIONS = attrgetter(*(each.name for each in fields(Message)))


@dataclass
class RequestFactory:
    catalog: Catalog
    settings: Settings

    def creation(self, chart: Any, input: Any) -> NewInstance:
        machine = self.catalog.named(chart)
        return NewInstance(machine, machine.accept_input(input), secrets.token_hex(16))

    def start(self, chart: Any, id: Any, input: Any) -> Start:
        start = Start(str(uuid.uuid4()) if id is None else instance_key(id), self.creation(chart, input))
        if self.settings.telemetry:
            self.trace(start, "perdure.start", None)
        return start

    def trace(self, request: Request, name: str, parent: Any) -> None:
        from perdure.engine import telemetry

        request.trace = telemetry.sent(name, request.instance, parent if isinstance(parent, str) else None)

    def post(
        self,
        queued: bool,
        id: Any,
        event: Any,
        event_id: Any = None,
        sequence_id: Any = None,
        source: Any = None,
        timestamp: Any = None,
        expected_version: Any = None,
        start: Any = None,
        input: Any = None,
        traceparent: Any = None,
        strict: Any = False,
        hold: Any = None,
        by: Any = None,
        reason: Any = None,
        is_sent: bool = True,
    ) -> SendEvent:
        """Unless it `is_sent`, the request is only tried out, and leaves no span."""
        event_id = None if event_id is None else identifier(event_id, "event_id")
        key = correlation_key(id) if isinstance(id, Key) else None
        checked = strict_event(event) if strict else outside_event(event)
        post = SendEvent(instance_key(id) if key is None else "", checked, event_id)
        if key is not None:
            if start is not None:
                raise UsageError("an event for a Key cannot start an instance, since that needs an id; use hold=")
            post.key = key
        if hold is not None:
            if key is None or strict or expected_version is not None:
                raise UsageError("hold is for an event that is sent to a Key, without strict or expected_version")
            post.hold = milliseconds(hold)
        if by is not None or reason is not None:
            if hold is not None:
                raise UsageError("by and reason are recorded with an instance, so they cannot go with hold")
            post.act = Act.of("send", by, reason, event_id)
        if SENDER in post.event:
            raise DataError(f"the field {SENDER!r} is reserved for a machine's own events")
        if strict and queued:
            raise UsageError("a strict send is judged at once, so it cannot be queued")
        post.queued, post.strict = queued, bool(strict)
        if sequence_id is not None and timestamp is not None:
            raise UsageError("order events by sequence_id or by timestamp, not by both")
        if sequence_id is not None:
            post.sequence_id = whole(sequence_id, "sequence_id")
        if timestamp is not None:
            post.timestamp = precise_instant(timestamp)
        if source is not None:
            post.source = identifier(source, "source")
        if expected_version is not None:
            post.expected_version = whole(expected_version, "expected_version")
        if start is not None:
            machine = self.catalog.named(start)
            post.creation = NewInstance(machine, check(input, "input"), secrets.token_hex(16), is_checked=False)
        elif input is not None:
            raise UsageError("input is for an instance that the event starts; name its chart in start=")
        if self.settings.telemetry and is_sent:
            self.trace(post, "perdure.send", traceparent)
        return post

    def post_message(self, queued: bool, message: Message) -> SendEvent:
        return self.post(queued, *_OPTIONS(message))

    def posts(self, messages: Iterable[Any], queued: bool) -> list[Request]:
        """A request for each message. One that is malformed is done already, with its error."""
        requests: list[Request] = []
        for message in messages:
            try:
                if isinstance(message, Message):
                    requests.append(self.post(queued, *_OPTIONS(message)))
                elif isinstance(message, tuple | list) and len(message) == 2:
                    requests.append(self.post(queued, message[0], message[1]))
                else:
                    raise UsageError(f"expected (instance_id, event) or a perdure.Message, not {message!r:.60}")
            except PerdureError as error:
                requests.append(Request.settled(error))
        return requests
