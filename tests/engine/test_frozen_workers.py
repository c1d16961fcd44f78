"""A worker that is stopped while it holds locks delays nothing else by more than a few seconds."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

import perdure
from tests.engine.charts import counter, job
from tests.engine.outages import SOON, begin, soon
from tests.proxy import Proxy
from tests.waiting import until, working

LOCKS = """SELECT locktype FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE application_name = 'frozen' AND state = 'idle in transaction' AND datname = current_database()"""


@pytest.fixture
def url(postgres_url):
    return postgres_url


def engine_on(url):
    timer = {"id": "timer", "initial": "a", "states": {"a": {"after": {"50": "b"}}, "b": {"type": "final"}}}
    return perdure.Engine(url, [job(lambda: "ok"), counter(), perdure.load(timer)], limits={"work": 1})


def work_until_frozen(url, step):
    """The process stops itself after a step of a commit, since a signal from outside would seldom come just then."""
    from perdure.engine.store.postgres import PostgresSession

    take_step = getattr(PostgresSession, step)

    def take_step_and_freeze(*arguments):
        setattr(PostgresSession, step, take_step)
        outcome = take_step(*arguments)
        os.kill(os.getpid(), signal.SIGSTOP)
        return outcome

    setattr(PostgresSession, step, take_step_and_freeze)
    engine_on(f"{url}?application_name=frozen").work(until_idle=True)


@pytest.mark.parametrize(("step", "lock"), [("ready", "transactionid"), ("try_lock_name", "advisory")])
def test_a_frozen_worker_delays_no_instance_schedule_or_limit(url, step, lock):
    command = [sys.executable, "-m", "tests.engine.test_frozen_workers", url, step]
    with engine_on(url) as engine, psycopg.connect(url, autocommit=True) as admin:
        engine.start("job", "held"), engine.start("counter", "c")
        # The lock is seen only for two seconds, so the process is watched from its start.
        with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as frozen:
            try:
                until(lambda: (lock,) in admin.execute(LOCKS).fetchall(), 60)
                assert os.WIFSTOPPED(os.waitpid(frozen.pid, os.WUNTRACED)[1])
                with working(engine):
                    soon(engine.start, "job", "limited"), soon(engine.start, "timer", "t")
                    soon(engine.send, "c", "ADD"), soon(engine.send_later, "c", "CLOSE", after="50ms")
                    soon(engine.send, "held", "PING")
                    assert [engine.result(id, SOON) for id in ("t", "c", "limited", "held")] == [None, 1, "ok", "ok"]
                before = engine.history("held")
                frozen.send_signal(signal.SIGCONT)
                assert (frozen.wait(30), engine.history("held")) == (0, before)
            finally:
                frozen.kill()


def test_a_connection_that_falls_silent_in_the_middle_of_a_statement_loses_its_locks(url, postgres):
    """Once the server has parsed a statement, it no longer counts the wait for the rest as idle."""
    with Proxy(postgres.port) as proxy, engine_on(url) as engine, engine_on(proxy.url(url)) as silent:
        engine.start("counter", "c")

        def lock_and_fall_silent():
            with silent._runtime.store.session(timeout=60) as session:
                session.lock(["c"])
                proxy.trap("marker", "half a request")
                session.query("SELECT ?::text", ("marker" * 500,))

        holder = begin(lock_and_fall_silent)
        until(lambda: proxy.sprung)
        assert soon(engine.send, "c", "ADD").outcome == "applied"
        proxy.resume()
        assert isinstance(holder.exception(SOON), perdure.StoreError)


if __name__ == "__main__":
    work_until_frozen(*sys.argv[1:])
