"""A rate among real processes, on the real clock. How close to it they keep is a benchmark's matter."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.engine.program import lines
from tests.flow.charts import start_many
from tests.flow.payouts import MACHINE
from tests.waiting import until

RATE = 25


def test_two_workers_of_which_one_is_killed_make_every_payout_and_never_too_fast(engines, url, tmp_path, quiet):
    engine, log = engines(MACHINE), tmp_path / "log"
    ids = start_many(engine, "task", "payout", 200)
    command = [sys.executable, "-m", "tests.flow.payouts", url, log, f"{RATE}/s"]
    with ExitStack() as stack:
        workers = [stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[2])) for _ in range(2)]
        for worker in workers:
            stack.callback(worker.kill)
        until(lambda: len(lines(log, "paid")) >= 60, 120)
        workers[0].kill()
        assert [engine.result(id, 120) for id in ids] == [None] * 200
    calls = lines(log, "paid")
    assert {id for _, id in calls} == set(ids)
    times = sorted(float(time) for time, _ in calls)
    assert min(later - earlier for earlier, later in zip(times, times[RATE:], strict=False)) >= 1
