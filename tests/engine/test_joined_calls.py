"""Every call that writes joins the caller's transaction, and a new call cannot be left out."""

import asyncio
import inspect
import io
import threading
from contextlib import closing, suppress

import psycopg
import pytest

import perdure
from tests.engine.charts import Flaky, counter, job
from tests.engine.test_transactions import driver, is_sqlite, with_async

WITHOUT_CONNECTION = {"reencrypt", "stream", "close", "export_to", "result", "stop", "work"}


def versioned(version, id="versioned"):
    return perdure.load({"id": id, "version": version, "initial": "open", "states": {"open": {}}})


def exported(engine):
    engine.export_to(text := io.StringIO())
    return text.getvalue().splitlines()


def export_of(machine, *ids):
    with perdure.Engine("sqlite://", [machine]) as other:
        for id in ids:
            other.start(machine, id)
        return exported(other)


def contents(engine):
    """Definitions are left out, since on PostgreSQL they are stored apart from the caller's transaction."""
    return [line for line in exported(engine)[:-1] if '"table":"definitions"' not in line]


def broken_guard():
    raise RuntimeError("broken")


def prepare(engines, clock, url):
    """Returns an engine, and for each call that writes, arguments with which it has something to change."""
    machines = counter(guard=lambda event: event.get("tag") != "bad" or broken_guard()), job(Flaky(), handled=False)
    first = engines(*machines, versioned("1"), clock=clock)
    first.start("versioned", "old")
    for id in ("failed-1", "failed-2", "many-failed"):
        first.start("job", id)
    for id in ("open", "paused", "cancelled", "many-open", "done", "damaged", "lettered"):
        first.send(id, "ADD", start="counter")
    first.send("done", "CLOSE")
    for _ in range(3):
        first.enqueue("lettered", {"type": "ADD", "tag": "bad"})
    first.work(until_idle=True)
    first.pause("paused")
    first.send_later("open", "ADD", after="1d", name="unwanted")
    with closing(driver(url)) as connection, connection:
        table = "perdure_instances" if is_sqlite(url) else "perdure.instances"
        connection.execute(f"UPDATE {table} SET context = '{{}}' WHERE id = 'damaged'")
    letters = [each.id for each in first.dead_letters()]
    clock.advance("1h")
    return (*machines, versioned("2")), [
        ("start", ("versioned", "new"), {}),
        ("send", ("open", "ADD"), {}),
        ("send_many", ([("open", "ADD")],), {}),
        ("edit", ("open", {"n": 7}), {"reason": "a test"}),
        ("rollback", ("open", 1), {}),
        ("enqueue", ("open", "ADD"), {}),
        ("pause", ("open",), {}),
        ("resume", ("paused",), {}),
        ("cancel", ("cancelled",), {}),
        ("retry", ("failed-1",), {}),
        ("skip", ("failed-2",), {}),
        ("retry_many", (), {"id_prefix": "many-"}),
        ("cancel_many", (), {"id_prefix": "many-"}),
        ("migrate", ("versioned",), {}),
        ("rebuild", ("damaged",), {}),
        ("purge", ("1m",), {}),
        ("fork", ("open",), {"id": "forked"}),
        ("trim", ("open",), {"keep": 1}),
        ("erase", ("forked",), {}),
        ("import_from", (export_of(versioned("1", "foreign"), "imported"),), {}),
        ("retry_dead_letter", (letters[0],), {}),
        ("retry_dead_letter", (letters[1], perdure.Message("lettered", "ADD")), {}),
        ("skip_dead_letter", (letters[2],), {}),
        ("send_later", ("open", "ADD"), {"after": "1h"}),
        ("schedule", ("daily", "@daily"), {"start": "counter"}),
        ("unschedule", ("unwanted",), {}),
    ]


# What each read says of the instance `c` and the schedule `s`.
READS = {
    "audit": lambda engine, **on: engine.audit(**on) == [],
    "can": lambda engine, **on: bool(engine.can("c", "ADD", **on)),
    "dead_letters": lambda engine, **on: engine.dead_letters(**on) == [],
    "get": lambda engine, **on: engine.get("c", **on).version == 2,
    "history": lambda engine, **on: len(engine.history("c", **on)) == 2,
    "limits": lambda engine, **on: engine.limits(**on) == [],
    "workers": lambda engine, **on: engine.workers(**on) == [],
    "traffic": lambda engine, **on: [each.count for each in engine.traffic("counter", **on).moves] == [1],
    "schedules": lambda engine, **on: [each.name for each in engine.schedules(**on)] == ["s"],
    "snapshot_at": lambda engine, **on: engine.snapshot_at("c", 2, **on).context["n"] == 1,
    "verify": lambda engine, **on: engine.verify(**on).passed == 1,
    "list": lambda engine, **on: [each.id for each in engine.list(**on)] == ["c"],
    "count": lambda engine, **on: engine.count(**on) == 1,
}


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_no_public_call_is_left_out(url, engines, clock):
    writes = {name for name, _, _ in prepare(engines, clock, url)[1]}
    for kind in (perdure.Engine, perdure.AsyncEngine):
        calls = {name for name in dir(kind) if not name.startswith("_")} - WITHOUT_CONNECTION
        assert calls == writes | READS.keys()
        assert [name for name in calls if "connection" not in inspect.signature(getattr(kind, name)).parameters] == []


