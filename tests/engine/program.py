"""The application of the tests that use real processes: `python -m tests.engine.program ROLE URL LOG ...`."""

import os
import random
import signal
import sys
import threading
import time

import perdure
from tests.engine.charts import counter, expr, job


def note(log, *words):
    """One write in append mode is whole, even if the process is killed."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, (" ".join(map(str, words)) + "\n").encode())
    os.close(descriptor)


def lines(log, kind):
    text = log.read_text() if log.exists() else ""
    return [line.split()[1:] for line in text.split("\n")[:-1] if line.startswith(f"{kind} ")]


def count_lines(log, kind):
    """The length of `lines`, at a cost that suits a loop that waits."""
    text = log.read_text() if log.exists() else ""
    return f"\n{text}".rpartition("\n")[0].count(f"\n{kind} ")


def record(part, event, effect, deps):
    note(deps, "ran", effect.instance_id, event["tag"], part, effect.idempotency_key)
    time.sleep(random.random() / 200)


def double(input, effect, deps):
    note(deps, "actor", effect.instance_id, effect.idempotency_key)
    time.sleep(random.random() / 50)
    if input == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    return input * 2


def machines():
    actions = [{"type": "record", "params": {"part": part}} for part in "ab"]
    batch = job(job(double, "item"), "batch", each="input", input=expr("item"))
    return [counter(actions, record=record), batch, job(double)]


def main(role, url, log, lease="300ms"):
    engine = perdure.Engine(url, machines(), deps=log, lease=lease, retry=perdure.Retry(base_delay=0))
    if role == "drain":
        return engine.work(until_idle=True)
    threading.Thread(target=engine.work, daemon=True).start()
    # A sender repeats what it is not sure of, so it begins with the event that follows the last acknowledged one.
    for number in range(int(role), 10**9):
        id = f"c{number % 10}"
        engine.send(id, {"type": "ADD", "tag": number}, event_id=number, start="counter")
        if number % 10 == 0:
            engine.start("batch", f"b{number}", [1, 2, 3])
        note(log, "acked", number)


if __name__ == "__main__":
    main(*sys.argv[1:])
