"""Every private name that the simulation touches. The rest of it uses only what users can."""

import logging
import math
import threading
from contextlib import ExitStack, contextmanager
from random import uniform
from time import monotonic
from time import sleep as real_sleep
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from perdure.engine import runtime
from perdure.engine.admin import transfer
from perdure.engine.commit import batch, committer, group, recent, request_queue, starting, watchdog
from perdure.engine.instance import journal, leases, paged_queue, pages, snapshots, tasks, transitions
from perdure.engine.scheduling import planning
from perdure.engine.scheduling.permits import Permits
from perdure.engine.store import postgres
from perdure.engine.store.errors import UnavailableError, UnknownOutcomeError
from perdure.engine.store.schema import TABLES
from perdure.engine.store.sqlite import SqliteSession
from perdure.engine.worker import event_loop, jobs, poller, slots, worker


@contextmanager
def virtual_threads_and_time(clock, random):
    """No thread starts, and a wait only moves the clock."""

    def sleep(seconds):
        clock.advance(max(math.ceil(seconds * 1000), 1))

    def nothing():
        pass

    def here(virtual, real):
        """A thread that is left over from an earlier test must not move the clock or draw from the seed."""
        return lambda *arguments: (virtual if threading.get_ident() == own_thread else real)(*arguments)

    own_thread = threading.get_ident()
    time = SimpleNamespace(monotonic=here(lambda: clock.now() / 1000, monotonic), sleep=here(sleep, real_sleep))
    chance = SimpleNamespace(uniform=here(random.uniform, uniform))
    threads = SimpleNamespace(**vars(threading))
    threads.Condition = lambda lock: SimpleNamespace(wait=sleep, notify=nothing, notify_all=nothing)
    with ExitStack() as stack:
        for module in (batch, committer, group, jobs, pages, poller, recent, runtime, slots, watchdog, worker):
            stack.enter_context(patch.object(module, "time", time))
        stack.enter_context(patch.multiple(group, threading=threads, start_thread=lambda *arguments: True))
        stack.enter_context(patch.object(watchdog, "start_thread", lambda *arguments: True))
        # The clock is virtual, and whether a row is read must not depend on how fast this machine is.
        stack.enter_context(patch.object(postgres.PostgresSession, "estimate_now", lambda session: clock.now()))
        stack.enter_context(patch.object(request_queue, "random", chance))
        yield


@contextmanager
def small_bounds(random):
    """Short runs reach pages, checkpoints and the end of a commit's share only if those come sooner."""
    with ExitStack() as stack:
        for name, small, module in (
            ("PAGE_SIZE", 2, paged_queue),
            ("MAX_STEPS_A_COMMIT", 3, transitions),
            ("CHECKPOINT_INTERVAL", 7, journal),
            ("MAX_IN_ROW", 30, snapshots),
            ("MAX_WITH_TASK", 30, tasks),
        ):
            if random.random() < 0.5:
                stack.enter_context(patch.object(module, name, small))
        yield


@contextmanager
def logged_exceptions(listen):
    """The engine logs an unexpected exception and goes on, so that is where to look for one."""

    def sift(record):
        if record.exc_info and record.thread == own_thread:  # any other thread is left over from an earlier test
            listen(record.exc_info[1])

    logger, own_thread = logging.getLogger("perdure"), threading.get_ident()
    level = logger.level
    logger.setLevel(logging.ERROR)
    logger.addFilter(sift)
    try:
        yield
    finally:
        logger.removeFilter(sift)
        logger.setLevel(level)


