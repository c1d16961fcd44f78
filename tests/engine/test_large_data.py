"""Large contexts, events and fan-outs. Cost is counted in the bytes that commits read and write, not in time."""

import io
import json
import sqlite3
import threading
import tracemalloc
from collections import Counter
from contextlib import closing

import psycopg
import pytest

import perdure
from perdure import Message, Migration
from perdure.engine.commit.batch import Commit
from perdure.engine.settings import Settings
from perdure.engine.store.errors import DatabaseError
from perdure.engine.store.rows import PAGE_BYTES, size_of
from tests.engine.charts import Gate, counter, expr, job
from tests.waiting import until, working

MEGABYTE = "x" * 1_000_000


def size_of_change(change):
    texts = (value for _, values in change.added for value in values if isinstance(value, str))
    return size_of(change.row) + sum(map(len, texts))


@pytest.fixture
def writes(monkeypatch):
    """The bytes that each commit has written."""
    sizes = []

    def noted(commit, requests, write=Commit._write):
        write(commit, requests)
        sizes.append(sum(map(size_of_change, commit.changes.values())))

    monkeypatch.setattr(Commit, "_write", noted)
    return sizes


def fan(work, id="fan", version="1", invoke="mail", **options):
    each = {"id": invoke, "src": "work", "each": "context.ids", "onDone": "sent", **options}
    states = {
        "sending": {"invoke": each, "on": {"ABORT": "aborted", "NOTE": {"actions": "note"}}},
        "aborted": {"entry": "note"},
        "sent": {"type": "final", "output": expr("event.output")},
    }
    chart = {"id": id, "version": version, "initial": "sending", "states": states}
    return perdure.load(chart, actors={"work": work}, actions={"note": lambda deps: deps.append("note")})


def ids(count):
    return [f"{number:036}" for number in range(count)]


def pages_of(engine):
    """By the first letter of their group. A context has many, so under "@" is how many megabytes those have."""
    with engine._runtime.store.session() as session:
        pages = session.query("SELECT spool, length(body) FROM {p}pages")
    contexts = round(sum(size for group, size in pages if group == "context") / len(MEGABYTE))
    return Counter(group[0] for group, _ in pages if group != "context") + Counter({"@": contexts})


def echo(input):
    return input


def second_time(input, effect):
    if effect.attempt == 1:
        raise RuntimeError("not yet")
    return input


@pytest.mark.parametrize(
    ("work", "options", "limits"),
    [
        (echo, {}, {}),
        (echo, {"concurrency": 10}, {}),
        (echo, {}, {"work": 20}),
        (second_time, {}, {}),
        (job(echo), {}, {}),
    ],
    ids=["all at once", "concurrency", "limit", "retries", "children"],
)
def test_a_fan_out_writes_in_proportion_to_its_width(engines, writes, work, options, limits, caplog):
    caplog.set_level("ERROR", "perdure")
    engine, written = engines(fan(work, **options), limits=limits), {}
    for count in (500, 2500):
        engine.start("fan", count, {"ids": ids(count)})
        engine.work(until_idle=True)
        written[count] = sum(writes)
        assert engine.result(count, 0) == ids(count)
        writes.clear()
    # Five times the width would write 25 times as much if each commit wrote the whole instance.
    assert written[2500] < 12 * written[500] and written[2500] < 20_000 * 2500
    assert engine.verify(2500).problems == {}


def test_the_widest_fan_out_keeps_its_row_small_and_its_memory_modest(engines):
    gate = Gate()
    engine = engines(fan(gate), deps=[])
    engine.start("fan", "f", {"ids": ids(10_000)})
    tracemalloc.start()
    try:
        with working(engine, grace=0):
            until(lambda: len(gate.calls) == 100, 90)
            peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gate.opened.set()
    with engine._runtime.store.session() as session:
        assert size_of(session.load(["f"]).rows[0]) < 50_000
    assert (engine.get("f").unfinished_effects, peak < 60_000_000) == (10_000, True)
    assert len({each.id for each in engine.get("f").effects}) == len(engine.pause("f").effects) == 10_000


def test_actors_that_wait_for_a_limit_hold_up_no_later_action(engines):
    gate, notes = Gate(), []
    with working(engines(fan(gate), limits={"work": 1}, deps=notes), grace=0) as engine:
        engine.send("f", "NOTE", start="fan", input={"ids": ids(1000)})
        until(lambda: notes)
        assert engine.get("f").unfinished_effects >= 1000
    gate.opened.set()


