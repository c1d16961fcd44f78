"""Rivet's workflow context for a Python function, which Rivet itself gives only to JavaScript.

The actor's state holds a log of what the function has done. Each turn calls the function from its start, answers it
from the log, and leaves it at the first thing that has to wait. Any call but `receive` has to be the first of its turn,
so a turn that Rivet repeats runs the same step with the same arguments, and a delay starts after the step before it.
"""

import inspect
from bisect import insort
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Any

from perdure.chart.data import Event, check
from perdure.chart.durations import Duration, milliseconds
from perdure.chart.records import AnyEvent
from perdure.core.calling import as_failure, failure_data
from perdure.core.events import event_data
from perdure.durable.agenda import Ending
from perdure.durable.loop import awaited
from perdure.errors import DataError, InstanceCancelledError, UsageError
from perdure.hosts.common import in_thread
from perdure.hosts.rivet.state import LIMITS, SavedRun
from perdure.hosts.turns import wire
from perdure.hosts.turns.state import Data
from perdure.logs import logger, one_line


class _Suspended(BaseException):
    """The function has to wait for a message in one of `queues`, or for the time `due`."""

    def __init__(self, queues: list[str], due: int | None) -> None:
        self.queues, self.due = queues, due


class _Diverged(BaseException):
    """The function asked for something other than what its log has."""


class Context:
    """What a function in `create_app`'s `workflows` gets. Await its calls one at a time, and never inside a step.

    The function is replayed, so it has to make the same calls under the same names each time. It is left with a
    `BaseException` whenever it has to wait, so its `finally` blocks run each time.

    Attributes:
        instance_id: The id with which the instance was started.
        execution_id: An id that is unique to this start.
    """

    def __init__(self, saved: SavedRun) -> None:
        self.instance_id, self.execution_id = saved.id, saved.execution
        self._saved, self._logged, self._position, self._is_in_step = saved, len(saved.log), 0, False

    async def step(self, name: str, function: Callable[[], Any]) -> Any:
        """Call a function as a workflow step. It is called again only if a crash comes before the step is saved.

        Args:
            name: The step's name, such as an effect's id.
            function: Takes no arguments, and gives JSON data. It may be async.

        Returns:
            What the function gave.

        Raises:
            Failure: The function raised, or gave something that is not JSON. It is not retried.
        """
        if (entry := self._replay("step", name)) is None:
            self._is_in_step = True
            try:
                result = function() if inspect.iscoroutinefunction(function) else await in_thread(function)
                entry = self._log("step", name, output=check(await awaited(result), "the step's result"))
            except Exception as error:
                entry = self._log("step", name, error=wire.small_error(failure_data(error)))
            finally:
                self._is_in_step = False
        if "error" in entry:
            raise as_failure(deepcopy(entry["error"]))
        return deepcopy(entry["output"])

    async def receive(self, name: str) -> Event:
        """Take the next event from the inbox, in the order in which they were accepted or due.

        Args:
            name: The wait's name, such as `event:0`.

        Returns:
            The event.
        """
        if (entry := self._replay("receive", name)) is None:
            inbox = self._saved.inbox
            if not inbox or inbox[0]["at"] > self._saved.tick:
                raise _Suspended(["inbox", "results"], inbox[0]["at"] if inbox else None)
            entry = self._log("receive", name, event=inbox.pop(0)["event"])
        event: Event = deepcopy(entry["event"])
        return event

    async def schedule(self, name: str, event: AnyEvent, delay: Duration = 0) -> None:
        """Put an event in this instance's own inbox, now or later, and return at once.

        Args:
            name: The call's name, such as an effect's id.
            event: The event, which may be a timer's or an actor's result.
            delay: How long until it arrives. A number is milliseconds.

        Raises:
            DataError: The event or the delay is invalid.
        """
        event, delay = deepcopy(event_data(event)), milliseconds(delay)
        if self._replay("schedule", name) is None:
            _enqueue(self._saved, event, self._saved.now + delay if delay else self._saved.tick)
            self._log("schedule", name)

    async def sleep(self, name: str, duration: Duration) -> None:
        """Wait for a time. Events stay in the inbox meanwhile, so this cannot stand in for a chart's timer.

        Args:
            name: The call's name.
            duration: How long to wait. A number is milliseconds.

        Raises:
            DataError: The duration is invalid.
        """
        until = self._saved.now + milliseconds(duration)
        entry = self._replay("sleep", name) or self._log("sleep", name, until=until)
        if entry["until"] > self._saved.now:
            raise _Suspended([], entry["until"])

    def _replay(self, call: str, name: str) -> Data | None:
        """The log's entry for this call, or `None` if the call is new."""
        if self._is_in_step:
            raise UsageError(f"{call} {name!r} was called while a step was running; await one call at a time")
        if self._position == len(self._saved.log):
            if call != "receive" and self._position > self._logged:
                raise _Suspended([], None)
            return None
        entry = self._saved.log[self._position]
        if entry.get(call) != name:
            raise _Diverged(f"it now asks for {call} {name!r}")
        self._position += 1
        return entry

    def _log(self, call: str, name: str, **fields: Any) -> Data:
        self._saved.log.append(entry := {call: name, **deepcopy(fields)})
        self._position += 1
        return entry

    def _add_dead_letter(self, event: Event, error: Data) -> None:
        wire.add_dead_letter(self._saved.dead_letters, event, error)
        logger.error("Event %r of instance %r was not applied: %r", event["type"], self.instance_id, error["message"])


Workflow = Callable[[Context, Any], Awaitable[Any]]


def _enqueue(saved: SavedRun, event: Event, at: int) -> None:
    insort(saved.inbox, {"event": event, "at": at}, key=lambda entry: entry["at"])


async def take_turn(workflow: Workflow, saved: SavedRun, body: Data, at: int, now: int) -> Data:
    """Take in a message that was accepted at the time `at`, and run the function as far as one turn goes."""
    saved.now, saved.tick = max(saved.now, now), max(saved.tick, at)
    if "event" in body:
        _enqueue(saved, body["event"], saved.tick)
    queues, due = ["inbox", "results"], None
    if not saved.ending:
        try:
            saved.ending = await _run(workflow, saved)
        except _Suspended as wait:
            queues, due = wait.queues, wait.due
    if saved.ending:
        saved.log, saved.inbox, saved.input = [], [], None
    if (size := saved.size) > LIMITS.state:
        error = DataError(f"the log or the output would take {size:,} bytes, but Rivet keeps {LIMITS.state:,}")
        saved.ending = _failed(saved, error)
        return await take_turn(workflow, saved, {}, at, now)
    return {"state": saved.text, "queues": queues, "due": due, "jobs": [], "ended": bool(saved.ending)}


async def _run(workflow: Workflow, saved: SavedRun) -> Ending:
    """Raises if the deployed function does not fit the log. The actor then waits for a deploy that does."""
    context = Context(saved)
    try:
        try:
            output = check(await workflow(context, deepcopy(saved.input)), "the output")
        except Exception as error:
            if context._position < len(saved.log):
                raise _Diverged(f"it now raises {error!r}") from error
            return Ending("stopped") if isinstance(error, InstanceCancelledError) else _failed(saved, error)
        if context._position < len(saved.log):
            raise _Diverged("it now returns")
    except _Diverged as change:
        raise UsageError(f"the workflow of instance {saved.id!r} no longer does what it did: {change}") from change
    return Ending("done", output)


def _failed(saved: SavedRun, error: Exception) -> Ending:
    logger.error("Instance %r failed: %s", saved.id, one_line(f"{type(error).__name__}: {error}"))
    return Ending("error", error=wire.small_error(failure_data(error)))
