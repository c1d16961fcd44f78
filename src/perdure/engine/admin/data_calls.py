"""The public calls that delete, encrypt and move stored data."""

import os
from collections.abc import Callable, Iterable
from typing import Any, TextIO, Unpack

from perdure.chart.durations import Duration, milliseconds
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.engine.admin import auditing, erasure, reencrypt, retention, transfer
from perdure.engine.arguments import Attribution, chart_id, instance_key, whole
from perdure.engine.instance.audit import Act
from perdure.engine.runtime import Runtime
from perdure.errors import UsageError


class DataCalls:
    """A part of `Engine`."""

    _runtime: Runtime

    def purge(
        self,
        older_than: Duration,
        *,
        chart: str | Machine | None = None,
        connection: Any = None,
        **who: Unpack[Attribution],
    ) -> int:
        """Delete finished instances that have nothing pending, with their journals and children.

        Without `chart`, the entries of `audit` that are as old and belong to no instance go too.

        Args:
            older_than: The least time since they finished.
            chart: Only this chart's instances.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            How many were deleted.
        """
        act, runtime, age = Act.of("purge", **who), self._runtime.on(connection), milliseconds(older_than)
        if count := retention.purge(runtime, age, chart):
            auditing.record(runtime, act, chart=chart_id(chart), older_than=age, count=count)
        return count

    @checks_arguments
    def trim(
        self,
        id: str | None = None,
        *,
        chart: str | Machine | None = None,
        older_than: Duration | None = None,
        keep: int | None = None,
        forget_event_ids: bool = False,
        connection: Any = None,
        **who: Unpack[Attribution],
    ) -> int:
        """Drop the beginning of journals. The first entry that stays gets a snapshot, and is the earliest to see.

        Args:
            id: One instance's id. The default is all.
            chart: Only this chart's instances.
            older_than: Keep what is needed to see an instance as it was this long ago.
            keep: Keep this many of the latest entries. With both, an entry stays if either keeps it.
            forget_event_ids: Also forget the ids of the dropped events, so that a repeat of one is applied again.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            How many entries were dropped.

        Raises:
            UsageError: Neither `older_than` nor `keep` was given.
            InstanceNotFoundError: There is no such instance.
        """
        if older_than is None and keep is None:
            raise UsageError("give older_than, keep or both")
        key, age = None if id is None else instance_key(id), None if older_than is None else milliseconds(older_than)
        count = 1 if keep is None else whole(keep, "keep")
        act, runtime = Act.of("trim", **who), self._runtime.on(connection)
        if dropped := retention.trim(runtime, key, chart_id(chart), age, count, forget_event_ids):
            auditing.record(runtime, act, instance=key or "", chart=chart_id(chart), count=dropped)
        return dropped

    @checks_arguments
    def erase(self, id: str, *, vacuum: bool = True, connection: Any = None, **who: Unpack[Attribution]) -> int:
        """Delete an instance and its children for good, even if they are running, with all that is kept for them.

        Args:
            id: The instance's id.
            vacuum: On SQLite, then rewrite the whole file, so that their bytes leave it. Other writers wait meanwhile.
            connection: Your own connection to the same database, to join your transaction. The file cannot be
                rewritten inside one.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            How many instances were deleted.

        Raises:
            UsageError: It is a child that its parent is waiting for.
            InstanceNotFoundError: The database has nothing of it. The file has been rewritten all the same.
        """
        return erasure.erase(self._runtime.on(connection), instance_key(id), vacuum, Act.of("erase", **who))

    @checks_arguments
    def reencrypt(self, *, progress: Callable[[int], object] | None = None, vacuum: bool = True) -> int:
        """Write all stored data again under the first of `encryption_keys`, after which the others are not needed.

        It is safe beside workers and senders that have the same first key. After a crash, run it again.

        Args:
            progress: Called now and then with the number of rows that have been rewritten so far.
            vacuum: On SQLite, then rewrite the whole file, so that the old bytes leave it.

        Returns:
            How many rows were rewritten.

        Raises:
            UsageError: The engine has no keys.
            StoreError: Some rows cannot be decrypted. All the others have been rewritten.
        """
        return reencrypt.reencrypt(self._runtime.on(None), progress, vacuum)

    @checks_arguments
    def export_to(self, file: TextIO | str | os.PathLike[str]) -> None:
        """Write the whole database, as of one moment, as JSON Lines.

        Args:
            file: A file that is open for writing text, or a path, which only a whole export replaces.

        Raises:
            UsageError: The path cannot be written, or is the database's own.
        """
        with transfer.writing(file, self._runtime.store.path) as stream:
            stream.writelines(transfer.dump(self._runtime))

    @checks_arguments
    def import_from(self, file: Iterable[str] | os.PathLike[str], *, connection: Any = None) -> int:
        """Add all of an export, or none of it.

        Args:
            file: The lines that `export_to` wrote, or the path of their file.
            connection: Your own connection to the same database, to join your transaction.

        Returns:
            The number of instances.

        Raises:
            DataError: The file is damaged or cut short, or one of its ids is taken.
            UsageError: The path cannot be read.
        """
        with transfer.reading(file) as lines:
            return transfer.restore(self._runtime.on(connection), lines)
