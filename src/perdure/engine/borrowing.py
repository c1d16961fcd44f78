"""An engine that lives inside a web framework: it is made at its first use, and runs on the framework's connections."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, cast

from perdure.core.machine import Machine
from perdure.core.snapshot import Status
from perdure.engine.admin import firing
from perdure.engine.engine import Engine
from perdure.engine.queries.selection import Selection
from perdure.engine.runtime import Runtime
from perdure.engine.store.borrowed import BorrowedStore
from perdure.engine.worker.event_loop import current_job
from perdure.engine.worker.inline import Caller, InlineCommitter, InlineWorker, OffLoop
from perdure.engine.worker.jobs import Job

AroundStep = Callable[[bool], AbstractContextManager[Any]]


def is_attempt_given_up() -> bool:
    """Whether the worker no longer wants the outcome of the function that calls this."""
    job = current_job.get()
    return isinstance(job, Job) and (job.is_over or (job.supervision.is_interrupted and not job.supervision.settles))


class _BorrowingRuntime(Runtime):
    store: BorrowedStore

    def on(self, connection: Any, writes: bool = True) -> Runtime:
        return super().on(self.store.connection() if connection is None else connection, writes)


class Borrower:
    """The machines and options of an engine, on the connections that `connection` gives to each thread."""

    def __init__(self, like: Engine, connection: Callable[[], Any], name: str, around_step: AroundStep) -> None:
        """`name` is what errors call the database."""
        own = like._runtime
        self._store = BorrowedStore(own.store, connection, name)
        settings = replace(own.settings, around_step=around_step)
        self._runtime = _BorrowingRuntime(self._store, own.catalog.given, settings)

    def upgrade(self) -> None:
        """Create the tables, or bring them up to date."""
        self._store.upgrade()

    def empty(self) -> None:
        """Delete all that the tables have."""
        self._store.empty()

    def ids_sql(self, chart: str | Machine, state: str | None, status: Status | None) -> str:
        """A subquery for the ids of the instances that `list` finds. Run it at once, since places come and go."""
        selection = Selection(self._runtime, chart=chart, state=state, status=status)
        return self._store.ids_in([each.place for each in self._runtime.read(selection.places)])

    def work_inline(self, caller: Caller, off_loop: OffLoop, around_step: AroundStep) -> None:
        """As `work(until_idle=True)`, but on this thread alone. Each function is called through `caller`."""
        settings = replace(self._runtime.settings, around_step=around_step)
        runtime = Runtime(self._store, self._runtime.catalog.given, settings, InlineCommitter)
        InlineWorker(cast(InlineCommitter, runtime.committer), caller, off_loop).run(partial(firing.fire, runtime))


class BorrowingEngine(Engine):
    """Each of its calls goes to the `Borrower` that `current` gives then."""

    def __init__(self, current: Callable[[], Borrower]) -> None:
        self._current = current

    @property
    def _runtime(self) -> Runtime:  # type: ignore[override]
        return self._current()._runtime
