"""A worker that keeps losing new work to others answers late, but it answers."""

import math

import perdure
from perdure.engine.worker.standby import Standby
from tests.engine.charts import Flaky, job
from tests.waiting import until, working


def lose(standby, has_seen_work, is_called=True):
    if is_called:
        standby.hear()
    standby.begin_round()
    standby.lose(has_seen_work)
    return standby.losses


def test_only_work_that_was_announced_and_seen_begins_a_run_of_losses():
    standby = Standby()
    assert (lose(standby, False), lose(standby, True, is_called=False)) == (0, 0)
    assert [lose(standby, seen) for seen in (True, False, True, False)] == [1, 1, 2, 3]
    standby.until = math.inf
    assert not standby.hear()
    standby.win()
    assert standby.hear()


def test_work_that_is_announced_meanwhile_is_not_left_to_the_next_regular_look(migrated_postgres_url):
    machines = [job(Flaky(0))]
    sender, worker = (perdure.Engine(migrated_postgres_url, machines, poll_interval="1m") for _ in range(2))
    with sender, worker, working(worker):
        until(lambda: worker._runtime.store.notifies)
        slots = worker._runtime.worker.slots
        for round in range(3):
            # Each notification of other work is one more loss, and so keeps it standing by.
            slots.standby.losses = 2
            worker._runtime.worker.notice(0, None)
            until(lambda: slots.standby.losses > 2)
            sender.send_many(perdure.Message(f"{round} {n}", "PING", start="job") for n in range(2))
            assert [sender.result(f"{round} {n}", 20) for n in range(2)] == ["ok", "ok"]
