"""What a worker does while another thread's commit is under way. Slow guards and actions stand for a slow disk."""

import threading
import time

import perdure
from perdure.engine.commit.batch import Commit
from perdure.engine.commit.requests import SendEvent
from tests.engine.charts import counter


def test_until_idle_waits_for_a_slow_commit_and_runs_what_follows(engines, clock):
    ran = []
    invoke = {"src": "work", "onDone": {"guard": "slow", "actions": "a", "target": ".end"}}
    chart = {"id": "m", "invoke": invoke, "initial": "on", "states": {"on": {}, "end": {"type": "final"}}}
    machine = perdure.load(
        chart,
        actors={"work": lambda: None},
        guards={"slow": lambda: time.sleep(0.5) or True},
        actions={"a": lambda: time.sleep(0.05) or ran.append("a")},
    )
    engine = engines(machine, clock=clock)
    for id in "abc":
        engine.start("m", id)
        engine.work(until_idle=True)
        assert engine.get(id).unfinished_effects == 0
    assert ran == ["a"] * 3


def test_stop_gives_its_grace_to_work_that_a_commit_under_way_claims(engines, monkeypatch):
    deciding = threading.Event()

    def slow_write(commit, requests, write=Commit._write):
        if commit.claims:
            deciding.set()
            time.sleep(0.5)
        write(commit, requests)

    monkeypatch.setattr(Commit, "_write", slow_write)
    engine = engines(counter(["a"], a=lambda: time.sleep(0.1)))
    threading.Thread(target=engine.work).start()
    engine.start("counter", "ready")
    engine.enqueue("ready", "CLOSE")
    engine.result("ready", 10)
    sender = threading.Thread(target=lambda: engine.send("c", "ADD", start="counter"))
    sender.start()
    assert deciding.wait(10)
    engine.stop()
    sender.join()
    assert engine.get("c").effects == []


def test_a_posted_request_that_loses_a_race_in_a_senders_commit_is_not_left_behind(engines):
    rival, raced, done = engines(counter()), [], threading.Event()

    def allowed():
        if not raced:
            raced.append(rival.enqueue("a", "PING"))
        return True

    engine = engines(counter(guard=allowed))
    engine.start("counter", "a"), engine.start("counter", "b")
    # As an async send is left when a plain sender takes it along, and the background thread finds nothing and goes.
    posted = SendEvent("a", {"type": "ADD"}, None)
    posted.on_done = lambda request: done.set()
    posted.deadline = engine._runtime.committer.deadline()
    engine._runtime.committer.queue.requests.append(posted)
    engine.send("b", "CLOSE")
    assert done.wait(3)
