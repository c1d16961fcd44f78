"""Events on their way to a chart: as Inngest carries them, and as a run waits for them."""

from collections import deque
from typing import Any

import inngest

from perdure.chart.data import Event, dumps, loads
from perdure.chart.durations import Duration, milliseconds
from perdure.chart.records import AnyEvent, as_text
from perdure.core.arguments import checks_arguments
from perdure.core.events import event_data, outside_event
from perdure.durable import WaitMeta
from perdure.durable.ids import digest
from perdure.errors import DataError, PerdureError
from perdure.hosts.inngest.steps import Steps
from perdure.logs import logger

_LONGEST_WAIT = 366 * 86_400_000


class WaitTimeoutError(PerdureError, TimeoutError):
    """No event came before the wait's `timeout`."""


@checks_arguments
def message(
    name: str, event: AnyEvent, *, to: str, id: str | None = None, reply_to: str | None = None
) -> inngest.Event:
    """Make the Inngest event that takes a chart's event to an instance, with its data unchanged.

    Args:
        name: The Inngest event's name, which is the adapter's `event`.
        event: The chart's event, or only its type.
        to: The receiver's `instance_id`.
        id: Of the events with one id, a run applies only the first.
        reply_to: For a timer's or an actor's event from a runtime of your own, the effect's idempotency key.

    Returns:
        An event for the Inngest client's `send`.

    Raises:
        DataError: The event is not JSON data, or has a reserved type.

    Example:
        ```python
        await client.send(message("order/event", "PAY", to="o-1", id="click-1"))
        ```
    """
    checked = outside_event(event) if reply_to is None else event_data(event)
    # The id goes in the data. Inngest drops a repeat of an event's own id, even when the first copy was lost.
    data = {"actorId": _stored_id(to), "event_json": dumps(checked), "event_id": _stored_id(id), "reply_to": reply_to}
    data["actorKey"] = _key_of(data["actorId"])
    return inngest.Event(name=as_text(name), data={key: value for key, value in data.items() if value is not None})


def _stored_id(id: Any) -> Any:
    """A number stays one, since a function's own `if_exp` may compare it."""
    return id if id.__class__ is int else as_text(id)


def _key_of(id: Any) -> str | None:
    """Inngest does not unescape text in an expression, so an id that would need escapes is matched by its digest."""
    return digest(id) if isinstance(id, str) and dumps(id) != f'"{id}"' else None


def _id_of(arrival: inngest.Event) -> str:
    return str(arrival.data.get("event_id", arrival.id))


class Inbox:
    def __init__(
        self, steps: Steps, name: str, timeout: Duration, if_exp: str | None, instance_id: str | None, execution_id: str
    ) -> None:
        self.name = name
        self.instance_id = instance_id
        self.execution_id = execution_id
        # Results of invoked functions, and what the instance sent to itself.
        self.own: deque[Event] = deque()
        # The Inngest event behind the latest event, unless that was one of the run's own.
        self.arrival: inngest.Event | None = None
        self._steps = steps
        self._applied: set[str] = set()
        self._timeout = milliseconds(timeout)
        if not self._timeout or self._timeout % 1000:
            raise DataError(f"timeout is {self._timeout} ms, but Inngest waits for a whole number of seconds, from 1")
        if self._timeout > _LONGEST_WAIT:
            raise DataError("timeout is over 366 days, and Inngest fails a run that waits for longer")
        self.filter = if_exp
        if instance_id is not None:
            key = _key_of(instance_id)
            addressed = f'async.data.actorKey == "{key}"' if key else f'async.data.actorId == "{instance_id}"'
            self.filter = f"{addressed} && ({if_exp})" if if_exp else addressed

    async def wait_for_event(self, meta: WaitMeta) -> Event:
        self.arrival = None
        if self.own:
            return self.own.popleft()
        while True:
            id = self._steps.claim(meta.id)
            arrival = await self._steps.step.wait_for_event(
                id, event=self.name, if_exp=self.filter, timeout=self._timeout
            )
            if arrival is None:
                raise WaitTimeoutError(f"no {self.name!r} event came in {self._timeout // 1000:,} s, at the wait {id}")
            if _id_of(arrival) in self._applied:
                continue
            try:
                event = self._read(arrival.data)
            except DataError as error:
                await self._steps.step.run(
                    self._steps.claim(f"{meta.id}/refused"), _report, _id_of(arrival), str(error)
                )
            else:
                self.arrival = arrival
                return event

    def acknowledge(self) -> None:
        """Remember the id of the event that was just applied. The id of a refused event can be used again."""
        if self.arrival and (id := _id_of(self.arrival)):
            self._applied.add(id)
        self.arrival = None

    @property
    def is_from_outside(self) -> bool:
        return self.arrival is not None and "reply_to" not in self.arrival.data

    def _read(self, data: Any) -> Event:
        if "event_json" in data:
            try:
                event = loads(data["event_json"])
            except (TypeError, ValueError, RecursionError):
                raise DataError("data.event_json is not JSON text") from None
        elif "event" in data:
            event = data["event"]
        else:
            raise DataError("the chart's event belongs in data.event, or as JSON text in data.event_json")
        if "reply_to" not in data:
            return outside_event(event)
        # Every run numbers its timers and actors from 1, so an earlier run's result could pass for this one's.
        if str(data["reply_to"]).rsplit(":", 2)[0] != self.execution_id:
            raise DataError("data.reply_to is not the key of an effect of this run")
        return event_data(event)


async def _report(id: str, reason: str) -> str:
    logger.error("Inngest event %r was refused: %r", id, reason)
    return reason
