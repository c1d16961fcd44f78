"""Every private name that the simulation touches. The rest of it uses only what users can."""

import logging
import math
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from perdure.engine import (
    agenda,
    commit,
    committer,
    dispatch,
    inbox,
    jobs,
    journal,
    pages,
    poller,
    request_queue,
    run,
    runtime,
    worker,
)
from perdure.engine.store.base import UnavailableError, UnknownOutcomeError
from perdure.engine.store.schema import TABLES
from perdure.engine.store.sqlite import SqliteSession


@contextmanager
def virtual_threads_and_time(clock, random):
    """No thread starts, and a wait only moves the clock."""

    def sleep(seconds):
        clock.advance(max(math.ceil(seconds * 1000), 1))

    def nothing():
        pass

    time = SimpleNamespace(monotonic=lambda: clock.now() / 1000, sleep=sleep)
    threads = SimpleNamespace(**vars(threading))
    threads.Condition = lambda lock: SimpleNamespace(wait=sleep, notify=nothing, notify_all=nothing)
    with ExitStack() as stack:
        for module in (commit, committer, jobs, pages, poller, runtime, worker):
            stack.enter_context(patch.object(module, "time", time))
        stack.enter_context(patch.multiple(committer, threading=threads, start_thread=lambda *arguments: True))
        stack.enter_context(patch.object(request_queue, "random", random))
        yield


@contextmanager
def small_bounds(random):
    """Short runs reach pages, checkpoints and the end of a commit's share only if those come sooner."""
    with ExitStack() as stack:
        for name, small, modules in (
            ("PAGE_SIZE", 2, [agenda]),
            ("MAX_STEPS_A_COMMIT", 3, [inbox]),
            ("CHECKPOINT_INTERVAL", 7, [run, journal]),
        ):
            for module in modules if random.random() < 0.5 else ():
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
        self._committer.store = _FaultyStore(owner._runtime.store, faults)
        if self.is_worker:
            self._worker = self._committer.worker = engine._runtime.hire(loop)
            self._worker.threads = SimpleNamespace(submit=lambda *more: self.ready.extend(more) or True)
            self._worker.loop.silence = lambda: 0  # the loop is run only between moves

    def work(self):
        """Run the worker's loops until they would sleep."""
        while not self._worker.is_stopping:
            self._worker.tend()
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


class _FaultyStore:
    def __init__(self, store, faults):
        self.store, self.faults = store, faults

    def __getattr__(self, name):
        return getattr(self.store, name)

    def session(self, timeout=None):
        return _FaultySession(self.store.session(), self.faults)


class _FaultySession:
    def __init__(self, session, faults):
        self.session, self.faults, self.began = session, faults, faults.clock.now()

    def __enter__(self):
        if isinstance(self.session, SqliteSession):
            self.session.query("PRAGMA synchronous = OFF")
        return self

    def __exit__(self, *details):
        self.session.__exit__(*details)

    def __getattr__(self, name):
        self.disturb(name)
        return getattr(self.session, name)

    def disturb(self, name):
        if self.faults.is_unavailable():
            raise UnavailableError("a simulated outage")
        # On one thread, a process that waited for this session's locks would wait for ever.
        if name in ("seen", "pages", "permits", "write") and not self.session.in_transaction():
            self.faults.let_others_in()

    def write(self, changes):
        self.disturb("write")
        self.faults.before_write()
        lost = self.session.write(changes)
        self.faults.after_write([each.row.id for each in changes if each.row.id not in lost], lost, self.began)
        if self.faults.loses_reply():
            raise UnknownOutcomeError("a simulated loss of the reply, so the outcome is unknown")
        return lost


def _overwrite(change, tables):
    """Or a primary key would stand in for the check that was taken out."""
    change.removed += [(table, values[: TABLES[table][1]]) for table, values in change.added if table in tables]


def remove_version_check(monkeypatch):
    def write(session, changes, real=SqliteSession.write):
        stored = {row.id: row.revision for row in session.load_all([each.row.id for each in changes])}
        for change in changes:
            change.row = change.row._replace(revision=stored.get(change.row.id, 0) + 1)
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
    def finish(run, lease, task_id, *report, real=dispatch.finish):
        tasks = (*run.agenda.line.front, *run.agenda.actors.values())
        real(run, next((task.lease for task in tasks if task.id == task_id and task.lease), lease), task_id, *report)

    monkeypatch.setattr(dispatch, "finish", finish)