class Process:
    """An engine whose threads are run by hand. `ready` has what its pool has yet to start."""

    def __init__(self, name, engine, owner, faults, loop=None):
        """It connects through the store of `owner`, and is a worker if it has a `loop`."""
        self.name, self.engine, self.ready, self.is_worker = name, engine, [], loop is not None
        self._committer = engine._runtime.committer
        self._committer.store = engine._runtime.store = _FaultyStore(owner._runtime.store, faults)
        if self.is_worker:
            self._worker = self._committer.worker = engine._create_worker(loop)
            self._worker.slots.threads = SimpleNamespace(
                submit=lambda *more: self.ready.extend(more) or True, await_starts=lambda seconds: None
            )
            self._worker.slots.loop.silence = lambda: 0  # the loop is run only between moves
            self._claims, self._take, self._worker.take = {}, self._worker.take, self._note_claims

    def _note_claims(self, commit):
        self._claims.update((claim.lease, commit.session.written[claim.instance]) for claim in commit.claims)
        self._take(commit)

    def claim_of_caller(self):
        """For the function that is running: the life in which its work was claimed, and the moment of that."""
        return self._claims[event_loop.current_job.get().claim.lease]

    def work(self):
        """Run the worker's loops until they would sleep."""
        while not self._worker.slots.is_stopping:
            self._worker.supervise()
            if self._worker.poller.make_round() is not None:
                return

    def stop(self):
        self._worker.stop(math.inf)

    @property
    def has_reports(self):
        return bool(self._committer.queue.requests)

    def report(self):
        """Commit what is posted, as the background thread would."""
        deadline, posted = committer.time.monotonic() + 0.01, self._committer.queue.requests[:]

        def is_over():
            return committer.time.monotonic() >= deadline or all(each.is_done for each in posted)

        while not is_over():
            self._committer._serve(is_over)


class PendingWrite(NamedTuple):
    """The `start` of a child, a child's `message`, or any other `write`, to the instance `root` or a child of it."""

    root: str
    kind: str
    # How often the root had been written when the writer read it.
    writes: int


class _FaultyStore:
    def __init__(self, store, faults):
        self.store, self.faults = store, faults
        # By id: the life that this process wrote last, and how often that had been written by then.
        self.remembered = {}

    def __getattr__(self, name):
        return getattr(self.store, name)

    def session(self, timeout=None):
        return _FaultySession(self.store.session(), self.faults, self.remembered)


class _FaultySession:
    def __init__(self, session, faults, remembered):
        self.session, self.faults, self.began, self.remembered = session, faults, faults.clock.now(), remembered
        # By id: the life that it read, and how often that had been written by then.
        self.read, self.writes_at_read = {}, {}
        # By id: the life that it wrote, and the moment of that.
        self.written = {}

    def __enter__(self):
        if isinstance(self.session, SqliteSession):
            self.session.query("PRAGMA synchronous = OFF")
        return self

    def __exit__(self, *details):
        self.session.__exit__(*details)

    def __getattr__(self, name):
        self.disturb(name)
        return getattr(self.session, name)

    def disturb(self, name, changes=()):
        if self.faults.is_unavailable():
            raise UnavailableError("a simulated outage")
        # On one thread, a process that waited for this session's locks would wait for ever.
        if name in ("seen", "unmet", "pages", "permits", "write", "remove") and not self.session.in_transaction():
            self.faults.let_others_in()
            self.faults.may_freeze([self._pending(each) for each in changes])

    def _note_read(self, rows):
        for row in rows:
            if row.id not in self.read:
                life = self.read[row.id] = self.faults.record.current[row.id]
                self.writes_at_read[row.id] = life.writes
        return rows

    def _pending(self, change):
        id, parent = change.row.id, change.row.parent
        # Only the key of an effect has a colon.
        is_message = any(table == "seen" and ":" in values[1] for table, values in change.added)
        kind = "start" if change.is_new and parent else "message" if is_message and not parent else "write"
        return PendingWrite(parent or id, kind, 0 if parent else self.writes_at_read.get(id, 0))

    def load(self, ids):
        self.disturb("load")
        loaded = self.session.load(ids)
        self._note_read(loaded.rows)
        return loaded

    def due(self, *arguments):
        self.disturb("due")
        return self._note_read(self.session.due(*arguments))

    def ready(self, *arguments):
        self.disturb("ready")
        return self._note_read(self.session.ready(*arguments))

    def unlocked(self, *arguments):
        self.disturb("unlocked")
        return self._note_read(self.session.unlocked(*arguments))

    def write(self, changes):
        for id in [each.row.id for each in changes if not each.is_new and each.row.id not in self.read]:
            self.read[id], self.writes_at_read[id] = self.remembered[id]
            self.faults.record.note("write without a read", id)
        self.disturb("write", changes)
        self.faults.before_write()
        lost, record = self.session.write(changes), self.faults.record
        for change in changes:
            id = change.row.id
            if id in lost:
                record.overtaken(id, self.read.get(id))
                continue
            record.committed(id, self.began, self.read.get(id))
            self.written[id] = (record.current[id], len(record.trace))
            self.remembered[id] = (record.current[id], record.current[id].writes)
            for key in (values for table, values in change.added if table == "seen"):
                record.stored(*key)
        self.faults.after_write()
        if self.faults.loses_reply():
            raise UnknownOutcomeError("a simulated loss of the reply, so the outcome is unknown")
        return lost

    def remove(self, rows):
        self.disturb("remove")
        self.faults.before_write()
        record = self.faults.record
        present = [row for row in rows if row.id in record.current]
        for row in present:
            record.read_past(record.current[row.id])
        count = self.session.remove(rows)
        left = {row.id for row in self.session.load_all([row.id for row in present])}
        for row in present:
            if row.id not in left:
                record.purged(row.id, row.execution)
        self.faults.after_write()
        return count


