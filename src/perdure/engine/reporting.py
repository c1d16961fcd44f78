"""Logging and counting what a commit did. Whatever goes wrong here, the commit has succeeded."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Any

from perdure.chart.data import copy
from perdure.engine import journal
from perdure.engine.commit import Commit
from perdure.engine.run import Run
from perdure.engine.store.base import Session
from perdure.logs import logger
from perdure.processes import may_be_signal

_RECENT_TRANSITIONS = 10

Connect = Callable[[], AbstractContextManager[Session]]


def report(commit: Commit, connect: Connect) -> None:
    """`connect` gives a session for reading the transitions that led up to a failure."""
    for id, error in commit.unreadable.items():
        logger.error("Instance %r cannot be processed", id, exc_info=error, extra={"instance_id": id})
    for run in commit.runs.values():
        if commit.settings.telemetry:
            from perdure.engine import telemetry

            telemetry.count(run.row.chart, (row[3] for table, row in run.added if table == "journal"), run.measures)
        for level, message, arguments, fault, context in run.reports:
            if logger.isEnabledFor(level):
                extra: dict[str, Any] = {"instance_id": run.id, "chart": run.row.chart, "state": run.snapshot.state}
                if fault is not None:
                    extra.update(fault, context=_redacted(run), recent_transitions=_recent(run, connect))
                # A handler sees the context variables of the sender whose event the record is about.
                (context or Context()).copy().run(logger.log, level, message, *arguments, extra=extra)


def _redacted(run: Run) -> Any:
    context = copy(run.snapshot.context)
    try:
        return run.settings.redact(context) if run.settings.redact else context
    except BaseException as error:
        if may_be_signal(error):
            raise
        return f"<withheld, because redact raised {type(error).__name__}>"


def _recent(run: Run, connect: Connect) -> list[dict[str, Any]]:
    """Only the types of the events, since their payloads have not been through `redact`."""
    after = max(run.version - _RECENT_TRANSITIONS, 0)
    try:
        with connect() as session:
            found = journal.entries(session, run.id, after, run.version - after)
            return [{"version": each.version, "event": each.event["type"], "state": each.state} for each, _ in found]
    except Exception:
        return []
