"""The public calls on what is kept beside the instances: dead letters, and the audit log."""

from typing import Any, Unpack

from perdure.core.arguments import checks_arguments
from perdure.engine.admin import auditing, dead_letters
from perdure.engine.arguments import Attribution
from perdure.engine.instance.audit import Act
from perdure.engine.records import AuditEntry, DeadLetter, Message
from perdure.engine.runtime import Runtime


class RecordCalls:
    """A part of `Engine`."""

    _runtime: Runtime

    def audit(
        self, instance_id: str | None = None, *, after: str | None = None, limit: int = 100, connection: Any = None
    ) -> list[AuditEntry]:
        """List what operators have done, from the newest. A call is listed if it had `by`, `reason` or `action_id`.

        Most calls leave an entry for each instance or dead letter that they change. `migrate`, `rebuild`, `purge` and
        `trim` leave one for the whole call, once it is done. That of a schedule has its name, and belongs to the
        instance that its event is for. `erase` replaces an instance's entries by one with only a digest of the id.

        Entries are exported and encrypted like other data, and are deleted with their instance. Those that have no
        instance are deleted by a `purge` of all charts.

        Args:
            instance_id: Only what was done to this instance, including its erasure.
            after: The id of the last entry of the page before.
            limit: The size of the page.
            connection: Your own connection to the same database, to see what your transaction has done.
        """
        return self._runtime.on(connection, writes=False).read_all(auditing.select(instance_id, after, limit))

    def dead_letters(
        self, instance_id: str | None = None, *, after: str | None = None, limit: int = 100, connection: Any = None
    ) -> list[DeadLetter]:
        """List the events that could not be applied, from the oldest.

        Args:
            instance_id: Only those of this instance.
            after: The id of the last dead letter of the page before.
            limit: The size of the page.
            connection: Your own connection to the same database, to see what your transaction has done.
        """
        return self._runtime.on(connection, writes=False).read_all(dead_letters.select(instance_id, after, limit))

    @checks_arguments
    def retry_dead_letter(
        self, id: str, message: Message | None = None, *, connection: Any = None, **who: Unpack[Attribution]
    ) -> None:
        """Queue a dead letter's event again.

        Args:
            id: The dead letter's id.
            message: A corrected message to queue in its place.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Raises:
            UsageError: There is none with this id.
        """
        dead_letters.resolve(self._runtime.on(connection), id, Act.of("retry_dead_letter", **who), message)

    def skip_dead_letter(self, id: str, *, connection: Any = None, **who: Unpack[Attribution]) -> None:
        """Discard a dead letter.

        Args:
            id: The dead letter's id.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Raises:
            UsageError: There is none with this id.
        """
        dead_letters.resolve(self._runtime.on(connection), id, Act.of("skip_dead_letter", **who))