def _overwrite(change, tables):
    """Or a primary key would stand in for the check that was taken out."""
    change.removed += [(table, values[: TABLES[table][1]]) for table, values in change.added if table in tables]


def remove_version_check(monkeypatch):
    def write(session, changes, real=SqliteSession.write):
        stored = {row.id: row.revision for row in session.load_all([each.row.id for each in changes])}
        for change in changes:
            change.base = stored.get(change.row.id, 0)
            change.is_new = change.row.id not in stored
            _overwrite(change, TABLES)
        return real(session, changes)

    monkeypatch.setattr(SqliteSession, "write", write)


def remove_duplicate_check(monkeypatch):
    def write(session, changes, real=SqliteSession.write):
        for change in changes:
            _overwrite(change, ["seen"])
        return real(session, changes)

    monkeypatch.setattr(SqliteSession, "write", write)
    monkeypatch.setattr(SqliteSession, "seen", lambda session, keys: set())


def remove_lease_token(monkeypatch):
    def finish(instance, name, task_id, *report, real=leases.finish):
        current = (task.lease.name for task in leases.leased_tasks(instance) if task.id == task_id)
        real(instance, next(current, name), task_id, *report)

    monkeypatch.setattr(leases, "finish", finish)


def remove_second_look_at_limits(monkeypatch):
    monkeypatch.setattr(Permits, "_still_fits", lambda *arguments: True)


def remove_windows(monkeypatch):
    monkeypatch.setattr(jobs, "_SHORTEST_WINDOW", math.inf)


def remove_tenants(monkeypatch):
    monkeypatch.setattr(planning, "rank", lambda instance, real=planning.rank: real(instance)._replace(tenant=None))


def remove_priorities(monkeypatch):
    monkeypatch.setattr(planning, "rank", lambda instance, real=planning.rank: real(instance)._replace(priority=0))


def remove_first_revision_of_starts(monkeypatch):
    monkeypatch.setattr(batch, "revision_step", lambda: 1)
    monkeypatch.setattr(starting, "first_revision", lambda: 1)


def remove_first_revision_of_imports(monkeypatch):
    monkeypatch.setattr(batch, "revision_step", lambda: 1)
    monkeypatch.setattr(transfer, "first_revision", lambda: 1)


def remove_precondition_of_requests(monkeypatch):
    def apply(self, request, instance, real=batch.Commit._apply):
        # The start of a child stays guarded, so that only a message can show what is missing.
        if request.creation is None:
            self._unmet = set(self._unmet) - {request.precondition}
        return real(self, request, instance)

    monkeypatch.setattr(batch.Commit, "_apply", apply)


def remove_precondition_of_new_rows(monkeypatch):
    def write(session, changes, real=SqliteSession.write):
        for change in changes:
            change.precondition = None
        return real(session, changes)

    monkeypatch.setattr(SqliteSession, "write", write)