def test_each_write_is_rolled_back_or_committed_with_the_callers_transaction(url, engines, clock):
    machines, writes = prepare(engines, clock, url)
    engine = engines(*machines, clock=clock)
    with closing(driver(url)) as connection:
        for name, args, options in writes:
            before = contents(engine)
            getattr(engine, name)(*args, **options, connection=connection)
            assert contents(engine) == before, name
            connection.rollback()
            assert contents(engine) == before, name
            getattr(engine, name)(*args, **options, connection=connection)
            connection.commit()
            assert contents(engine) != before, name
    assert engines().verify().problems == {}


def test_each_async_write_is_rolled_back_or_committed_too(url, engines, clock):
    machines, writes = prepare(engines, clock, url)
    reader = engines()

    async def main():
        async with perdure.AsyncEngine(url, machines, clock=clock) as engine, with_async(url, "session") as (mine, _):
            for name, args, options in writes:
                before = contents(reader)
                for end in ("rollback", "commit"):
                    await getattr(engine, name)(*args, **options, connection=mine)
                    await getattr(mine, end)()
                    assert (contents(reader) == before) == (end == "rollback"), name

    asyncio.run(main())
    assert reader.verify().problems == {}


def test_all_writes_fit_in_one_transaction_and_leave_no_trace_in_the_engine(url, engines, clock):
    machines, writes = prepare(engines, clock, url)
    engine = engines(*machines, clock=clock, store_timeout="5s")
    before = contents(engine)
    with closing(driver(url)) as connection:
        for name, args, options in writes:
            getattr(engine, name)(*args, **options, connection=connection)
        connection.rollback()
    assert contents(engine) == before
    for name, args, options in writes:
        getattr(engine, name)(*args, **options)
    # Another engine has only the database to go by, so it would miss a definition that this one took for stored.
    assert (engines().verify().problems, engines().get("old").definition) == ({}, versioned("2").hash)


def test_each_write_is_whole_on_a_connection_that_commits_by_itself(url, engines, clock):
    machines, writes = prepare(engines, clock, url)
    engine = engines(*machines, clock=clock)
    with closing(driver(url, isolation_level=None) if is_sqlite(url) else psycopg.connect(url, autocommit=True)) as it:
        for name, args, options in writes:
            before = contents(engine)
            getattr(engine, name)(*args, **options, connection=it)
            assert contents(engine) != before, name
        before = contents(engine)
        with pytest.raises(perdure.DataError, match="cut short"):
            engine.import_from(export_of(counter(), "cut")[:-1], connection=it)
        it.commit()
        assert contents(engine) == before


def test_reads_see_what_the_transaction_has_done(url, engines):
    engine = engines(counter())
    with closing(driver(url)) as connection:
        engine.send("c", "ADD", start="counter", connection=connection)
        engine.send_later("c", "ADD", after="1h", name="s", connection=connection)
        assert [name for name, read in READS.items() if not read(engine, connection=connection)] == []
        assert (engine.list(), engine.schedules()) == ([], [])


def test_a_failed_import_undoes_only_itself(url, engines):
    engine = engines(counter())
    with closing(driver(url)) as connection:
        engine.start("counter", "mine", connection=connection)
        for lines in (export_of(counter(), "cut")[:-1], export_of(counter(), "free", "mine")):
            with pytest.raises(perdure.DataError, match="nothing was imported"):
                engine.import_from(lines, connection=connection)
        connection.commit()
    assert [each.id for each in engine.list()] == ["mine"]


def test_a_chart_whose_import_is_not_committed_can_be_started(url, engines):
    engine = engines(counter(), store_timeout="5s")
    with closing(driver(url)) as connection:
        engine.import_from(export_of(counter(), "imported"), connection=connection)
        assert engine.start("counter", "c", connection=connection).created
        connection.rollback()
    assert engine.start("counter", "c").created
    assert engines().get("c").state == "open"


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_call_that_reads_first_waits_for_the_files_lock(url, engines):
    engine = engines(counter())
    engine.start("counter", "c")
    with closing(driver(url, check_same_thread=False)) as other, closing(driver(url, timeout=30)) as connection:
        other.execute("BEGIN IMMEDIATE")
        connection.execute("BEGIN")
        release = threading.Timer(0.2, other.rollback)
        connection.set_trace_callback(lambda sql: sql.startswith("DELETE") and not release.ident and release.start())
        assert engine.cancel_many(chart="counter", connection=connection).passed == 1
        release.join()


def test_a_definition_is_remembered_only_once_it_is_committed(url, engines):
    engine, old = engines(versioned("2")), versioned("1")
    with closing(driver(url)) as connection:
        for end, starts_on in ((connection.rollback, versioned("2")), (connection.commit, old)):
            engine.import_from(export_of(old, "imported"), connection=connection)
            assert engine.get("imported", connection=connection).definition == old.hash
            end()
            with suppress(perdure.InstanceNotFoundError):
                engine.get("imported", connection=connection)
            # An engine starts an earlier version only if it has met that version in the database.
            assert engine.start(old).definition == starts_on.hash
