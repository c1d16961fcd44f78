"""With its default settings the engine finds the writable server within seconds, and loses nothing on the way."""

import threading
from contextlib import contextmanager
from itertools import count

import psycopg
import pytest

import perdure
from tests.engine.charts import Gate, counter, job
from tests.engine.outages import SOON, add, begin, listening, soon
from tests.postgres import Cluster, url_of
from tests.proxy import Proxy
from tests.waiting import until, working

pytestmark = pytest.mark.xdist_group("failover")


@pytest.fixture(scope="module")
def servers():
    with Cluster("fsync=off") as cluster:
        yield cluster


@pytest.fixture
def cluster(servers):
    if servers.standby.process.poll() is not None:
        servers.renew_standby()
    servers.primary.execute("DROP SCHEMA IF EXISTS perdure CASCADE")
    return servers


@contextmanager
def undisturbed_by_the_block(url):
    """A sender sends throughout, without event ids, and a worker has a function running when the block begins."""
    gate, acknowledged, recorded, is_over = Gate(), [], set(), threading.Event()
    machines = counter(["record"], record=lambda event: recorded.add(event["tag"])), job(gate)

    def keep_sending():
        for number in count():
            if is_over.wait(0.01):
                return
            sender.send("c", add(number), start="counter")
            acknowledged.append(number)

    def await_progress():
        goal = len(acknowledged) + 3
        until(lambda: goal in recorded or (sending.done() and sending.result()), SOON)

    with perdure.Engine(url, machines) as sender, perdure.Engine(url, machines) as worker, working(worker):
        sender.start("job", "j")
        sending = begin(keep_sending)
        try:
            until(lambda: gate.calls and listening(worker))
            await_progress()
            yield sender
            gate.opened.set()
            await_progress()
        finally:
            is_over.set()
        sending.result(SOON)
        assert (sender.result("j", SOON), len(gate.calls)) == (1, 1)
        until(lambda: recorded == set(acknowledged), SOON)
        assert sender.get("c").context["tags"] == acknowledged
        await_notification(sender, worker)


def await_notification(sender, engine):
    """Polls would find the work too, but only a notification names the instance."""
    worker, named = engine._runtime.worker, set()
    post = worker.committer.post
    worker.committer.post = lambda requests, **how: (named.update(r.instance for r in requests), post(requests, **how))
    probes = count()

    def is_notified():
        id = f"probe {next(probes)}"
        sender.start("counter", id)
        sender.enqueue(id, "CLOSE")
        sender.result(id, SOON)
        return id in named

    until(is_notified, SOON)


@pytest.mark.parametrize("fate", ["killed", "frozen", "silenced"])
def test_work_goes_on_after_a_failover(cluster, fate):
    old = cluster.primary
    try:
        with Proxy(old.port) as proxy:
            url = url_of(proxy if fate == "silenced" else old, cluster.standby)
            with undisturbed_by_the_block(url):
                {"killed": old.crash, "frozen": old.freeze, "silenced": lambda: proxy.silence(new_too=True)}[fate]()
                cluster.promote()
    finally:
        old.crash()


def test_a_standby_is_read_while_it_is_alone_and_written_once_it_is_promoted(cluster):
    with undisturbed_by_the_block(url_of(cluster.standby, cluster.primary)) as sender:
        cluster.primary.crash()
        assert soon(sender.get, "j").state == "working"
        with perdure.Engine(cluster.standby.url(), [counter()], store_timeout="200ms") as reader:
            assert {each.id for each in reader.list()} == {"c", "j"}
            assert reader.history("c")[1].event == add(0)
            with pytest.raises(perdure.StoreError, match="read-only"):
                reader.send("c", add("refused"))
        cluster.promote()


def test_reads_return_to_the_primary_after_it_has_refused_one_connection(cluster):
    """A standby may lag, so its connection must not stay in use beside one to the primary."""

    def is_on_standby(session):
        return session.query("SELECT pg_is_in_recovery()")[0][0]

    with (
        Proxy(cluster.primary.port) as proxy,
        perdure.Engine(url_of(proxy, cluster.standby) + "?sslmode=disable") as engine,
    ):
        with engine._runtime.store.session() as first, engine._runtime.store.session() as second:
            first.freeze()
            proxy.trap("perdure", "before")
            second.freeze()
            assert (is_on_standby(first), is_on_standby(second)) == (False, True)
            first.commit()
        until(lambda: not engine._runtime.read(is_on_standby), SOON)


def test_work_goes_on_after_a_read_only_spell(postgres, postgres_url, caplog):
    database = postgres_url.rpartition("/")[2]
    with undisturbed_by_the_block(postgres_url) as sender:
        postgres.execute(f"ALTER DATABASE {database} SET default_transaction_read_only = on")
        postgres.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{database}'")
        until(lambda: "read-only" in caplog.text)
        assert soon(sender.get, "j").state == "working"
        postgres.execute(f"ALTER DATABASE {database} RESET ALL")


def test_the_callers_connection_to_a_promoted_standby_is_taken(cluster):
    with perdure.Engine(cluster.url(), [counter()]) as engine:
        with psycopg.connect(cluster.primary.url()) as connection:
            engine.start("counter", "c", connection=connection)
        cluster.primary.crash()
        cluster.promote()
        with psycopg.connect(cluster.primary.url()) as connection:
            engine.send("c", "ADD", connection=connection)
        assert engine.get("c").version == 2
