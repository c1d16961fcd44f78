"""A write belongs to one life of an instance, however long its writer is paused."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

import perdure
from tests.engine.charts import counter, expr, job
from tests.waiting import until

PAST_THE_LEASE = "31s"
CHILD = "p:work:1"


class PausedCall:
    """Stops a call of an engine between a read and the write that follows it."""

    def __init__(self, is_awaited):
        self.is_awaited, self.gate, self.future = is_awaited, None, None

    def write(self, real, changes):
        if self.is_awaited and any(map(self.is_awaited, changes)):
            self.is_awaited, self.gate = None, (gate := threading.Event())
            assert gate.wait(60), "the write was not let through"
        return real(changes)

    def resume(self, until_write=None):
        gate, self.gate, self.is_awaited = self.gate, None, until_write
        if gate:
            gate.set()
        if until_write:
            until(lambda: self.gate)


@contextmanager
def paused(engine, call, before_write):
    """The call is paused for the length of the block, and has ended after it."""
    pause, store = PausedCall(before_write), engine._runtime.store
    open_session = store.session

    def session(*arguments, **options):
        opened = open_session(*arguments, **options)
        opened.write = partial(pause.write, opened.write)
        return opened

    store.session = session
    with ThreadPoolExecutor(1) as pool:
        pause.future = pool.submit(call)
        try:
            until(lambda: pause.gate)
            yield pause
            pause.resume()
            pause.future.result(30)
        finally:
            pause.resume()
            engine.stop(0)


def paused_worker(engine, before_write):
    return paused(engine, partial(engine.work, until_idle=True), before_write)


def to(id):
    return lambda change: change.row.id == id


def add(tag):
    return {"type": "ADD", "tag": tag}


def purge(engine, id):
    engine.cancel(id)
    engine.work(until_idle=True)
    assert engine.purge(0, chart=engine.get(id).chart) >= 1


def reuse(engine, id):
    chart = engine.get(id).chart
    purge(engine, id)
    assert engine.start(chart, id, {"owner": "bob"}).created


def exported(engine):
    engine.export_to(file := io.StringIO())
    return file.getvalue().splitlines()


def take_over(engine, clock):
    clock.advance(PAST_THE_LEASE)
    engine.work(until_idle=True)


@pytest.fixture
def pair(engines, clock):
    """Makes the engine that is paused, and another that goes on."""
    return lambda *machines: (engines(*machines, clock=clock), engines(*machines, clock=clock))


@pytest.fixture
def family(pair):
    slow, other = pair(job(counter()))
    other.start("job", "p", {"owner": "ann"})
    return slow, other


def test_a_paused_sender_applies_its_event_to_the_new_life_of_a_reused_id(pair):
    slow, other = pair(counter())
    other.start("counter", "c", {"owner": "ann"})
    with paused(slow, lambda: slow.send("c", add("late")), to("c")) as sender:
        reuse(other, "c")
    expected = {"n": 1, "tags": ["late"], "owner": "bob"}
    assert sender.future.result().snapshot.context == other.get("c").context == expected
    assert other.verify().problems == {}


def test_a_paused_sender_does_not_bring_back_a_purged_instance(pair):
    slow, other = pair(counter())
    other.start("counter", "c")
    with pytest.raises(perdure.InstanceNotFoundError), paused(slow, lambda: slow.send("c", "ADD"), to("c")):
        purge(other, "c")
    assert other.list() == []


@pytest.mark.parametrize("was_imported", [False, True])
def test_a_paused_sender_applies_its_event_to_an_import_of_an_earlier_point(pair, was_imported):
    slow, other = pair(counter())
    other.start("counter", "c")
    earlier = exported(other)

    def go_back():
        purge(other, "c")
        other.import_from(earlier)

    if was_imported:
        go_back()
    other.send("c", add("undone"))
    with paused(slow, lambda: slow.send("c", add("late")), to("c")):
        go_back()
        other.send("c", add("instead"))
    assert other.get("c").context["tags"] == ["instead", "late"]
    assert other.verify().problems == {}


def test_a_paused_workers_message_does_not_reach_a_new_life(pair, clock):
    send = {"type": "@perdure.send", "to": {"instance": expr("'c'")}, "event": add("message")}
    slow, other = pair(counter(), perdure.load({"id": "teller", "initial": "a", "states": {"a": {"entry": send}}}))
    other.start("counter", "c")
    other.start("teller", "t")
    with paused_worker(slow, to("c")):
        take_over(other, clock)
        assert other.get("c").context["tags"] == ["message"]
        reuse(other, "c")
    assert (other.get("c").context["tags"], other.get("c").waiting_events) == ([], 0)


def test_a_paused_workers_report_of_a_child_does_not_reach_a_new_parent(family, clock):
    slow, other = family
    other.work(until_idle=True)
    other.send(CHILD, "CLOSE")
    with paused_worker(slow, to("p")):
        take_over(other, clock)
        assert other.get("p").state == "done"
        reuse(other, "p")
        other.work(until_idle=True)
    assert [(each.state, each.version) for each in map(other.get, ("p", CHILD))] == [("working", 1), ("open", 1)]


def test_a_paused_workers_start_of_a_child_does_not_take_the_id_of_a_new_child(family, clock):
    slow, other = family
    with paused_worker(slow, to(CHILD)):
        take_over(other, clock)
        assert other.get(CHILD).context["owner"] == "ann"
        reuse(other, "p")
    other.work(until_idle=True)
    assert (other.get("p").state, other.get(CHILD).context["owner"]) == ("working", "bob")


def test_an_import_does_not_take_a_paused_workers_word_that_its_child_has_started(family, clock):
    slow, other = family
    with paused_worker(slow, to(CHILD)) as worker:
        before_the_child = exported(other)
        worker.resume(until_write=to("p"))
        take_over(other, clock)
        purge(other, "p")
        other.import_from(before_the_child)
    take_over(other, clock)
    assert [each.id for each in other.list(parent="p")] == [CHILD]


def test_a_paused_workers_delayed_event_does_not_reach_a_new_life(pair):
    slow, other = pair(counter())
    other.start("counter", "c")
    other.send_later("c", add("delayed"), after=0)
    with paused_worker(slow, to("c")):
        other.work(until_idle=True)
        assert other.get("c").context["tags"] == ["delayed"]
        reuse(other, "c")
    assert (other.get("c").context["tags"], other.get("c").waiting_events, other.dead_letters()) == ([], 0, [])


def test_a_paused_workers_firing_does_not_start_a_purged_instance_again(pair, clock):
    slow, other = pair(counter())
    other.schedule("hourly", "0 * * * *", start="counter")
    clock.advance("1h")
    with paused_worker(slow, lambda change: change.is_new):
        other.work(until_idle=True)
        (started,) = other.list()
        purge(other, started.id)
    assert (other.list(), other.dead_letters()) == ([], [])


def test_cancel_many_leaves_a_new_life_of_an_id_that_it_listed(pair):
    slow, other = pair(counter())
    for id in "cd":
        other.start("counter", id)
    with paused(slow, lambda: slow.cancel_many(chart="counter"), to("c")) as call:
        reuse(other, "c")
    assert (call.future.result().passed, call.future.result().problems) == (1, {})
    assert (other.get("c").status, other.get("d").status) == ("active", "stopped")


def test_migrate_leaves_a_new_life_of_an_id_that_it_listed(engines):
    old, new = (perdure.load({"id": "cart", "version": it, "initial": "a", "states": {"a": {}}}) for it in "12")
    slow, other = engines(new), engines(old)
    for id in "cd":
        other.start("cart", id, {"owner": "ann"})
    with paused(slow, lambda: slow.migrate("cart"), to("c")) as call:
        reuse(other, "c")
    assert (call.future.result().passed, call.future.result().problems) == (1, {})
    found = [(each.chart_version, each.context["owner"]) for each in map(other.get, "cd")]
    assert found == [("1", "bob"), ("2", "ann")]
