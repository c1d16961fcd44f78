"""The engine, for plain code. It inherits the calls that read from `queries/`, and the operator's from `admin/`."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from typing import Any, Self, Unpack

from perdure.chart.durations import Duration, milliseconds
from perdure.chart.records import AnyEvent
from perdure.chart.retry import Retry
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.core.migration import Migration
from perdure.core.refusals import Verdict
from perdure.engine.admin import firing
from perdure.engine.admin.calls import AdminCalls
from perdure.engine.admin.data_calls import DataCalls
from perdure.engine.admin.record_calls import RecordCalls
from perdure.engine.admin.schedules import ScheduleCalls
from perdure.engine.arguments import SendOptions, instance_key, names
from perdure.engine.limits import Limits
from perdure.engine.queries import results, verdicts
from perdure.engine.queries.calls import QueryCalls
from perdure.engine.queries.streams import Follower
from perdure.engine.records import Instance, Key, Message, Receipt, StreamItem, StreamKind
from perdure.engine.runtime import Runtime
from perdure.engine.settings import Clock, Settings
from perdure.engine.store import open_store
from perdure.engine.store.encryption import checked_keys
from perdure.engine.worker.jobs import awaiting_result
from perdure.engine.worker.worker import Worker


class Engine(QueryCalls, AdminCalls, DataCalls, RecordCalls, ScheduleCalls):
    """Runs machines durably on a database. Making one does no I/O, and threads may share it.

    Every call raises `StoreError` if the database cannot be used within `store_timeout`.

    Args:
        url: A `sqlite://` or `postgresql://` URL, or the `Path` of a SQLite file.
        machines: The machines to run, with every name bound. Without any it can still read, queue events, and
            retry, skip or cancel.
        deps: Given to each function that has a `deps` parameter.
        retry: The policy for effects that have none of their own. The default is `Retry()`.
        lease: How long a dead worker's work waits before another takes it.
        max_concurrent_jobs: How many functions and deliveries this worker runs at a time.
        limits: By an action's or actor's name, a `Limit` or a list of them, which hold among all workers. A number is
            how many may run at a time.
        gap_timeout: How long a missing `sequence_id` is waited for before it is an incident.
        reorder_window: How long an event with a `timestamp` waits for earlier ones, so that they apply in order.
        store_timeout: How long a call waits for a locked, silent or unreachable database.
        poll_interval: The longest time between a worker's looks for work. The default is 100 ms on SQLite, and a
            second on PostgreSQL, where commits also notify the workers.
        schema: The schema that has the tables, on PostgreSQL.
        migrate: Whether to create and upgrade the tables. If not, a database that needs that is refused.
        clock: A `VirtualClock` for tests, in place of the database's. The time limits of attempts stay in real time.
        around_attempt: Makes a context manager that each attempt runs inside.
        on_emit: Called by a worker with each event that a chart emits, in order and with retries, like an action.
        redact: Given a copy of a context, it returns what log records may carry.
        telemetry: Whether to record metrics and spans. It needs the extra `telemetry`.
        adapters: By chart id, a migration whose `events` are applied to what comes in.
        only_functions: The names of the only actions and actors that this worker runs.
        exclude_functions: The names of those that it leaves to other workers.
        encryption_keys: Keys of 32 bytes, or those in base64, with which stored data is encrypted. It writes with the
            first, or plainly if that is `None`, and reads with any. It needs the extra `encryption`.

    Raises:
        UsageError: An option is unfit.
        ChartError: A machine has a name with no function.

    Example:
        ```python
        with Engine("sqlite:///orders.db", [order]) as engine:
            engine.start("order", id="o-1", input={"cents": 500})
            engine.send("o-1", "PAY", event_id="click-1")
            engine.work(until_idle=True)
        ```
    """

    @checks_arguments
    def __init__(
        self,
        url: str | os.PathLike[str] = "sqlite:///perdure.db",
        machines: Iterable[Machine] = (),
        *,
        deps: Any = None,
        retry: Retry | None = None,
        lease: Duration = "30s",
        max_concurrent_jobs: int = 100,
        limits: Mapping[str, Limits] | None = None,
        gap_timeout: Duration = "5m",
        reorder_window: Duration = 0,
        store_timeout: Duration = "30s",
        poll_interval: Duration | None = None,
        schema: str = "perdure",
        migrate: bool = True,
        clock: Clock | None = None,
        around_attempt: Callable[[], AbstractContextManager[Any]] | None = None,
        on_emit: Callable[..., Any] | None = None,
        redact: Callable[[dict[str, Any]], Any] | None = None,
        telemetry: bool = False,
        adapters: Mapping[str, Migration] | None = None,
        only_functions: Iterable[str] | None = None,
        exclude_functions: Iterable[str] = (),
        encryption_keys: Iterable[bytes | str | None] | None = None,
    ) -> None:
        settings = Settings(
            deps,
            Retry() if retry is None else retry,
            milliseconds(lease),
            max_concurrent_jobs,
            dict(limits or {}),
            milliseconds(gap_timeout),
            milliseconds(store_timeout),
            None if poll_interval is None else milliseconds(poll_interval),
            clock,
            around_attempt,
            on_emit,
            redact,
            telemetry,
            dict(adapters or {}),
            None if only_functions is None else names(only_functions, "only_functions"),
            names(exclude_functions, "exclude_functions"),
            () if encryption_keys is None else checked_keys(encryption_keys),
            reorder_window=milliseconds(reorder_window),
        )
        self._runtime = Runtime(open_store(url, migrate, schema, settings.store_timeout), machines, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the worker, if there is one, and close the connections. A later call connects again."""
        if self._runtime.worker is not None:
            self.stop()
        self._runtime.store.close()

    def start(
        self, chart: str | Machine, id: str | None = None, input: Any = None, *, connection: Any = None
    ) -> Instance:
        """Start an instance of a chart.

        Args:
            chart: The id of one of the engine's machines, or the machine.
            id: The instance's id, of up to 255 characters. The default is a random one.
            input: JSON data or a model, from which the chart makes its context.
            connection: Your own connection to the same database. The call then joins your transaction, and you
                commit.

        Returns:
            The new instance. If the id is taken, it is the instance that has it, with `created` false.

        Raises:
            UsageError: The engine has no such chart.
            DataError: The id or the input is unfit.
            TransitionError: A guard, assignment or delay raised, so nothing was started.
            KeyTakenError: Another live instance has one of its correlation keys.
        """
        instance: Instance = self._runtime.one(self._runtime.requests.start(chart, id, input), connection)
        return instance

    def send(
        self,
        id: str | Key,
        event: AnyEvent,
        event_id: str | None = None,
        sequence_id: int | None = None,
        connection: Any = None,
        *,
        source: str | None = None,
        timestamp: float | str | datetime | None = None,
        expected_version: int | None = None,
        start: str | Machine | None = None,
        input: Any = None,
        traceparent: str | None = None,
        strict: bool = False,
        hold: Duration | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> Receipt:
        """Apply an event, or store it if it cannot apply yet.

        A strict send first applies any due timers and stored events, and those stay applied even if it is refused. It
        counts as accepted if a state defers the event, or passes it on to a detached sub-machine. If it is a
        `duplicate`, the first event was stored, but may have been ignored if it was a plain send or was deferred.

        Args:
            id: The instance's id, or a `Key` that it has.
            event: A model, a type such as `"PAY"`, or a mapping with a `type` and a payload.
            event_id: A name for this event. A second one with the same name is a `duplicate`, so repeating the call
                is safe.
            sequence_id: Its number among the events from `source`. One that comes early waits for those before it.
            connection: Your own connection to the same database. The call then joins your transaction, and you
                commit.
            source: The sender whose `sequence_id` or `timestamp` this is.
            timestamp: When it happened. It waits for earlier ones for the engine's `reorder_window`. One that is older
                than the last of its source to have had its turn is `stale`.
            expected_version: Apply it only if the instance is at this version.
            start: The chart to start if no instance has the id.
            input: The input for `start`.
            traceparent: The W3C trace context that the work it causes is to continue.
            strict: Apply or defer the event now, or else raise and store nothing of it, so that its `event_id` and
                `sequence_id` stay unused. A repeat of one that was accepted is still a `duplicate`. Use it for what
                a client has sent, since a plain send takes `xstate.stop`, which stops the instance.
            hold: If no instance has the `Key` yet, how long the event waits for one to take it. Its receipt is then
                `waiting`, with no snapshot. After that time it becomes a dead letter.
            by: The operator who sends it by hand. With this or `reason`, the event leaves an entry in `audit`.
            reason: Why they send it.

        Returns:
            A receipt with the outcome, and the snapshot and version that followed. If the event was `ignored`, its
            `reason` says why.

        Raises:
            Refusal: It is `strict`, and would have been `ignored`, `waiting` or `stale`.
            InstanceNotFoundError: There is no such instance.
            DataError: The event is not JSON data, or does not fit its model. Or the send is `strict`, and the event's
                type starts with `xstate.`.
            TransitionError: A guard, assignment or delay raised, so nothing was changed.
            KeyTakenError: The event would give it a correlation key that another live instance has.
            ConflictError: The instance is not at `expected_version`. Or the send is `strict`, and this engine lacks
                the guards or models of the instance's version.
        """
        options = (event_id, sequence_id, source, timestamp, expected_version, start, input, traceparent, strict, hold)
        request = self._runtime.requests.post(False, id, event, *options, by, reason)
        receipt: Receipt = self._runtime.one(request, connection)
        return receipt

    def can(self, id: str | Key, event: AnyEvent, *, connection: Any = None) -> Verdict:
        """Say whether a strict send would take an event now. Nothing is written, and no effect runs.

        Guards and assignments are called, also those of the timers and stored events that would come first.

        Args:
            id: The instance's id, or a `Key` that it has.
            event: As for `send`.
            connection: Your own connection to the same database, to see what your transaction has done.

        Returns:
            A verdict that is true if the event would be applied or deferred. A false one has the `reason`.

        Raises:
            InstanceNotFoundError: There is no such instance.
            DataError: The event is not JSON data, does not fit its model, or has a type that starts with `xstate.`.
            TransitionError: A guard, assignment or delay raised.
            ConflictError: This engine lacks the guards or models of the instance's version.

        Example:
            ```python
            if not (verdict := engine.can("o-1", "APPROVE")):
                print(verdict.reason)
            ```
        """
        request = self._runtime.requests.post(False, id, event, strict=True, is_sent=False)
        return self._runtime.read_on(connection, lambda session: verdicts.judge(session, self._runtime, request))

    def enqueue(
        self,
        id: str | Key,
        event: AnyEvent,
        event_id: str | None = None,
        sequence_id: int | None = None,
        connection: Any = None,
        **options: Unpack[SendOptions],
    ) -> Receipt:
        """Store an event for a worker to apply.

        The arguments, result and errors are those of `send`, but it cannot be `strict`. A guard that raises is retried
        by the worker, and the event then becomes a dead letter.
        """
        request = self._runtime.requests.post(True, id, event, event_id, sequence_id, **options)
        receipt: Receipt = self._runtime.one(request, connection)
        return receipt

    @checks_arguments
    def send_many(
        self, messages: Iterable[Message | tuple[str | Key, AnyEvent]], *, queued: bool = False, connection: Any = None
    ) -> list[Receipt]:
        """Send many events, in few commits. Those for one instance keep their order, whether sent by id or by key.

        A commit has up to 1,000 events, and fewer if they are large or slow, or if this process is also a worker. If
        two instances want the same correlation key in one call, either may get it.

        Args:
            messages: Each is a `Message`, or a pair of an instance's id and an event.
            queued: Only store them, as `enqueue` does.
            connection: Your own connection to the same database. The call then joins your transaction, and you
                commit.

        Returns:
            A receipt for each, in order. What would make `send` raise gives a `failed` receipt with that `error`,
            such as the `Refusal` of a `strict` message.
        """
        return self._runtime.send_many(messages, queued, connection)

    def result(self, id: str, timeout: Duration | None = None) -> Any:
        """Wait for an instance's output, which comes after its last effect. It waits through incidents too.

        Args:
            id: The instance's id.
            timeout: The longest wait, as a duration or a number of seconds. The default is for ever.

        Raises:
            Failure: The instance ended with this error.
            InstanceCancelledError: It was cancelled.
            ResultTimeoutError: It has not finished in time.
            InstanceNotFoundError: There is no such instance.
        """
        key = instance_key(id)
        with awaiting_result():
            for pause, patience in results.pauses(key, timeout):
                time.sleep(pause)
                output = results.look(self._runtime, key, patience)
                if output is not results.UNSETTLED:
                    return output

    @checks_arguments
    def stream(
        self,
        id: str,
        after: str | int | None = None,
        *,
        kinds: Iterable[StreamKind] | None = None,
        timeout: Duration | None = None,
    ) -> Iterator[StreamItem]:
        """Follow an instance's changes, emitted events and progress, from any process, until it has finished.

        Args:
            id: The instance's id.
            after: The `cursor` of the last item that is not wanted, or a version. The default is from the start.
            kinds: Only these of `change`, `emit` and `progress`. Without `change`, no event's payload is given.
            timeout: End once no item has come for this long, as a duration or a number of seconds. With 0 it gives
                only what is stored.

        Returns:
            The items, in order. Each is read when it is asked for.

        Raises:
            UsageError: The cursor or a kind is malformed.
            ConflictError: The cursor is past the instance's version, or what follows it has been trimmed.
            InstanceNotFoundError: There is no such instance, or it was deleted meanwhile.

        Example:
            ```python
            for item in engine.stream("chat-1", kinds=["progress"]):
                print(item.data, end="")
            ```
        """
        follower = Follower(self._runtime, id, after, kinds, timeout)

        def items() -> Iterator[StreamItem]:
            for pause in follower.pauses():
                time.sleep(pause)
                yield from follower.read()

        return items()

    def _create_worker(self, loop: asyncio.AbstractEventLoop | None) -> Worker:
        return self._runtime.create_worker(loop, partial(firing.fire, self._runtime))

    def work(self, until_idle: bool = False) -> None:
        """Run effects, timers and queued events until `stop` is called.

        Args:
            until_idle: Return as soon as nothing is due or running. It waits for a dead worker's leases and for work
                that a limit holds back, but not for a later timer or retry, the end of a `reorder_window`, or a rate
                under a `VirtualClock`.

        Raises:
            UsageError: This engine is working already.
        """
        self._create_worker(None).run(until_idle)

    def stop(self, grace: Duration = "30s") -> None:
        """End `work`, and wait for that unless the caller is one of the worker's own functions.

        Args:
            grace: How long running functions get to finish. Those that do not are run again when their leases end.
        """
        worker = self._runtime.stop_worker(grace)
        if worker is not None and not worker.is_own_thread():
            worker.await_end()
