import random
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from perdure import Message
from tests.engine.program import count_lines, lines, machines, main
from tests.forking import Forked
from tests.waiting import until

ROOT = Path(__file__).parents[2]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def launch(url, log):
    started = []

    def launch(role, *more, is_forked=True):
        arguments = [str(role), url, str(log), *more]
        if is_forked:
            started.append(Forked(main, *arguments))
        else:
            command = [sys.executable, "-m", "tests.engine.program", *arguments]
            started.append(subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.long
def test_fifty_kills_lose_nothing_double_nothing_and_change_no_key(launch, log, engines):
    chance, acked = random.Random(1), 0
    engine = engines(*machines(), deps=log)
    for number in range(50):
        # Each process sends and works, and is killed at some point after it has done a little of both.
        sent, ran = acked + chance.randint(1, 25), count_lines(log, "ran") + chance.randint(1, 9)
        # Forks share a hash seed, so some are new interpreters, in which a key that depended on it would change.
        process = launch(acked, is_forked=number % 10 != 0)
        until(lambda: count_lines(log, "acked") >= sent and count_lines(log, "ran") >= ran)  # noqa: B023
        process.kill()
        process.wait()
        acked = count_lines(log, "acked")
    # Work that was in hand at five kills is taken for their cause, and needs an operator.
    while engine.work(until_idle=True) or (held := engine.list(incident=True)):
        assert {each.incident.error["type"] for each in held} == {"LeaseLostError"}
        for each in held:
            engine.retry(each.id)

    applied = {each.id: each.context["tags"] for each in engine.list(chart="counter")}
    assert sorted(tag for tags in applied.values() for tag in tags) in (list(range(acked)), list(range(acked + 1)))
    keys, first_runs = defaultdict(set), defaultdict(dict)
    for id, tag, part, key in lines(log, "ran"):
        keys[tag, part].add(key)
        first_runs[id][int(tag), part] = None
    for id, key in lines(log, "actor"):
        keys[id].add(key)
    assert all(len(each) == 1 for each in keys.values()) and len(set().union(*keys.values())) == len(keys)
    for id, tags in applied.items():
        assert list(first_runs[id]) == [(tag, part) for tag in tags for part in "ab"] and tags == sorted(tags)
    assert len(lines(log, "ran")) > 2 * sum(map(len, applied.values())), "no kill came in the middle of an effect"
    assert all(engine.result(f"b{number}", 0) == [2, 4, 6] for number in range(0, acked, 10))
    for each in engine.list(limit=10_000):
        assert (each.effects, engine.snapshot_at(each.id, each.version)) == ([], each.snapshot)


def test_two_workers_run_a_thousand_jobs_a_thousand_times(launch, log, engines):
    engine = engines(*machines())
    engine.send_many([Message(n, "PING", start="job", input=n) for n in range(1000)])
    assert [each.wait() for each in [launch("drain", "30s"), launch("drain", "30s")]] == [0, 0]
    assert Counter(int(id) for id, _ in lines(log, "actor")) == Counter(range(1000))
    assert len(engine.list(status="done", limit=2000)) == 1000


def test_work_that_kills_its_worker_ends_in_an_incident_and_spares_the_rest(launch, log, engines):
    engine = engines(*machines())
    for id in ("a", "b", "poison", "c", "d"):
        engine.start("job", id, id)
    exits = [launch("drain").wait() for _ in range(6)]
    it = engine.get("poison")
    assert (exits, it.state, it.incident.error["type"]) == ([-9] * 5 + [0], "working", "LeaseLostError")
    assert [engine.result(id, 0) for id in "abcd"] == ["aa", "bb", "cc", "dd"]
