"""Every wait has an end when PostgreSQL falls silent or a table is locked."""

import asyncio
import threading
from contextlib import ExitStack

import psycopg
import pytest

import perdure
from perdure.web import create_app
from tests.engine.charts import Gate, counter, job
from tests.engine.outages import SOON, add, begin, failing, listening, soon
from tests.postgres import pooler
from tests.proxy import Proxy
from tests.waiting import until, working
from tests.web.serving import serving

either_way = pytest.mark.parametrize("route", ["direct", "pooled"], indirect=True)


@pytest.fixture
def route(request, postgres, postgres_url):
    """The port and the URL of the database, or of a pooler before it."""
    with ExitStack() as stack:
        port = stack.enter_context(pooler(postgres)) if getattr(request, "param", "") == "pooled" else postgres.port
        yield port, postgres_url.replace(f":{postgres.port}/", f":{port}/")


@pytest.fixture
def proxy(route):
    with Proxy(route[0]) as proxy:
        yield proxy


@pytest.fixture
def url(route, proxy):
    return proxy.url(route[1])


@pytest.fixture
def engines(engines, proxy):
    yield engines
    proxy.resume()  # an engine that hangs must fail its test, not the closing of the fixtures


@pytest.fixture
def admin(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


def connected(engine):
    engine.start("counter", "c")
    return engine


def awaited(url, call):
    """A function that makes the call on an `AsyncEngine` which is connected by now."""
    engine = perdure.AsyncEngine(url, [counter()], store_timeout="1s")
    asyncio.run(engine.start("counter", "c"))

    async def main():
        async with engine:
            return await call(engine)

    return lambda: asyncio.run(main())


def calls_of_every_kind(url, engines):
    """Most have an engine of their own, and so meet the fault first. Three wait behind each other's commits."""
    reader, writer, shared = (connected(engines(counter(), store_timeout="1s")) for _ in range(3))

    def send_many():
        raise shared.send_many([("c", "ADD")] * 2000)[-1].error

    return {
        "get": lambda: reader.get("c"),
        "list": reader.list,
        "send": lambda: writer.send("c", "ADD"),
        "start": lambda: shared.start("counter", "d"),
        "enqueue": lambda: shared.enqueue("c", "ADD"),
        "send_many": send_many,
        "async get": awaited(url, lambda engine: engine.get("c")),
        "async send": awaited(url, lambda engine: engine.send("c", "ADD")),
    }


def slow_down_writes(admin, seconds):
    """The sequence `tries` counts them, with those that are rolled back."""
    admin.execute(f"""CREATE SEQUENCE tries; CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM nextval(''tries''), pg_sleep({seconds}); RETURN NEW; END';
        CREATE TRIGGER slow BEFORE UPDATE ON perdure.instances FOR EACH ROW EXECUTE FUNCTION dawdle()""")


def waiting_backends(admin):
    sql = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    return set(admin.execute(sql))


@either_way
def test_calls_and_a_worker_go_on_over_new_connections_when_theirs_fall_silent(url, engines, proxy):
    reader, writer = connected(engines(counter())), connected(engines(counter(), job(lambda: "ok")))

    async def main():
        async with perdure.AsyncEngine(url, [counter()]) as engine:
            await engine.get("c")
            proxy.silence()
            others = begin(reader.get, "c"), begin(writer.send, "c", add("plain"))
            await asyncio.gather(engine.send("c", add("async")), engine.get("c"))
            return others

    with working(engines(job(lambda: "ok"))):
        writer.start("job", "before"), writer.result("before", 30)
        read, sent = soon(asyncio.run, main())
        assert (read.result(SOON).id, sent.result(SOON).outcome) == ("c", "applied")
        writer.start("job", "after")
        assert writer.result("after", SOON) == "ok"
    assert sorted(reader.get("c").context["tags"]) == ["async", "plain"]


@either_way
def test_store_timeout_holds_when_the_server_answers_nobody(url, engines, proxy):
    calls, newcomer = calls_of_every_kind(url, engines), engines(counter(), store_timeout="1s")
    calls["a first call"] = newcomer.list
    proxy.silence(new_too=True)
    assert failing(calls) == calls.keys()
    proxy.resume()
    assert [(each.id, each.version) for each in engines().list()] == [("c", 1)]
    assert calls["send"]().version == 2


@either_way
def test_store_timeout_holds_under_a_table_lock_and_leaves_nobody_waiting_for_it(url, engines, postgres_url, admin):
    calls = calls_of_every_kind(url, engines)
    with psycopg.connect(postgres_url) as holder:
        holder.execute("LOCK TABLE perdure.instances")
        assert failing(calls) == calls.keys()
        until(lambda: not waiting_backends(admin), SOON)
    assert calls["send"]().version == 2


def test_store_timeout_holds_under_a_table_lock_in_the_callers_transaction(url, engines, postgres_url, admin):
    engine = connected(engines(counter(), store_timeout="1s"))

    def joined(method, *arguments):
        with psycopg.connect(postgres_url) as connection:
            method(*arguments, connection=connection)

    async def send(engine):
        async with await psycopg.AsyncConnection.connect(postgres_url) as connection:
            await engine.send("c", "ADD", connection=connection)

    calls = {
        "send": lambda: joined(engine.send, "c", "ADD"),
        "start": lambda: joined(engine.start, "counter", "d"),
        "async send": awaited(url, send),
    }
    with psycopg.connect(postgres_url) as holder:
        holder.execute("LOCK TABLE perdure.instances")
        assert (failing(calls), waiting_backends(admin)) == (calls.keys(), set())
    assert [(each.id, each.version) for each in engine.list()] == [("c", 1)]


def test_a_worker_piles_up_no_backends_behind_a_table_lock_and_goes_on_after_it(engines, postgres_url, admin):
    gate, given_up = Gate(), set()

    def has_given_up_often():
        given_up.update(waiting_backends(admin))
        return len(given_up) >= 6

    with working(engines(job(gate), store_timeout="1s")) as engine:
        engine.start("job", "j")
        until(lambda: gate.calls)
        with psycopg.connect(postgres_url) as holder:
            holder.execute("LOCK TABLE perdure.instances")
            gate.opened.set()
            until(has_given_up_often)
            until(lambda: len(waiting_backends(admin)) <= 2, SOON)
        assert (engine.result("j", SOON), len(gate.calls)) == (1, 1)


@pytest.mark.parametrize(
    ("route", "fault"),
    [("direct", "silent connections"), ("direct", "silent server"), ("pooled", "silent server"), ("direct", "lock")],
    indirect=["route"],
)
def test_stop_and_close_keep_to_their_grace(url, engines, proxy, postgres_url, fault):
    """One worker has a function that is still running, one a report to make, and one nothing to do."""
    running, ending = Gate(), Gate()
    busy, reporting, idle = engines(job(running, "a")), engines(job(ending, "b")), engines(counter())
    asynchronous = perdure.AsyncEngine(url, [job(running, "c")])
    ends = [*(begin(each.work) for each in (busy, reporting, idle)), begin(asyncio.run, asynchronous.work())]
    busy.start("a"), reporting.start("b"), asyncio.run(asynchronous.start("c"))
    until(lambda: len(running.calls) == 2 and ending.calls)

    async def stop_and_close():
        await asynchronous.stop("200ms")
        await asynchronous.close()

    with psycopg.connect(postgres_url) as holder:
        if fault == "lock":
            holder.execute("LOCK TABLE perdure.instances")
        else:
            proxy.silence(new_too=fault == "silent server")
        ending.opened.set()
        ends += [begin(busy.stop, "200ms"), begin(reporting.stop, 0), begin(idle.close)]
        ends.append(begin(asyncio.run, stop_and_close()))
        assert [each.result(SOON) for each in ends] == [None] * 8
        soon(busy.close), soon(reporting.close)
    running.opened.set()


@either_way
@pytest.mark.parametrize("fate", ["silent request", "silent reply"])
def test_a_write_that_meets_silence_applies_once_even_without_an_event_id(engines, proxy, fate):
    sender, queuer = connected(engines(counter())), engines(counter())
    queuer.start("counter", "q")
    proxy.trap("marked c", fate), proxy.trap("marked q", fate)
    sent, queued = begin(sender.send, "c", add("marked c")), begin(queuer.enqueue, "q", add("marked q"))
    assert (sent.result(SOON).version, queued.result(SOON).outcome, proxy.sprung) == (2, "waiting", 2)
    sender.close(), queuer.close()
    proxy.resume()
    until(lambda: not proxy.links)
    sender.work(until_idle=True)
    assert [sender.get(id).context["tags"] for id in "cq"] == [["marked c"], ["marked q"]]


@either_way
def test_a_statement_that_is_only_slow_is_not_cut_off(engines, admin):
    engine = connected(engines(counter()))
    slow_down_writes(admin, 2.5)
    assert soon(engine.send, "c", "ADD").version == 2
    assert admin.execute("SELECT last_value FROM tries").fetchone() == (1,)


def test_time_limits_of_attempts_hold_while_the_database_is_silent(engines, proxy):
    started, cancelled = [], []

    def plain(effect):
        started.append(effect)
        until(lambda: len(started) == 2)
        proxy.silence(new_too=True)
        cancelled.append(until(lambda: effect.cancelled))

    async def asynchronous(effect):
        started.append(effect)
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            cancelled.append(True)
            raise

    machines = job(plain, "plain"), job(asynchronous, "async")
    engine = engines(*machines, retry=perdure.Retry(max_retries=0, timeout="2s"))
    engine.start("plain", "p"), engine.start("async", "a")
    with working(engine):
        until(lambda: cancelled == [True, True], SOON)
        proxy.resume()
        assert ["Timeout" in engine.result(id, 30)["type"] for id in "pa"] == [True, True]


@pytest.mark.parametrize("fault", ["read-only", "silent"])
def test_readiness_reports_a_worker_that_cannot_commit_until_it_can(engines, proxy, postgres, admin, fault):
    gate, database = Gate(), admin.info.dbname

    def checks():
        response = client.get("/readyz")
        return response.status_code, response.json()["checks"]

    with working(engines(job(gate), lease="3s")) as engine, serving(create_app(engine)) as client:
        engine.start("job", "j")
        until(lambda: gate.calls and checks() == (200, {"database": True}))
        if fault == "silent":
            proxy.silence(new_too=True)
        else:
            postgres.execute(f"ALTER DATABASE {database} SET default_transaction_read_only = on")
            postgres.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{database}'")
        gate.opened.set()
        until(lambda: checks() == (503, {"database": fault != "silent", "worker": False}), SOON)
        proxy.resume()
        postgres.execute(f"ALTER DATABASE {database} RESET ALL")
        until(lambda: checks() == (200, {"database": True}), SOON)
        assert engine.result("j", SOON) >= 1


def test_a_slow_write_that_outlasts_close_ends_well_and_opens_no_connection(engines, proxy, admin):
    engine = connected(engines(counter()))
    slow_down_writes(admin, 1.5)
    sent = begin(engine.send, "c", "ADD")
    until(lambda: admin.execute("SELECT is_called FROM tries").fetchone()[0])
    soon(engine.close)
    accepted = proxy.accepted
    assert (sent.result(SOON).version, proxy.accepted) == (2, accepted)
    until(lambda: not proxy.links, SOON)


def test_a_connection_that_was_being_made_at_the_close_is_not_kept(postgres, postgres_url, proxy):
    with Proxy(postgres.port) as first:
        first.silence(new_too=True)
        address = postgres_url.replace(f":{postgres.port}/", f":{first.port},127.0.0.1:{proxy.port}/")
        engine = perdure.Engine(address, store_timeout="1s")
        assert failing({"list": engine.list}) == {"list"}
        engine.close()
        until(lambda: proxy.accepted and not proxy.links, SOON)


def test_store_timeout_holds_under_a_table_lock_for_a_read_in_the_callers_transaction(engines, postgres_url):
    engine = connected(engines(counter(), store_timeout="1s"))
    with psycopg.connect(postgres_url) as mine, psycopg.connect(postgres_url) as holder:
        holder.execute("LOCK TABLE perdure.instances")
        assert failing({"get": lambda: engine.get("c", connection=mine)}) == {"get"}


@pytest.mark.parametrize("fault", ["refused", "unanswered"])
def test_after_close_no_report_is_retried_and_no_connection_is_opened(engines, proxy, postgres, admin, fault):
    gate, before = Gate(), set(threading.enumerate())
    engine = engines(job(lambda effect: gate(effect) and "marked"))
    with working(engine, grace=0):
        listening(engine).start("job", "j")
        until(lambda: gate.calls)
        if fault == "refused":
            postgres.execute(f"ALTER DATABASE {admin.info.dbname} ALLOW_CONNECTIONS false")
        proxy.trap("marked", "before" if fault == "refused" else "silent request")
        gate.opened.set()
        until(lambda: proxy.sprung)
        if fault == "unanswered":
            proxy.silence(new_too=True)
    engine.close()
    postgres.execute(f"ALTER DATABASE {admin.info.dbname} ALLOW_CONNECTIONS true")
    for link in proxy.links.copy():
        link.cut()
    proxy.resume()
    # Whatever could still connect has a thread.
    until(lambda: not any(each.name.startswith("perdure") for each in set(threading.enumerate()) - before))
    assert admin.execute("SELECT status FROM perdure.state").fetchall() == [("active",)]
    until(lambda: not proxy.links, SOON)


def test_the_timeout_of_a_result_holds_while_the_server_is_silent(engines, proxy):
    engine = engines(counter(), store_timeout="1h")
    engine.start("counter", "c")
    proxy.silence(new_too=True)
    assert failing({"result": lambda: engine.result("c", 0.1)}) == {"result"}
    proxy.resume()
