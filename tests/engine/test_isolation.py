"""What one function does to its context, its task or its loop reaches no other work."""

import asyncio
import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import perdure
from perdure.testing import Simulator
from tests.engine.charts import Gate, counter, job
from tests.waiting import until, working

tenant = contextvars.ContextVar("tenant", default=None)


@pytest.fixture(params=["Engine", "AsyncEngine"])
def worker(request, url, engines):
    """Makes a working engine, whose async functions run on the shared loop or else on the application's."""

    @contextmanager
    def on_own_loop(*machines, **options):
        engine = perdure.AsyncEngine(url, machines, retry=perdure.Retry(max_retries=2, base_delay=0), **options)

        async def main():
            tenant.set("the application's")
            await engine.work()

        with ThreadPoolExecutor(1) as pool, engine._engine:
            ended = pool.submit(asyncio.run, main())
            until(lambda: engine._runtime.worker)
            try:
                yield engine._engine
            finally:
                engine._engine.stop("5s")
            ended.result(30)

    return (lambda *given, **options: working(engines(*given, **options))) if request.param == "Engine" else on_own_loop


def test_each_attempt_starts_with_a_clean_context(worker):
    seen = []

    def plain(effect):
        seen.append(tenant.get())
        tenant.set(effect.instance_id)
        if effect.attempt == 1 and effect.id.endswith(":0"):
            raise RuntimeError("once")

    async def awaited(effect):
        await asyncio.sleep(0)
        plain(effect)

    def send(name):
        tenant.set(name)
        for number in range(5):
            engine.send(f"{name}{number}", "ADD", start="counter"), engine.send(f"{name}{number}", "CLOSE")
        return [engine.result(f"{name}{number}", 30) for number in range(5)]

    actions = ["awaited", "plain", "plain", "awaited", "awaited", "wrapped"]
    machine = counter(actions, plain=plain, awaited=awaited, wrapped=lambda effect: awaited(effect))
    with worker(machine) as engine, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(send, "abcd")) == [[1] * 5] * 4
    assert seen == [None] * 20 * 7


@pytest.mark.parametrize("kind", ["plain", "async", "wrapped"])
def test_a_function_sees_what_around_attempt_sets(engines, kind):
    @contextmanager
    def around():
        token = tenant.set("around")
        yield
        tenant.reset(token)

    async def awaited():
        await asyncio.sleep(0)
        return tenant.get()

    work = {"plain": lambda: tenant.get(), "async": awaited, "wrapped": lambda: awaited()}[kind]
    engine = engines(job(work), around_attempt=around)
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert engine.result("j", 0) == "around"


def test_a_guard_sees_only_its_own_senders_context_and_cannot_change_it(url):
    seen = set()

    def guard(event):
        seen.add((event["tag"], tenant.get()))
        tenant.set(tenant.get() and "the guard's")
        return True

    def send(name):
        tenant.set(name)
        for _ in range(15):
            engine.send(name, {"type": "ADD", "tag": name}, start="counter")
            engine.enqueue(f"{name} queue", {"type": "ADD", "tag": "queued"}, start="counter")
        asyncio.run(asynchronous.send(name, {"type": "ADD", "tag": name}))
        return tenant.get()

    asynchronous = perdure.AsyncEngine(url, [counter(guard=guard)])
    with asynchronous._engine as engine, working(engine), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(send, "abcd")) == list("abcd")
    assert seen == {*zip("abcd", "abcd", strict=True), ("queued", None)}


async def exit():
    sys.exit(2)


async def interrupt():
    raise KeyboardInterrupt


async def exit_in_a_subtask():
    await asyncio.gather(exit())


async def exit_in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(exit_in_a_subtask())


async def exit_in_a_thread():
    await asyncio.to_thread(sys.exit, 2)


async def cancel_itself():
    asyncio.current_task().cancel()
    await asyncio.sleep(0)


async def await_a_cancelled_task():
    task = asyncio.create_task(asyncio.sleep(30))
    task.cancel()
    await task


async def cancel_all_tasks():
    for task in asyncio.all_tasks():
        task.cancel()
    await asyncio.sleep(0)


async def cancel_and_await_all_others():
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def stop_the_loop():
    asyncio.get_running_loop().stop()
    await asyncio.sleep(0.01)


async def exit_in_a_callback():
    asyncio.get_running_loop().call_soon(sys.exit, 2)
    await asyncio.sleep(0.01)


def raise_cancelled():
    raise asyncio.CancelledError


def outcomes_beside_a_bystander(worker, functions):
    """What each function ends with. A function that waits meanwhile, and one that starts afterwards, must succeed."""
    is_waiting, is_over = threading.Event(), threading.Event()

    async def wait():
        is_waiting.set()
        while not is_over.is_set():
            await asyncio.sleep(0.01)

    async def bystander(effect):
        await asyncio.create_task(wait())
        return effect.attempt

    limit = {cancel_and_await_all_others: {"timeout": "100ms"}}
    machines = [job(each, f"unruly {n}", retry=False, **limit.get(each, {})) for n, each in enumerate(functions)]
    with worker(job(bystander), *machines, lease="10s") as engine:
        try:
            engine.start("job", "before")
            until(is_waiting.is_set)
            outcomes = [engine.result(engine.start(each.id).id, 15) for each in machines]
        finally:
            is_over.set()
        engine.start("job", "after")
        assert (engine.result("before", 15), engine.result("after", 15)) == (1, 1)
    return [each and each["type"] for each in outcomes]


