"""The engine, for plain code."""

import asyncio
import builtins
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from typing import Any, Self, TextIO

from perdure.chart.data import Event, check
from perdure.chart.durations import Duration, instant, milliseconds
from perdure.chart.retry import Retry
from perdure.core.machine import Machine
from perdure.core.migration import Migration
from perdure.core.snapshot import Snapshot, Status
from perdure.engine.admin import bulk, dead_letters, migrate, retention, schedules, transfer, verify
from perdure.engine.admin.schedules import Rule
from perdure.engine.arguments import identifier, instance_key, whole
from perdure.engine.commit.requests import Operation
from perdure.engine.instance import edits, incidents, journal
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.snapshots import row_of
from perdure.engine.queries import listing, results
from perdure.engine.records import DeadLetter, Instance, JournalEntry, Message, Missed, Receipt, Report, Schedule
from perdure.engine.runtime import Runtime
from perdure.engine.settings import Clock, Settings
from perdure.engine.store import open_store
from perdure.engine.store.base import Session
from perdure.engine.worker.jobs import awaiting_result
from perdure.engine.worker.worker import Worker
from perdure.errors import DataError, UsageError


class Engine:
    """Runs machines durably on a database. Making one does no I/O, and threads may share it.

    Without `machines` it can still read, queue events, and retry, skip or cancel.
    """

    def __init__(
        self,
        url: str = "sqlite:///perdure.db",
        machines: Iterable[Machine] = (),
        *,
        deps: Any = None,
        retry: Retry | None = None,
        lease: Duration = "30s",
        max_concurrent_jobs: int = 100,
        limits: Mapping[str, int] | None = None,
        gap_timeout: Duration = "5m",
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
        )
        self._runtime = Runtime(open_store(url, migrate, schema, settings.store_timeout), machines, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop working, and close the connections. A later call connects again."""
        if self._runtime.worker is not None:
            self.stop()
        self._runtime.store.close()

    def start(
        self, chart: str | Machine, id: str | None = None, input: Any = None, *, connection: Any = None
    ) -> Instance:
        """Start an instance. If the id is taken, that instance is returned, with `created` false."""
        instance: Instance = self._runtime.one(self._runtime.requests.start(chart, id, input), connection)
        return instance

    def send(
        self,
        id: str,
        event: str | Event,
        event_id: str | None = None,
        sequence_id: int | None = None,
        connection: Any = None,
        *,
        source: str | None = None,
        timestamp: int | str | datetime | None = None,
        expected_version: int | None = None,
        start: str | None = None,
        input: Any = None,
        traceparent: str | None = None,
    ) -> Receipt:
        """Apply an event, or store it if it cannot apply yet. `start` names the chart to start if the id is new."""
        options = (event_id, sequence_id, source, timestamp, expected_version, start, input, traceparent)
        receipt: Receipt = self._runtime.one(self._runtime.requests.post(False, id, event, *options), connection)
        return receipt

    def enqueue(
        self,
        id: str,
        event: str | Event,
        event_id: str | None = None,
        sequence_id: int | None = None,
        connection: Any = None,
        **options: Any,
    ) -> Receipt:
        """Store an event for a worker to apply. The options are those of `send`."""
        post = self._runtime.requests.post(True, id, event, event_id, sequence_id, **options)
        receipt: Receipt = self._runtime.one(post, connection)
        return receipt

    def send_many(
        self, messages: Iterable[Message | tuple[str, str | Event]], *, queued: bool = False, connection: Any = None
    ) -> builtins.list[Receipt]:
        """Send, or with `queued` enqueue, in few commits. What would make `send` raise gives a `failed` receipt."""
        return self._runtime.send_many(messages, queued, connection)

    def get(self, id: str, *, connection: Any = None) -> Instance:
        key = instance_key(id)
        return self._runtime.read(lambda session: self._runtime.get(session, key), connection)

    def list(
        self,
        *,
        chart: str | None = None,
        state: str | None = None,
        status: Status | None = None,
        older_than: Duration | None = None,
        incident: bool = False,
        parent: str | None = None,
        version: str | None = None,
        id_prefix: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> builtins.list[Instance]:
        """Instances, from the one that entered its state last. `older_than` is the time spent in that state.

        `version` is a chart's declared version or a definition's hash. At most 10,000 ids may start with `id_prefix`.
        """
        query = listing.select(
            self._runtime,
            chart=chart,
            state=state,
            status=status,
            older_than=older_than,
            incident=incident,
            parent=parent,
            version=version,
            id_prefix=id_prefix,
            after=after,
            limit=limit,
        )
        return self._runtime.read_all(query)

    def result(self, id: str, timeout: Duration | None = None) -> Any:
        """Wait for the output, which comes after the last effect. A `timeout` that is a number is in seconds."""
        key = instance_key(id)
        with awaiting_result():
            for pause in results.pauses(key, timeout):
                time.sleep(pause)
                output = results.look(self._runtime, key)
                if output is not results.UNSETTLED:
                    return output

    def history(self, id: str, *, after: int = 0, limit: int | None = None) -> builtins.list[JournalEntry]:
        """The journal, from the version that follows `after`."""
        return self._runtime.read_all(journal.history(id, after, limit))

    def snapshot_at(self, id: str, version: int | None = None, *, time: int | str | datetime | None = None) -> Snapshot:
        """Rebuild the snapshot of a version or a time from the journal. No function of yours is called."""
        key = instance_key(id)
        if (version is None) == (time is None):
            raise UsageError("give either a version or a time")

        def query(session: Session) -> Snapshot:
            latest = row_of(session, key).version
            wanted = version if time is None else journal.version_at(session, key, instant(time), latest)
            if type(wanted) is not int or not 1 <= wanted <= latest:
                known = f"has the versions 1 to {latest}, not {version!r:.40}"
                raise UsageError(f"instance {key!r} {known if time is None else 'had not started by then'}")
            return journal.moment_at(session, self._runtime.catalog, key, wanted).snapshot

        return self._runtime.read(query)

    def _operate(self, id: str, operation: Callable[[LoadedInstance], None]) -> Instance:
        instance: Instance = self._runtime.one(Operation(instance_key(id), operation))
        return instance

    def retry(self, id: str) -> Instance:
        """End an incident by trying again, under the same idempotency key."""
        return self._operate(id, incidents.retry)

    def skip(self, id: str, output: Any = None) -> Instance:
        """End an incident by going on without what failed. An actor counts as done, with `output`."""
        checked = check(output, "output")
        return self._operate(id, lambda it: incidents.skip(it, checked))

    def cancel(self, id: str) -> Instance:
        """Stop an instance and its children. Effects that an incident holds are discarded; others still run."""
        return self._operate(id, incidents.cancel)

    def retry_many(self, /, **filters: Any) -> Report:
        """Retry every instance with an incident that `list` finds with these filters."""
        filters["incident"] = True
        return bulk.for_each(self._runtime, filters, incidents.retry)

    def cancel_many(self, /, **filters: Any) -> Report:
        """Cancel every active instance that `list` finds with these filters, of which there must be one."""
        if not any(filters.values()):
            raise UsageError("give at least one filter, such as chart=")
        if filters.get("status") not in (None, "active"):
            raise UsageError("only active instances can be cancelled")
        return bulk.for_each(self._runtime, {**filters, "status": "active"}, incidents.cancel)

    def pause(self, id: str) -> Instance:
        """Hold its events, timers and effects until `resume`. What is running goes on, and so do its children."""
        return self._operate(id, lambda it: edits.pause(it, True))

    def resume(self, id: str) -> Instance:
        return self._operate(id, lambda it: edits.pause(it, False))

    def edit(
        self,
        id: str,
        fields: Mapping[str, Any],
        *,
        reason: str,
        drop: Iterable[str] = (),
        expected_version: int | None = None,
    ) -> Instance:
        """Set and drop fields of the context. The journal keeps the reason, and the values before and after."""
        change = check(
            {"fields": fields, "drop": [drop] if isinstance(drop, str) else [*drop], "reason": reason}, "edit"
        )
        if not (isinstance(fields, dict) and isinstance(reason, str) and reason.strip()):
            raise DataError("an edit needs a mapping of fields, and text as its reason")
        return self._operate(id, lambda it: edits.edit(it, **change, expected_version=expected_version))

    def rollback(self, id: str, to: int, *, restart_actors: bool = False) -> Instance:
        """Make an earlier snapshot the next version. Nothing is undone, and no past effect runs again."""
        version = whole(to, "to")
        return self._operate(id, lambda it: edits.roll_back(it, self._runtime.catalog, version, restart_actors))

    def migrate(
        self,
        chart: str | Machine,
        migration: Migration | None = None,
        *,
        dry_run: bool = False,
        replay: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> Report:
        """Move a chart's live instances to this engine's version of it. Those that do not fit stay as they are.

        A dry run takes any machine, and with `replay` also says where journals would have gone another way on it.
        """
        if replay and not dry_run:
            raise UsageError("replay is part of a dry run")
        if dry_run:
            machine = chart if isinstance(chart, Machine) else self._runtime.catalog.named(chart)
            return migrate.check(self._runtime, machine, migration or Migration(), replay, progress)
        machine = self._runtime.catalog.named(chart)
        if isinstance(chart, Machine) and chart.hash != machine.hash:
            raise UsageError(
                f"this engine has another version of {machine.id!r}; pass this one in Engine(machines=[...])"
            )
        return migrate.migrate(self._runtime, machine, migration or Migration(), progress)

    def verify(self, id: str | None = None, *, progress: Callable[[int, int], object] | None = None) -> Report:
        """Replay one journal or all, and compare each with the stored state."""
        return verify.verify(self._runtime, None if id is None else instance_key(id), progress)

    def rebuild(self, id: str | None = None, *, progress: Callable[[int, int], object] | None = None) -> Report:
        """Restore the stored state of one instance or all from the journal."""
        return verify.rebuild(self._runtime, None if id is None else instance_key(id), progress)

    def purge(self, older_than: Duration, *, chart: str | None = None) -> int:
        """Delete the instances that finished that long ago and have nothing pending, and say how many."""
        return retention.purge(
            self._runtime, milliseconds(older_than), None if chart is None else identifier(chart, "chart")
        )

    def export_to(self, file: TextIO) -> None:
        """Write the whole database, as of one moment, as JSON Lines."""
        file.writelines(transfer.dump(self._runtime))

    def import_from(self, file: Iterable[str]) -> int:
        """Add all of an export or, if an id is taken, none of it. Returns the number of instances."""
        return transfer.restore(self._runtime, file)

    def dead_letters(
        self, instance_id: str | None = None, *, after: str | None = None, limit: int = 100
    ) -> builtins.list[DeadLetter]:
        """From the oldest, or from the one that follows the id `after`."""
        return self._runtime.read_all(dead_letters.select(instance_id, after, limit))

    def retry_dead_letter(self, id: str, message: Message | None = None) -> None:
        """Queue a dead letter's event again, or a corrected `message` in its place."""
        dead_letters.resolve(self._runtime, id, True, message)

    def skip_dead_letter(self, id: str) -> None:
        """Discard a dead letter."""
        dead_letters.resolve(self._runtime, id, False)

    def send_later(
        self,
        id: str,
        event: str | Event,
        *,
        after: Duration | None = None,
        at: int | str | datetime | None = None,
        name: str | None = None,
        event_id: str | None = None,
    ) -> Schedule:
        """Have a worker queue an event after a delay or at a time. A `name` that is waiting already is replaced."""
        return schedules.delay(self._runtime, id, event, after, at, name, event_id)

    def schedule(
        self,
        name: str,
        cron: str,
        timezone: str = "UTC",
        *,
        start: str | None = None,
        input: Any = None,
        to: str | None = None,
        event: str | Event | None = None,
        missed: Missed = "once",
    ) -> Schedule:
        """On a cron expression, start the chart `start`, or send `event` to the instance `to`."""
        return schedules.repeat(self._runtime, name, Rule(cron, timezone, missed, start, input, to), event)

    def schedules(self, *, after: str | None = None, limit: int = 100) -> builtins.list[Schedule]:
        """Schedules and delayed events, by name."""
        return self._runtime.read_all(schedules.select(after, limit))

    def unschedule(self, name: str) -> bool:
        """End a schedule or withdraw a delayed event, and say whether there was one."""
        key = identifier(name, "a schedule's name")
        return self._runtime.read(lambda session: session.remove_schedule(key))

    def _create_worker(self, loop: asyncio.AbstractEventLoop | None) -> Worker:
        return self._runtime.create_worker(loop, partial(schedules.fire, self._runtime))

    def work(self, until_idle: bool = False) -> None:
        """Run effects, timers and queued events until `stop`, or with `until_idle` until nothing is due or running."""
        self._create_worker(None).run(until_idle)

    def stop(self, grace: Duration = "30s") -> None:
        """End `work`, giving running functions `grace` to finish. It waits, unless called from within `work`."""
        worker = self._runtime.stop_worker(grace)
        if worker is not None and not worker.is_own_thread():
            worker.has_ended.wait()
