import asyncio
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import perdure
from tests.engine.charts import Gate, counter, expr, job
from tests.engine.outages import listening
from tests.postgres import Postgres, pooler
from tests.proxy import Proxy
from tests.servers import free_port
from tests.waiting import until, working


@pytest.fixture
def url(postgres_url):
    return postgres_url


def test_schemas_keep_engines_apart(engines):
    first, second = engines(counter(), schema="Tenant-1"), engines(counter(), schema="public")
    first.send("c", "ADD", start="counter")
    assert (second.start("counter", "c").created, first.get("c").version) == (True, 2)
    with pytest.raises(perdure.UsageError, match="schema"):
        engines(schema='x"; DROP')


def test_a_refusal_is_raised_at_once_and_shows_no_password(url):
    secret = url.replace("postgres@", "postgres:hunter2@")
    unencoded = [(secret.replace("@", f"{text}@"), "cannot be read") for text in ("%zz", "/x", "@hunter2", "/x?a=b")]
    for address, reason in ((secret + "x", "does not exist"), *unencoded):
        with pytest.raises(perdure.PerdureError, match=reason) as refusal:
            perdure.Engine(address, store_timeout="1h").list()
        assert "hunter2" not in str(refusal.value)


def test_an_unreachable_database_is_an_error_after_the_timeout():
    engine = perdure.Engine(f"postgresql://127.0.0.1:{free_port()}/x", [counter()], store_timeout="50ms")
    for call in (engine.list, lambda: engine.start("counter")):
        with pytest.raises(perdure.StoreError, match="refused"):
            call()


def test_a_notification_wakes_a_worker_for_effects_and_for_timers(engines):
    soon = perdure.load({"id": "m", "initial": "a", "states": {"a": {"after": {"50": "b"}}, "b": {"type": "final"}}})
    sender = engines(job(lambda: "ok"), soon)
    with working(engines(job(lambda: "ok"), soon, poll_interval="1m")) as worker:
        listening(worker)
        for number in range(3):
            sender.start("job", number), sender.result(number, 20)
            sender.start("m", f"m{number}"), sender.result(f"m{number}", 20)
    assert len(sender.list(status="done")) == 6


def test_after_a_restart_work_goes_on_and_notifications_come_again():
    gate = Gate()
    with Postgres() as server, ThreadPoolExecutor(1) as pool:
        sender = perdure.Engine(server.url(), [job(gate)])
        with sender, perdure.Engine(server.url(), [job(gate)], poll_interval="1m") as worker, working(worker):
            listening(worker)
            sender.start("job", "before")
            until(lambda: gate.calls)
            server.crash()
            gate.opened.set()
            during = pool.submit(sender.start, "job", "during")
            until(lambda: sender._runtime.committer.outages and worker._runtime.committer.outages)
            server.start()
            assert (during.result().created, sender.result("before", 20), sender.result("during", 20)) == (True, 1, 1)
            listening(worker)
            sender.start("job", "after")
            assert (sender.result("after", 20), len(gate.calls)) == (1, 3)


@pytest.mark.parametrize("is_new", [False, True])
def test_an_instance_locked_by_a_transaction_stalls_no_other(url, engines, is_new):
    engine = engines(counter())
    if not is_new:
        engine.start("counter", "locked")
    with working(engine), psycopg.connect(url) as connection, ThreadPoolExecutor(1) as pool:
        engine.send("locked", {"type": "ADD", "tag": "first"}, start="counter", connection=connection)
        batch = [perdure.Message(id, {"type": "ADD", "tag": "second"}, start="counter") for id in ("a", "locked", "b")]
        waiting = pool.submit(engine.send_many, batch)
        until(lambda: len(engine.list()) == 2 + (not is_new))
        assert engine.send("a", "ADD").version == 3 and not waiting.done()
        connection.commit()
        assert waiting.result()[1].snapshot.context["tags"] == ["first", "second"]