def test_two_workers_share_a_wide_fan_out_while_it_is_read(engines):
    calls = []
    machine = fan(lambda input: calls.append(input) or input)
    reader = engines(machine)
    reader.start("fan", "f", {"ids": ids(1500)})
    with working(engines(machine, max_concurrent_jobs=20)), working(engines(machine, max_concurrent_jobs=20)):
        until(lambda: reader.get("f").status == "done" and reader.list()[0].status == "done", 90)
    assert (reader.result("f", 0), sorted(calls), reader.verify().problems) == (ids(1500), ids(1500), {})


def test_a_settled_stop_waits_for_every_actor_of_a_wide_fan_out(engines):
    calls = []
    engine = engines(fan(lambda effect: calls.append(effect.cancelled), settle=True), deps=calls)
    engine.send("f", "ABORT", start="fan", input={"ids": ids(400)})
    engine.work(until_idle=True)
    assert (len(calls), calls[-1], engine.get("f").unfinished_effects) == (401, "note", 0)


def test_the_failed_items_of_a_wide_fan_out_are_retried_together(engines):
    is_down = True

    def work(input):
        if is_down:
            raise perdure.Failure("down")
        return input

    engine = engines(fan(work))
    engine.start("fan", "f", {"ids": ids(600)})
    engine.work(until_idle=True)
    assert engine.get("f").incident.kind == "actor"
    is_down = False
    engine.retry("f")
    engine.work(until_idle=True)
    assert engine.result("f", 0) == ids(600)


def test_a_wide_fan_out_is_migrated_exported_and_purged_in_the_middle(engines, clock, tmp_path):
    def work(input, effect):
        return input if int(input) % 3 else second_time(input, effect)

    retry = perdure.Retry(base_delay="1h")
    old = engines(fan(work), clock=clock, retry=retry)
    old.start("fan", "f", {"ids": ids(1200)})
    old.work(until_idle=True)
    renamed = fan(work, version="2", invoke="post")
    assert engines(renamed, clock=clock).migrate("fan", Migration(actors={"mail": "post"})).passed == 1
    old.export_to(export := io.StringIO())
    clock.advance("1h")
    with perdure.Engine(f"sqlite:///{tmp_path}/other.db", [renamed], clock=clock) as other:
        other.import_from(export.getvalue().splitlines())
        other.work(until_idle=True)
        assert (other.result("f", 0), other.verify().problems) == (ids(1200), {})
        assert other.snapshot_at("f", 750).context == {"ids": ids(1200)}
        assert (other.purge(0), pages_of(other)) == (1, {})


def diary(read):
    add = {"context": {"entries": expr("context.entries + [event.text]")}, "actions": "read"}
    chart = {"id": "diary", "initial": "a", "context": {"entries": []}, "on": {"ADD": add, "READ": {"actions": "read"}}}
    return perdure.load({**chart, "states": {"a": {}}}, actions={"read": read})


def test_pending_effects_share_their_context_and_each_sees_its_own(engines, writes, monkeypatch):
    # On a busy machine the batch would be cut into several commits, each of which writes the context.
    monkeypatch.setattr(Settings, "time_slice", 10)
    seen = []
    machine = diary(lambda context, event: seen.append((len(context["text"]), context["entries"][-1:], event)))
    sender = engines(machine)
    sender.start("diary", "d", {"text": MEGABYTE})
    writes.clear()
    events = [{"type": "ADD", "text": str(number)} for number in range(100)]
    sender.send_many(("d", event) for event in events)
    for _ in range(100):
        sender.send("d", "READ")
    assert sum(writes) < 5_000_000
    engines(machine).work(until_idle=True)
    last = [(len(MEGABYTE), ["99"], {"type": "READ"})] * 100
    assert seen == [(len(MEGABYTE), [event["text"]], event) for event in events] + last
    assert pages_of(sender) == {"@": 1, "l": 1}  # the context, and the ledger with its input


def test_a_backlog_of_large_events_is_written_once(engines, writes):
    engine = engines(counter())
    engine.start("counter", "c")
    for number in range(40):
        engine.enqueue("c", {"type": "ADD", "tag": number, "text": MEGABYTE[:200_000]})
    assert max(writes) < 500_000
    engine.work(until_idle=True)
    assert (engine.get("c").context["tags"], max(writes) < 2 * PAGE_BYTES) == (list(range(40)), True)


