import gzip

import psycopg
import pytest

from perdure.testing import VirtualClock
from tests.compatibility.stored import EXACT, FOLDER, START, machine

FORMATS = sorted({path.name.partition(".")[0] for path in FOLDER.glob("format-*")})


@pytest.mark.parametrize("source", ["database", "export"])
@pytest.mark.parametrize("format", FORMATS)
def test_what_a_released_version_stored_opens_and_finishes(url, engines, tmp_path, format, source):
    def kept(kind):
        return gzip.decompress((FOLDER / f"{format}.{kind}.gz").read_bytes())

    calls, clock = [], VirtualClock(START)

    def work(input, effect):
        calls.append(effect)
        return input * 10

    clock.advance("1h")
    engine = engines(machine(work, lambda effect: calls.append(effect)), clock=clock)
    if source == "export":
        engine.import_from(kept("jsonl").decode().split("\n"))
    elif url.startswith("sqlite"):
        (tmp_path / "perdure.db").write_bytes(kept("sqlite"))
    else:
        with psycopg.connect(url) as connection:
            connection.execute(kept("sql"))

    before = {each.id: each for each in engine.list()}
    assert (len(before), engine.verify().problems) == (9, {})
    assert repr(before["timer"].context) == repr({"notes": 0, **EXACT})
    paused = {each.id for each in engine.list(paused=True)}
    assert len(paused) == 2 and paused == {id for id, each in before.items() if each.paused}
    assert engine.send("backlog", "NOTE", event_id="e7").outcome == "duplicate"
    engine.send("backlog", "NOTE", sequence_id=1)
    engine.retry("incident")
    engine.retry_dead_letter(engine.dead_letters()[0].id)
    for child in engine.list(parent="children"):
        engine.resume(child.id)
    for _ in range(3):
        clock.advance("15 days")
        engine.work(until_idle=True)

    assert {id: engine.result(id, 0) for id, each in before.items() if not each.parent} == {
        "timer": "lapsed",
        "children": [10, 20, 30],
        "dead letter": "lapsed",
        "incident": 0,
        "retrying": 0,
        "crashed": 0,
        "backlog": 161,
    }
    assert [engine.get(id).context["notes"] for id in ("timer", "dead letter")] == [1, 3]
    attempts = {each.instance_id: (each.idempotency_key, each.attempt) for each in calls}
    assert all(attempts[id] == (f"{before[id].execution_id}:2:1", 2) for id in ("incident", "retrying", "crashed"))
    assert len({each.idempotency_key for each in calls if each.instance_id == "backlog"}) == 162
    assert ([each.name for each in engine.schedules()], engine.verify().problems) == (["yearly"], {})
