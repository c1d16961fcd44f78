import io

import pytest

import perdure
from perdure import Message
from tests.engine.charts import Flaky, counter, job
from tests.versions.charts import first


def exported(engine):
    engine.export_to(file := io.StringIO())
    return file.getvalue()


def test_purge_takes_only_what_finished_long_ago_and_has_nothing_pending(engines, clock):
    engine = engines(counter(["mail"], mail=lambda: None), clock=clock)
    engine.send_many([Message("old", "CLOSE", "e", start="counter"), Message("open", "NOTHING", start="counter")])
    engine.send_many([Message("pending", "ADD", start="counter"), ("pending", "CLOSE")])
    clock.advance("31 days")
    engine.send("recent", "CLOSE", start="counter")
    assert [engine.purge("30 days", chart="other"), engine.purge("30 days")] == [0, 1]
    assert sorted(each.id for each in engine.list()) == ["open", "pending", "recent"]
    assert '"old"' not in exported(engine)


@pytest.fixture
def source(tmp_path, clock):
    """A SQLite database with one of everything in flight, and the machines to finish it."""
    work = Flaky()
    machines = [
        first(),
        counter(["a"], a=lambda: None),
        job(job(work, "kid", handled=False), handled=False, retry=False),
    ]
    with perdure.Engine(f"sqlite:///{tmp_path}/source.db", machines, clock=clock, retry=perdure.Retry(0)) as engine:
        engine.start("order", "timer", {"text": "é\0\u2028", "big": 10**30}), engine.start("job", "incident")
        engine.send_later("missing", "ADD", after=0), engine.send_later("c", "CLOSE", after="1h")
        engine.work(until_idle=True)
        engine.send_many(Message("c", "ADD", number, start="counter") for number in range(300))
        engine.send("c", "ADD", sequence_id=2)
        work.mend()
        yield engine, machines


def test_an_export_moves_a_database_whole(source, engines, clock):
    text, target = exported(source[0]), engines(*source[1], clock=clock)
    assert target.import_from(io.StringIO("\ufeff" + text.replace("\n", "\r\n") + "\n", newline="\n")) == 4
    assert exported(target) == text
    assert [target.send("c", "ADD", 7).outcome, target.send("c", "ADD", sequence_id=1).outcome] == [
        "duplicate",
        "applied",
    ]
    target.retry("incident")
    clock.advance("30 days")
    target.work(until_idle=True)
    assert (target.result("c", 0), target.result("incident", 0), target.get("timer").state) == (302, "ok", "lapsed")
    assert (len(target.dead_letters()), target.verify().problems) == (1, {})


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda lines: lines[:-1], "cut short"),
        (lambda lines: lines[:9] + lines[10:], "should be the last"),
        (lambda lines: lines + lines, "should be the last"),
        (lambda lines: lines[1:], "not an export"),
        (lambda lines: [], "not an export"),
        (lambda lines: [*lines[:20], lines[20][:30], *lines[21:]], "line 21 is not JSON"),
        (lambda lines: [line.replace('"version":1,', '"version":"1",') for line in lines], "unfit value for 'version'"),
        (lambda lines: [line.replace('"context":"{', '"context":"') for line in lines], "its context is not JSON"),
        (lambda lines: [line.replace("ADD", "SUB") for line in lines], "does not match its hash"),
        (lambda lines: [lines[0].replace("2", "99"), *lines[1:]], "schema 99"),
    ],
)
def test_a_damaged_export_imports_nothing(source, engines, spoil, reason):
    with pytest.raises(perdure.DataError, match=reason):
        engines().import_from(spoil(exported(source[0]).split("\n")[:-1]))
    assert engines().list() == []


def test_an_id_that_is_taken_imports_nothing(source, engines):
    target = engines(counter())
    target.start("counter", "timer")
    with pytest.raises(perdure.DataError, match="already has 'timer'"):
        target.import_from(io.StringIO(exported(source[0])))
    assert len(target.list()) == 1