def test_a_batch_of_large_instances_is_bounded_in_bytes(engines, clock, writes):
    states = {"a": {"after": {"1s": {"target": "b", "context": {"copy": expr("context.text")}}}}, "b": {}}
    engine = engines(perdure.load({"id": "m", "initial": "a", "states": states}), clock=clock)
    receipts = engine.send_many(Message(n, "X", start="m", input={"text": MEGABYTE}) for n in range(24))
    clock.advance("1s")
    engine.work(until_idle=True)
    assert {each.outcome for each in receipts} == {"ignored"}
    assert (len(engine.list(state="b")), max(writes) < 2 * PAGE_BYTES) == (24, True)


def test_a_batch_that_the_database_refuses_is_split(engines, monkeypatch):
    engine = engines(counter(["a"], a=lambda: None))
    engine.send_many(Message(id, "ADD", start="counter") for id in ("bad", *"abcdef"))
    engine.send_many(((id, "ADD") for id in ("bad", *"abcdef")), queued=True)
    with engine._runtime.store.session() as session:
        kind = type(session)
    is_refusing = threading.Event()

    def refusing(session, changes, write=kind.write):
        if is_refusing.is_set() and any(each.row.id == "bad" for each in changes):
            raise DatabaseError("refused")
        return write(session, changes)

    monkeypatch.setattr(kind, "write", refusing)
    is_refusing.set()
    receipts = engine.send_many(((id, "ADD") for id in (*"abc", "bad", *"def")), queued=True)
    assert [each.outcome for each in receipts] == ["waiting"] * 3 + ["failed"] + ["waiting"] * 3
    with working(engine):
        until(lambda: all(engine.get(id).context["n"] == 3 and not engine.get(id).effects for id in "abcdef"))
        is_refusing.clear()
        until(lambda: engine.get("bad").context["n"] == 2)


def test_rows_that_format_1_left_large_are_read_in_pages_and_made_small(engines):
    engine = engines(counter())
    engine.send_many(Message(n, "ADD", start="counter") for n in range(12))
    with engine._runtime.store.session() as session:
        session.query("UPDATE {p}instances SET context = ?", [json.dumps({"n": 1, "tags": [], "text": MEGABYTE})])
        assert len(session.load(list(map(str, range(12)))).left_out) == 7
    assert [each.id for each in engine.list()] == sorted(map(str, range(12)), reverse=True)
    assert [each.outcome for each in engine.send_many((n, "PING") for n in range(12))] == ["ignored"] * 12
    assert (pages_of(engine), engine.get(11).context["text"]) == ({"@": 12}, MEGABYTE)


def test_the_sql_view_has_a_large_context(url, engines):
    engines(counter()).send("c", {"type": "ADD", "tag": MEGABYTE}, start="counter")
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            data = json.loads(connection.execute("SELECT data FROM perdure_state").fetchone()[0])
    else:
        with psycopg.connect(url) as connection:
            data = connection.execute("SELECT data FROM perdure.state").fetchone()[0]
    assert data == {"n": 1, "tags": [MEGABYTE]}


def test_a_large_context_is_edited_and_rolled_back_and_no_caller_can_change_the_stored_one(engines):
    engine = engines(counter())
    engine.start("counter", "c", {"text": MEGABYTE}).context["tags"].append("mine")
    engine.send("c", "ADD").snapshot.context["tags"].append("mine")
    engine.edit("c", {"text": "short"}, reason="too long")
    assert pages_of(engine)["@"] == 0
    engine.rollback("c", to=2)
    assert engine.send("c", "ADD").snapshot.context == {"n": 2, "tags": [None, None], "text": MEGABYTE}
    assert (pages_of(engine)["@"], engine.verify().problems) == (1, {})


@pytest.mark.parametrize("group", ["ledger", "context"])
def test_a_lost_page_is_reported_and_rebuilt(engines, group):
    engine = engines(counter())
    before = engine.start("counter", "c", {"text": MEGABYTE})
    with engine._runtime.store.session() as session:
        session.query("DELETE FROM {p}pages WHERE spool = ?", [group])
    with pytest.raises(perdure.StoreError, match="damaged"):
        engine.get("c")
    assert (list(engine.verify().problems), engine.rebuild().repaired) == (["c"], ["c"])
    assert (engine.get("c").snapshot, pages_of(engine)) == (before.snapshot, {"@": 1, "l": 1})
