"""The public class: a host's Inngest functions, and the events that start its instances and send to them."""

import random
import re
import uuid
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import inngest

from perdure.chart.data import brief, check
from perdure.chart.records import AnyEvent
from perdure.chart.retry import Retry
from perdure.core.arguments import checks_arguments
from perdure.core.definitions import refuse_unfit
from perdure.core.events import outside_event
from perdure.core.machine import Machine
from perdure.core.operations import name_of
from perdure.durable.ids import digest
from perdure.durable.rules import Policy
from perdure.errors import DataError, UsageError
from perdure.hosts.inngest.relay import ids, relays, wire
from perdure.hosts.inngest.relay.losses import news_of_loss, result_message
from perdure.hosts.inngest.relay.run import Run
from perdure.hosts.inngest.relay.state import Carried
from perdure.hosts.inngest.relay.wire import LIMITS, Events, Message
from perdure.hosts.inngest.relay.worker import Worker
from perdure.hosts.turns.state import Setting
from perdure.hosts.turns.wire import Saved, checked_id, message_text

# This is the most that Inngest allows. These retries are for crashes and outages, since a chart has its own.
_RETRIES = 20
_SAME_INSTANCE = "async.data.key == event.data.key"

Handler = Callable[[inngest.Context], Awaitable[Any]]


class RelayHost:
    """Runs charts on Inngest with timers, children and interruptible invokes, and loses no event.

    Serve its `functions`. `start_message` and `message` only make events, so send those as you would any other.

    Args:
        client: The application's Inngest client.
        machines: The machines to run. Their children are included.
        name: Begins the ids of the functions and the names of the events. Never change it while instances run.
        deps: What functions get as their `deps` parameter.
        retry: The policy for whatever has no `retry` in its chart. The default is `Retry()`.

    Attributes:
        functions: The Inngest functions to serve, beside your own.

    Raises:
        ChartError: A name in a chart has no function, or one that does not fit.
        UsageError: `name` is malformed, or a chart has `correlation_keys`.

    Example:
        ```python
        host = RelayHost(client, [machine])
        inngest.fast_api.serve(app, client, host.functions)
        await client.send([host.start_message("order", "o-1", {"cents": 500}), host.message("o-1", "PAY")])
        ```
    """

    @checks_arguments
    def __init__(
        self,
        client: inngest.Inngest,
        machines: Iterable[Machine],
        *,
        name: str = "perdure",
        deps: Any = None,
        retry: Retry | None = None,
    ) -> None:
        if not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
            raise UsageError("a host's name has 1 to 40 ASCII letters, digits, hyphens and underscores")
        self._setting = Setting(refuse_unfit(machines), deps, Policy(retry or Retry(), random.random), LIMITS)
        self._events = Events(name)
        self.functions = _functions(Worker(client, self._events, self._setting))

    def start_message(self, chart: str | Machine, id: str, input: Any = None) -> inngest.Event:
        """Make the Inngest event that starts an instance.

        Args:
            chart: One of this host's machines, or its id.
            id: The new instance's id. It starts nothing while it is in use, or within a day of its instance's end.
            input: The chart's input.

        Returns:
            An event for the client's `send`, or for `step.send_event`.

        Raises:
            UsageError: The chart is not among this host's machines.
            DataError: The id or the input is invalid, or too large.
        """
        machine = self._setting.machine(chart.id if isinstance(chart, Machine) else name_of(chart, "a chart's id"))
        machine.accept_input(input)
        fields = {"id": checked_id(id, "an id"), "chart": machine.id, "execution": uuid.uuid4().hex}
        start = {"start": fields, "input": check(input, "input")}
        message_text(start, "the input", LIMITS)
        return Carried.first(Saved.begin(start)).as_event(self._events, "start")

    def message(
        self,
        id: str,
        event: AnyEvent,
        event_id: str | None = None,
        sequence_id: int | None = None,
        *,
        source: str | None = None,
    ) -> inngest.Event:
        """Make the Inngest event that takes a chart's event to an instance, which may start up to a day later.

        Args:
            id: The instance's id.
            event: The event, or only its type. `"xstate.stop"` stops the instance.
            event_id: Of the events with one `event_id`, only the first is applied.
            sequence_id: Its number among the events from `source`, from 1. Events without one come in no fixed order.
            source: The sender whose `sequence_id` this is.

        Returns:
            An event for the client's `send`, or for `step.send_event`.

        Raises:
            DataError: An argument is invalid, or the event is too large.
        """
        if sequence_id is not None and (type(sequence_id) is not int or not 0 < sequence_id < 2**53):
            raise DataError(f"sequence_id must be a whole number from 1, not {brief(sequence_id)}")
        to, text = checked_id(id, "an id"), message_text({"event": outside_event(event)}, "the event", LIMITS)
        event_id = None if event_id is None else checked_id(event_id, "an event_id")
        source = "" if source is None else checked_id(source, "a source")
        key = uuid.uuid4().hex if event_id is None else digest(f"event:{event_id}")
        return self._events.relay(Message(to, key, text, wire.now(), "inbox", event_id, source, sequence_id))


def _functions(worker: Worker) -> list[inngest.Function[Any]]:
    events = worker.events

    async def start(ctx: inngest.Context) -> None:
        await ids.gate(ctx.step, ctx.event, events)

    async def claim(ctx: inngest.Context) -> None:
        await ids.gate(ctx.step, ctx.event, events)

    async def run(ctx: inngest.Context) -> str:
        return await Run(ctx.step, ctx.event, worker).run()

    async def attempt(ctx: inngest.Context) -> None:
        data = dict(ctx.event.data)
        text = await ctx.step.run("attempt", worker.attempt, data)
        await ctx.step.send_event("report", events.relay(result_message(data, text)))

    async def relay(ctx: inngest.Context) -> None:
        await relays.relay(ctx.step, ctx.event, events)

    async def close(ctx: inngest.Context) -> None:
        await ids.close(ctx.step, ctx.event, events, worker.client)

    async def lost(ctx: inngest.Context) -> None:
        if news := news_of_loss(dict(ctx.event.data), events):
            await ctx.step.send_event("report", news)

    def define(handler: Handler, trigger: Any, **options: Any) -> inngest.Function[Any]:
        id = f"{events.name}-{handler.__name__}"
        return worker.client.create_function(fn_id=id, trigger=trigger, retries=_RETRIES, **options)(handler)

    def on(kind: str) -> inngest.TriggerEvent:
        return inngest.TriggerEvent(event=events.named(kind))

    def until(kind: str, condition: str = _SAME_INSTANCE) -> inngest.Cancel:
        return inngest.Cancel(event=events.named(kind), if_exp=condition)

    def after(end: str, function: inngest.Function[Any]) -> inngest.TriggerEvent:
        is_its = f'event.data.function_id == "{function.id}"'
        return inngest.TriggerEvent(event=f"inngest/function.{end}", expression=is_its)

    gate = {"cancel": [until("released")], "singleton": inngest.Singleton(key="event.data.key", mode="skip")}
    acknowledged = until("ack", f"{_SAME_INSTANCE} && async.data.id == event.data.id")
    working = [define(run, on("run")), define(attempt, on("attempt"))]
    # It is usual for these to be cancelled.
    passing = [
        define(start, on("start"), idempotency="event.data.once", **gate),
        define(claim, on("claim"), **gate),
        define(relay, on("message"), cancel=[acknowledged, until("closed")]),
    ]
    losses = [*(after("failed", it) for it in (*working, *passing)), *(after("cancelled", it) for it in working)]
    return [*working, *passing, define(close, on("closed")), define(lost, losses)]