def test_a_function_that_exits_fails_only_itself(worker):
    functions = [lambda: sys.exit(2), exit, exit_in_a_subtask, exit_in_a_thread, exit_in_a_group, interrupt]
    assert outcomes_beside_a_bystander(worker, functions) == [
        *["SystemExit"] * 4,
        "ExceptionGroup",
        "KeyboardInterrupt",
    ]


def test_a_function_that_cancels_tasks_fails_only_itself(worker):
    functions = [raise_cancelled, cancel_itself, await_a_cancelled_task, cancel_all_tasks, cancel_and_await_all_others]
    assert outcomes_beside_a_bystander(worker, functions) == [*["CancelledError"] * 4, "TimeoutError"]


@pytest.mark.parametrize("worker", ["Engine"], indirect=True)
def test_a_function_cannot_end_the_shared_loop(worker):
    assert outcomes_beside_a_bystander(worker, [stop_the_loop, exit_in_a_callback]) == [None, None]


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_a_guard_that_exits_fails_only_its_event(engines, error):
    def guard(event):
        if event["tag"] == "bad":
            raise error
        return True

    engine = engines(counter(guard=guard))
    engine.send_many(
        [perdure.Message("c", {"type": "ADD", "tag": tag}, start="counter") for tag in ("bad", "good")], queued=True
    )
    engine.work(until_idle=True)
    assert (engine.get("c").context["tags"], len(engine.dead_letters())) == (["good"], 1)


def test_functions_that_fill_the_default_executor_block_no_call_of_the_engine(url):
    gate = Gate()

    async def slow():
        await asyncio.to_thread(gate.wait)

    async def main():
        async with perdure.AsyncEngine(url, [job(slow)], lease="1s") as engine:
            work = asyncio.create_task(engine.work())
            try:
                async with asyncio.timeout(20):
                    await engine.send_many(perdure.Message(number, "PING", start="job") for number in range(40))
                    while len(engine._runtime.worker.slots.jobs) < 40:
                        await asyncio.sleep(0.01)
                    await engine.start("job", "more"), await engine.history(0), await engine.cancel(0)
                    with pytest.raises(perdure.ResultTimeoutError):
                        await engine.result(1, 0.01)
                    assert (await engine.get(0)).status == "stopped"
                    await engine.stop("10ms"), await work
            finally:
                gate.opened.set()

    asyncio.run(main())


def test_functions_that_wait_in_the_shared_loops_executor_hold_up_no_others(engines):
    gate = Gate()

    async def work(input, effect):
        return await asyncio.to_thread(gate if input else lambda effect: "quick", effect)

    with working(engines(job(work))) as engine:
        try:
            engine.send_many(perdure.Message(number, "PING", start="job", input=True) for number in range(40))
            until(lambda: len(gate.calls) == 40)
            assert engine.result(engine.start("job").id, 15) == "quick"
        finally:
            gate.opened.set()


class Client:
    """Like an async HTTP or database client, it keeps a task and a queue on the loop that first used it."""

    def __init__(self):
        self.requests, self.task = asyncio.Queue(), None

    async def serve(self):
        while (answer := await self.requests.get()) is not None:
            answer.set_result("answer")

    async def ask(self):
        self.task = self.task or asyncio.create_task(self.serve())
        self.requests.put_nowait(answer := asyncio.get_running_loop().create_future())
        return await asyncio.wait_for(answer, 10)


def test_an_async_client_keeps_working_across_work_calls_engines_and_simulators(engines):
    async def ask(deps):
        return await deps.ask()

    client, machine, answers = Client(), job(ask, retry=False), []
    for _ in range(2):
        with engines(machine, deps=client) as engine:
            for _ in range(2):
                id = engine.start("job").id
                engine.work(until_idle=True)
                answers.append(engine.result(id, 0))
        answers.append(Simulator(machine, deps=client).snapshot.output)
    assert answers == ["answer"] * 6
    client.task.get_loop().call_soon_threadsafe(client.requests.put_nowait, None)


def test_a_simulator_runs_inside_an_async_function_and_keeps_contexts_apart(engines):
    async def inner():
        return tenant.set("inner") and "inner"

    async def outer():
        return [Simulator(job(inner)).snapshot.output, tenant.get()]

    engine = engines(job(outer))
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert engine.result("j", 0) == Simulator(job(outer)).snapshot.output == ["inner", None]


def test_a_guard_of_another_event_does_not_see_the_sender_whose_send_brings_it_about(engines, clock):
    seen = []
    check = {"guard": "check", "target": "b"}
    chart = {"id": "m", "initial": "a", "states": {"a": {"after": {"1s": check}}, "b": {"on": {"GO": check}}}}
    engine = engines(perdure.load(chart, guards={"check": lambda: seen.append(tenant.get()) or True}), clock=clock)
    engine.start("m", "m")
    clock.advance("1s")
    contextvars.Context().run(lambda: tenant.set("sender") and engine.send("m", "GO"))
    assert seen == [None, "sender"]
