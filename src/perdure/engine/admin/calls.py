"""The public calls with which an operator repairs, changes and checks instances."""

import secrets
import uuid
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Unpack

from perdure.chart.data import check, output_data
from perdure.chart.records import Record, as_text
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.core.migration import Migration
from perdure.durable.ids import digest
from perdure.engine.admin import auditing, migrate, sweeps, verify
from perdure.engine.admin.auditing import Change
from perdure.engine.arguments import Attribution, BulkOptions, instance_key, whole
from perdure.engine.commit.requests import NewInstance, Operation, Start
from perdure.engine.instance import edits, incidents
from perdure.engine.instance.audit import MAX_REASON, Act
from perdure.engine.records import Instance, LimitStatus, Report, WorkerStatus
from perdure.engine.runtime import Runtime
from perdure.engine.scheduling import status
from perdure.engine.worker import presence
from perdure.errors import DataError, UsageError


class AdminCalls:
    """A part of `Engine`."""

    _runtime: Runtime

    def _operate(
        self, id: str, act: Act, change: Change, connection: Any, expected_version: int | None = None
    ) -> Instance:
        operation = Operation(instance_key(id), auditing.recorded(act, change, expected_version))
        instance: Instance = self._runtime.one(operation, connection)
        return instance

    def _operate_on_all(self, action: str, change: Change, options: dict[str, Any], connection: Any) -> Report:
        act = Act.of(action, **{name: options.pop(name, None) for name in Attribution.__annotations__})
        return sweeps.for_each(self._runtime.on(connection), options, auditing.recorded(act, change))

    def retry(self, id: str, *, connection: Any = None, **who: Unpack[Attribution]) -> Instance:
        """End an incident by trying again, under the same idempotency key.

        Args:
            id: The instance's id.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            The instance as this call left it.

        Raises:
            UsageError: It has no incident.
            InstanceNotFoundError: There is no such instance.
        """
        return self._operate(id, Act.of("retry", **who), incidents.retry, connection)

    def skip(
        self,
        id: str,
        output: Any = None,
        *,
        expected_version: int | None = None,
        connection: Any = None,
        **who: Unpack[Attribution],
    ) -> Instance:
        """End an incident by going on without what failed.

        Args:
            id: The instance's id.
            output: If an actor failed, or the transition on its result did, the output with which it counts as done.
            expected_version: Skip only if the instance is at this version, and so still has the incident that you saw.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            The instance as this call left it.

        Raises:
            UsageError: It has no incident, or would have nothing left to wait for.
            DataError: The chart cannot take this output. An engine that lacks the chart's guards cannot tell.
            ConflictError: The instance is not at `expected_version`.
            InstanceNotFoundError: There is no such instance.
        """
        act, checked = Act.of("skip", **who), output_data(output, "output")
        return self._operate(id, act, lambda it: incidents.skip(it, checked), connection, expected_version)

    def cancel(self, id: str, *, connection: Any = None, **who: Unpack[Attribution]) -> Instance:
        """Stop an instance and its children. Effects that an incident holds are discarded; others still run.

        Args:
            id: The instance's id.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            The instance as this call left it.

        Raises:
            InstanceNotFoundError: There is no such instance.
        """
        return self._operate(id, Act.of("cancel", **who), incidents.cancel, connection)

    def retry_many(self, /, *, connection: Any = None, **filters: Unpack[BulkOptions]) -> Report:
        """Retry every instance with an incident that `list` finds with these filters.

        Args:
            connection: Your own connection to the same database, to join your transaction.
            **filters: Those of `list`; and `by`, `reason` and `action_id`, for `audit`.

        Returns:
            A report of how many were retried, and why others were not.

        Raises:
            UsageError: A filter is malformed.
        """
        return self._operate_on_all("retry", incidents.retry, {**filters, "incident": True}, connection)

    def cancel_many(self, /, *, connection: Any = None, **filters: Unpack[BulkOptions]) -> Report:
        """Cancel every active instance that `list` finds with these filters.

        Args:
            connection: Your own connection to the same database, to join your transaction.
            **filters: Those of `list`; and `by`, `reason` and `action_id`, for `audit`.

        Returns:
            A report of how many were cancelled, and why others were not.

        Raises:
            UsageError: No filter was given, or one is malformed.
        """
        if not any(value for name, value in filters.items() if name not in Attribution.__annotations__):
            raise UsageError("give at least one filter, such as chart=")
        if filters.get("status") not in (None, "active"):
            raise UsageError("only active instances can be cancelled")
        return self._operate_on_all("cancel", incidents.cancel, {**filters, "status": "active"}, connection)

    def pause(self, id: str, *, connection: Any = None, **who: Unpack[Attribution]) -> Instance:
        """Hold an instance's events, timers and effects until `resume`. What is running goes on, as do its children.

        One that has finished is left as it is.

        Args:
            id: The instance's id.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            The instance as this call left it.

        Raises:
            InstanceNotFoundError: There is no such instance.
        """
        return self._operate(id, Act.of("pause", **who), lambda it: edits.pause(it, True), connection)

    def resume(self, id: str, *, connection: Any = None, **who: Unpack[Attribution]) -> Instance:
        """Let a paused instance go on. The arguments, result and errors are those of `pause`."""
        return self._operate(id, Act.of("resume", **who), lambda it: edits.pause(it, False), connection)

    @checks_arguments
    def edit(
        self,
        id: str,
        fields: Mapping[str, Any] | Record,
        *,
        reason: str,
        drop: Iterable[str] = (),
        expected_version: int | None = None,
        connection: Any = None,
        by: str | None = None,
        action_id: str | None = None,
    ) -> Instance:
        """Set and drop fields of the context. The journal keeps the reason, and the values before and after.

        Args:
            id: The instance's id.
            fields: The new values, by the name of a top-level field, or a model that has them.
            reason: Why, for the journal.
            drop: The names of fields to remove.
            expected_version: Edit only if the instance is at this version.
            connection: Your own connection to the same database, to join your transaction.
            by: Who edits it, for `audit`.
            action_id: A name for this edit. A second one with the same name changes nothing.

        Returns:
            The instance as this call left it.

        Raises:
            DataError: The reason is empty, or the context would be unfit.
            ConflictError: The instance is not at `expected_version`.
            InstanceNotFoundError: There is no such instance.
        """
        values, names = output_data(fields, "edit.fields"), [drop] if isinstance(drop, str) else drop
        change = check({"fields": values, "drop": [as_text(each) for each in names], "reason": reason}, "edit")
        if not (isinstance(values, dict) and isinstance(reason, str) and reason.strip()):
            raise DataError("an edit needs a mapping of fields, and text as its reason")
        act = Act.of("edit", by, reason[:MAX_REASON], action_id)
        return self._operate(id, act, lambda it: edits.edit(it, **change), connection, expected_version)

    def rollback(
        self,
        id: str,
        to: int,
        *,
        restart_actors: bool = False,
        expected_version: int | None = None,
        connection: Any = None,
        **who: Unpack[Attribution],
    ) -> Instance:
        """Make an earlier snapshot the next version. Nothing is undone, and no past effect runs again.

        Args:
            id: The instance's id.
            to: The version to go back to.
            restart_actors: Start again the actors that were running then and have ended since.
            expected_version: Roll back only if the instance is at this version.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            The instance as this call left it.

        Raises:
            UsageError: There is no such version, or it needs `restart_actors`.
            ConflictError: The instance is not at `expected_version`.
            InstanceNotFoundError: There is no such instance.
        """
        change = partial(
            edits.roll_back, catalog=self._runtime.catalog, version=whole(to, "to"), restart_actors=restart_actors
        )
        return self._operate(id, Act.of("rollback", **who), change, connection, expected_version)

    @checks_arguments
    def fork(
        self,
        source: str,
        *,
        at: int | None = None,
        id: str | None = None,
        fields: Mapping[str, Any] | Record | None = None,
        restart_actors: bool = False,
        connection: Any = None,
        **who: Unpack[Attribution],
    ) -> Instance:
        """Start a new instance from a snapshot of another. No past effect runs again, and its keys are its own.

        It keeps the definition, the deferred events and the timers' deadlines. It drops actions that were waiting and
        delayed events for other instances, and has no parent, incident, schedules, queued events, event ids or sequence
        numbers. Its first journal entry names the source.

        Args:
            source: The id of the instance to copy, which is left as it is.
            at: The version to copy. The default is the latest.
            id: The new instance's id. The default is a random one.
            fields: New values for fields of the context, such as the one that a correlation key comes from.
            restart_actors: Start again the actors that were running at that version, with no steps, and with the input
                and context that they first had. One from before a typed chart's migration cannot be restarted.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            The new instance. If the id is taken, it is the instance that has it, with `created` false.

        Raises:
            UsageError: There is no such version, or it needs `restart_actors`.
            DataError: The context would be unfit.
            KeyTakenError: A live instance, such as the source, has a correlation key that the copy would have.
            InstanceNotFoundError: There is no such source.
        """
        runtime, values = self._runtime.on(connection), {} if fields is None else output_data(fields, "fields")
        act, key, version = Act.of("fork", **who), instance_key(source), None if at is None else whole(at, "at")
        new_id = instance_key(id if id is not None else digest(f"{act.id} {key}") if act.id else uuid.uuid4())
        past, begin = runtime.read(edits.forking, runtime.catalog, key, version, values, restart_actors)
        creation = NewInstance(past.machine, None, secrets.token_hex(16), fork=(past, auditing.recorded(act, begin)))
        instance: Instance = runtime.one(Start(new_id, creation))
        return instance

    @checks_arguments
    def migrate(
        self,
        chart: str | Machine,
        migration: Migration | None = None,
        *,
        dry_run: bool = False,
        replay: bool = False,
        progress: Callable[[int, int], object] | None = None,
        connection: Any = None,
        **who: Unpack[Attribution],
    ) -> Report:
        """Move a chart's live instances to this engine's version of it. Those that do not fit stay as they are.

        Args:
            chart: A chart's id, or its machine. A dry run takes any machine.
            migration: How states, context and events map to the new version. The default keeps every name.
            dry_run: Only report what would happen.
            replay: In a dry run, also say where journals would have gone another way on the new version.
            progress: Called with the number of instances done so far, and the number in all.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            A report of how many fit, and the problems of each that does not.

        Raises:
            UsageError: The engine lacks this version, or `replay` was asked for without `dry_run`.
        """
        if replay and not dry_run:
            raise UsageError("replay is part of a dry run")
        act, runtime = Act.of("migrate", **who), self._runtime.on(connection, writes=not dry_run)
        if dry_run:
            machine = chart if isinstance(chart, Machine) else self._runtime.catalog.named(chart)
            return migrate.check(runtime, machine, migration or Migration(), replay, progress)
        machine = self._runtime.catalog.named(chart)
        if isinstance(chart, Machine) and chart.hash != machine.hash:
            raise UsageError(
                f"this engine has another version of {machine.id!r}; pass this one in Engine(machines=[...])"
            )
        report = migrate.migrate(runtime, machine, migration or Migration(), progress)
        if report.passed:
            auditing.record(runtime, act, chart=machine.id, version=machine.version, count=report.passed)
        return report

    @checks_arguments
    def verify(
        self, id: str | None = None, *, progress: Callable[[int, int], object] | None = None, connection: Any = None
    ) -> Report:
        """Replay journals, and compare each with the stored state.

        Args:
            id: One instance's id. The default is all.
            progress: Called with the number of instances done so far, and the number in all.
            connection: Your own connection to the same database, to see what your transaction has done.

        Returns:
            A report with the differences among its `problems`.
        """
        return verify.verify(self._runtime.on(connection, writes=False), id, progress)

    @checks_arguments
    def rebuild(
        self,
        id: str | None = None,
        *,
        progress: Callable[[int, int], object] | None = None,
        connection: Any = None,
        **who: Unpack[Attribution],
    ) -> Report:
        """Restore stored state from the journal. The arguments are those of `verify`, and `who` is for `audit`.

        Returns:
            A report that names the instances that were `repaired`, and the problems of those that could not be.
        """
        act, runtime = Act.of("rebuild", **who), self._runtime.on(connection)
        report = verify.rebuild(runtime, id, progress)
        if report.repaired:
            auditing.record(runtime, act, count=len(report.repaired))
        return report

    def limits(self, *, connection: Any = None) -> list[LimitStatus]:
        """Say, for each function that has a limit, how much of its work is running and how much is waiting.

        Args:
            connection: Your own connection to the same database, to see what your transaction has done.
        """
        return self._runtime.on(connection, writes=False).read(status.statuses, self._runtime.settings)

    def workers(self, *, connection: Any = None) -> list[WorkerStatus]:
        """List the workers of this database, in any process: the living first, and then those that fell silent.

        Args:
            connection: Your own connection to the same database.
        """
        return self._runtime.on(connection, writes=False).read(presence.statuses)
