"""A worker that pays through a provider with a rate: `python -m tests.flow.payouts URL LOG RATE`."""

import sys
import time

import perdure
from tests.engine.program import note
from tests.flow.charts import task


def pay(effect, deps):
    note(deps, "paid", time.monotonic(), effect.instance_id)
    time.sleep(0.05)


MACHINE = task(pay, invoke={"retry": False})

if __name__ == "__main__":
    url, log, rate = sys.argv[1:]
    perdure.Engine(url, [MACHINE], deps=log, lease="1s", limits={"work": perdure.Limit(rate=rate)}).work()
