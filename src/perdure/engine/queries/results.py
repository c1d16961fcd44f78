"""Waiting for an instance's output. The caller does the sleeping, so that plain and async code share the rest."""

import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from perdure.chart.durations import Duration, patience
from perdure.core.calling import as_failure
from perdure.engine.commit.group import SHORTEST_WAIT
from perdure.engine.instance import views
from perdure.engine.instance.snapshots import consistently, row_of
from perdure.engine.runtime import Runtime
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row
from perdure.errors import InstanceCancelledError, ResultTimeoutError

UNSETTLED = object()


def pauses(id: str, timeout: Duration | None) -> Iterator[tuple[float, float]]:
    """Until the time is up: the seconds to wait before a look at an instance, and those that the look may take."""
    seconds, pause = patience(timeout), 0.0005
    deadline = time.monotonic() + seconds
    # With no time to wait for the instance, it is an ordinary read.
    yield 0, max(seconds, SHORTEST_WAIT) if seconds else math.inf
    while (left := deadline - time.monotonic()) > 0:
        pause = min(pause * 1.3, 0.1)
        yield min(pause, left), max(left, SHORTEST_WAIT)
    raise ResultTimeoutError(f"instance {id!r} has not finished")


def look(runtime: Runtime, id: str, seconds: float) -> Any:
    """The output, or `UNSETTLED`. An instance that failed or was cancelled raises."""

    def outcome(session: Session, row: Row) -> Any:
        if not views.is_settled(row):
            return UNSETTLED
        snapshot = views.snapshot_of(session, runtime.catalog, row)
        if snapshot.status == "stopped":
            raise InstanceCancelledError(f"instance {id!r} was cancelled")
        if snapshot.error is not None:
            raise as_failure(snapshot.error)
        return snapshot.output

    return runtime.committer.read(
        lambda session: consistently(session, row_of(session, id), partial(outcome, session)), seconds
    )