def test_a_cancelled_async_call_writes_nothing_later(url, engines):
    engine = engines(counter())
    engine.start("counter", "c")

    async def main(holder):
        async with perdure.AsyncEngine(url, [counter()]) as other, await psycopg.AsyncConnection.connect(url) as mine:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(other.send("c", "ADD", connection=mine), 0.3)
            await mine.rollback()
            holder.commit()
            assert (await other.send("c", "ADD", connection=mine)).version == 3

    with psycopg.connect(url) as holder:
        engine.send("c", "ADD", connection=holder)
        asyncio.run(main(holder))


@pytest.mark.parametrize("fate", ["before", "after", "delayed"])
def test_a_commit_whose_reply_is_lost_is_applied_once_even_without_an_event_id(url, postgres, fate):
    with Proxy(postgres.port) as proxy, perdure.Engine(proxy.url(url), [counter()]) as engine:
        engine.start("counter", "c")
        for number, call in enumerate([engine.send] * 3 + [engine.enqueue] * 3):
            proxy.trap(f"marked {number}", fate)
            call("c", {"type": "ADD", "tag": f"marked {number}"})
        engine.close()
        proxy.resume()
        until(lambda: not proxy.links)
        engine.work(until_idle=True)
        assert (proxy.sprung, engine.get("c").context["tags"]) == (6, [f"marked {number}" for number in range(6)])


def test_it_works_behind_a_transaction_mode_pooler(url, postgres):
    machine = job(job(lambda input: input * 2, "kid"), each="input", input=expr("item"))
    with pooler(postgres) as port:
        address = url.replace(str(postgres.port), str(port))
        sender, *workers = [perdure.Engine(address, [machine], limits={"work": 3}) for _ in range(3)]
        with sender, workers[0], workers[1], working(workers[0]), working(workers[1]):
            for number in range(15):
                sender.start("job", number, [number, 1])
            assert [sender.result(number, 60) for number in range(15)] == [[number * 2, 2] for number in range(15)]
        with psycopg.connect(address) as connection:
            assert connection.execute("SHOW enable_seqscan").fetchone() == ("on",)


def test_a_nul_in_one_context_does_not_break_queries_on_the_view(url, engines):
    engines(counter()).send("c", {"type": "ADD", "tag": "a\0 \\u0000 \\\0"}, start="counter")
    with psycopg.connect(url) as connection:
        found = connection.execute("SELECT data->'tags'->>0 FROM perdure.state WHERE data->>'n' = '1'").fetchall()
    assert found == [("a\ufffd \\u0000 \\\ufffd",)]


def test_the_view_has_the_context_as_jsonb_whatever_is_in_it(url, engines):
    engine = engines(counter())
    tags = {"plain": "\u00e9 \U0001f600 \\ud800 \x01\x02", "nul": "a\0 \\u0000 \\\0", "large": "x" * 100_000 + "\0"}
    for id, tag in {**tags, "lone": "LONE"}.items():
        engine.send(id, {"type": "ADD", "tag": tag}, start="counter")
    with psycopg.connect(url) as connection:
        # The engine refuses a lone surrogate, but an export that was edited can bring one in.
        lone = r"\ud800 \uDC00 \ud800\uD83D\ude00\udc00 \ud800\\udc00"
        connection.execute("UPDATE perdure.instances SET context = replace(context, 'LONE', %s)", (lone,))
        query = """SELECT id, context->'tags'->>0, data->'tags'->>0 FROM perdure.state WHERE context @> '{"n": 1}'"""
        found = {id: texts for id, *texts in connection.execute(query)}
    tags["lone"] = "\0 \0 \0\U0001f600\0 \0\\udc00"
    assert found == {id: [tag.replace("\0", "\ufffd")] * 2 for id, tag in tags.items()}


def test_a_connection_in_a_pipeline_is_refused(url, engines):
    with psycopg.connect(url) as connection, connection.pipeline(), pytest.raises(perdure.UsageError, match="pipeline"):
        engines(counter()).start("counter", connection=connection)


def test_a_notification_that_comes_after_the_close_opens_no_connection(engines):
    with working(engines(counter())) as engine:
        worker = until(lambda: engine._runtime.worker)
    engine.close()
    worker.noticed_at = 0
    worker.notice(0, "c")
    assert (engine._runtime.committer.flush(10), engine._runtime.store.pools.get().count) == (True, 0)
