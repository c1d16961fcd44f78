"""Charts whose functions fork or kill their process: `python -m tests.engine.unruly ROLE URL`."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
import time

import perdure
from tests.engine.charts import counter, job
from tests.waiting import until

FORK = multiprocessing.get_context("fork")


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def exit_code_of(child):
    """Another thread's `start` may reap the child, and `join` can then return before the code has been stored."""
    child.join()
    until(lambda: child.exitcode is not None)
    return child.exitcode


def process():
    child = FORK.Process(target=os._exit, args=(7,))
    child.start()
    return exit_code_of(child)


def pool():
    with FORK.Pool(2) as workers:
        workers.apply_async(time.sleep, (60,))
        return workers.apply(abs, (-7,))


def terminate_at_once():
    child = FORK.Process(target=time.sleep, args=(20,))
    child.start()
    child.terminate()
    return exit_code_of(child)


def terminate_a_computation():
    """The child is in a call that lets no handler of Python's run."""
    is_busy = FORK.Event()
    child = FORK.Process(target=lambda: (signal.alarm(20), is_busy.set(), sum(range(10**15))))
    child.start()
    is_busy.wait()
    time.sleep(0.05)
    child.terminate()
    return exit_code_of(child)


def child_returns():
    return status_of(pid) if (pid := os.fork()) else "the child's"


def child_raises():
    return status_of(pid) if (pid := os.fork()) else 1 / 0


def child_exits():
    return status_of(pid) if (pid := os.fork()) else sys.exit(7)


async def async_child_returns():
    return child_returns()


async def async_child_raises():
    return child_raises()


async def subtasks_child_raises():
    return await asyncio.create_task(async_child_raises())


async def subtasks_child_returns():
    async def fork():
        if pid := os.fork():
            return pid
        signal.alarm(20)

    return await asyncio.to_thread(status_of, (await asyncio.gather(fork(), asyncio.sleep(0.2)))[0])


FORKS = {
    process: 7,
    pool: 7,
    terminate_at_once: -signal.SIGTERM,
    terminate_a_computation: -signal.SIGTERM,
    child_returns: 0,
    child_raises: 1,
    child_exits: 7,
    async_child_returns: 0,
    async_child_raises: 1,
    subtasks_child_raises: 1,
    subtasks_child_returns: 0,
}
FORKING = [counter(guard=lambda: child_returns() == 0), *(job(each, each.__name__, retry=False) for each in FORKS)]


def survives(context, event):
    if "POISON" in os.environ and "poison" in (context.get("tag"), event.get("tag")):
        os.kill(os.getpid(), signal.SIGKILL)
    return True


_TIMED = {"a": {"after": {"1ms": {"guard": "survives", "target": "b"}}}, "b": {}}
_EAGER = {"a": {"always": {"guard": "survives", "target": "b"}}, "b": {}}
DEADLY = [
    counter(guard=survives),
    perdure.load({"id": "timed", "initial": "a", "states": _TIMED}, guards={"survives": survives}),
    perdure.load({"id": "eager", "initial": "a", "states": _EAGER}, guards={"survives": survives}),
    job(lambda: time.sleep(0.5)),
]


def preload(url):
    """A master that works, and forks web workers whose first requests come together."""
    engine = perdure.Engine(url, [job(lambda: os.getpid())])
    threading.Thread(target=engine.work, daemon=True).start()
    engine.result(engine.start("job").id, 30)
    for _ in range(8):
        child = FORK.Process(target=serve_first_requests, args=(engine,))
        child.start()
        child.join()
        assert child.exitcode == 0, child.exitcode
    until(lambda: len(engine.list(status="done")) == 65, 15)
    assert {engine.result(each.id, 15) for each in engine.list()} == {os.getpid()}


def serve_first_requests(engine):
    signal.alarm(30)
    sys.setswitchinterval(1e-6)
    threading.excepthook = lambda details: (threading.__excepthook__(details), os._exit(1))
    together = threading.Barrier(8)
    threads = [threading.Thread(target=lambda: (together.wait(), engine.start("job"))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    engine.close()


def restart(url):
    """Restart a worker until one ends by itself, and print how many died. A fork is quicker than a new Python."""
    # Making an engine connects to nothing, but imports what each fork would otherwise import again.
    perdure.Engine(url, DEADLY).close()
    for deaths in range(30):
        worker = FORK.Process(target=lambda: perdure.Engine(url, DEADLY, lease="200ms").work(until_idle=True))
        worker.start()
        worker.join()
        if worker.exitcode != -signal.SIGKILL:
            print(deaths)
            sys.exit(worker.exitcode)
    sys.exit("the workers go on dying")


if __name__ == "__main__":
    {"preload": preload, "restart": restart}[sys.argv[1]](sys.argv[2])
