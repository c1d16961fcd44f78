"""Logging and counting what a commit did. Whatever goes wrong here, the commit has succeeded."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Any

from perdure.chart.data import copy
from perdure.engine.commit.batch import Commit
from perdure.engine.instance import journal
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.store.base import Session
from perdure.logs import logger
from perdure.processes import may_be_signal

_RECENT_TRANSITIONS = 10

Connect = Callable[[], AbstractContextManager[Session]]


def report(commit: Commit, connect: Connect) -> None:
    """`connect` gives a session for reading the transitions that led up to a failure."""
    for id, error in commit.unreadable.items():
        logger.error("Instance %r cannot be processed", id, exc_info=error, extra={"instance_id": id})
    for instance in commit.instances.values():
        if commit.settings.telemetry:
            from perdure.engine import telemetry

            telemetry.count(instance.row.chart, instance.outcomes, instance.measures)
        for level, message, arguments, fault, context in instance.notices:
            if logger.isEnabledFor(level):
                extra = dict[str, Any](instance_id=instance.id, chart=instance.row.chart, state=instance.snapshot.state)
                if fault is not None:
                    extra.update(error=fault.error, traceback=fault.traceback)
                    extra.update(context=_redacted(instance), recent_transitions=_recent(instance, connect))
                # A handler sees the context variables of the sender whose event the record is about.
                (context or Context()).copy().run(logger.log, level, message, *arguments, extra=extra)


def _redacted(instance: LoadedInstance) -> Any:
    context = copy(instance.snapshot.context)
    try:
        return instance.settings.redact(context) if instance.settings.redact else context
    except BaseException as error:
        if may_be_signal(error):
            raise
        return f"<withheld, because redact raised {type(error).__name__}>"


def _recent(instance: LoadedInstance, connect: Connect) -> list[dict[str, Any]]:
    """Only the types of the events, since their payloads have not been through `redact`."""
    after = max(instance.version - _RECENT_TRANSITIONS, 0)
    try:
        with connect() as session:
            found = journal.entries(session, instance.id, after, instance.version - after)
            return [{"version": each.version, "event": each.event["type"], "state": each.state} for each, *_ in found]
    except Exception:
        return []
