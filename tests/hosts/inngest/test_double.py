"""The double does what Inngest's server was seen to do."""

import asyncio
import threading
import time

import inngest
import pytest

from tests.waiting import until


def start(server, handler, **fields):
    server.serve(server.client.create_function(fn_id="f", trigger=inngest.TriggerEvent(event="go"))(handler))
    server.receive({"name": "go", "data": {}, **fields})
    return server.runs[-1]


def ended(run):
    until(lambda: run.status != "running")
    return run


async def number(ctx, id, timeout=60_000):
    event = await ctx.step.wait_for_event(id, event="n", timeout=timeout)
    return event and event.data["n"]


def send(server, n, **fields):
    server.receive({"name": "n", "data": {"n": n}, **fields})


def test_an_event_is_lost_unless_a_wait_is_open(server):
    began, release = threading.Event(), threading.Event()

    async def action():
        began.set()
        await asyncio.to_thread(release.wait, 30)

    async def handler(ctx):
        first = await number(ctx, "a")
        await ctx.step.run("action", action)
        return [first, await number(ctx, "b")]

    send(server, 1)
    run = start(server, handler)
    until(lambda: run.wait), send(server, 2)
    until(began.is_set), send(server, 3), release.set()
    until(lambda: run.wait), send(server, 4)
    assert ended(run).output == [2, 4]


def test_one_of_a_burst_arrives_even_from_the_future_and_a_wait_times_out(server):
    async def handler(ctx):
        return [await number(ctx, "a"), await number(ctx, "b", timeout=1000)]

    run = start(server, handler)
    until(lambda: run.wait)
    with server.lock:
        future = int(time.time() + 3600) * 1000
        gate = threading.Event()
        server.loop.call_soon_threadsafe(gate.wait, 30)
        for n in range(1, 11):
            send(server, n, ts=future)
    gate.set()
    assert ended(run).output == [1, None]


def test_the_function_replays_from_the_top_and_results_go_through_json(server):
    calls = []

    async def handler(ctx):
        try:
            calls.append("top")
            await ctx.step.run("a", lambda: None)
            return repr(await ctx.step.run("b", lambda: {"z": (1.0,), "a": 2**53 + 1}))
        except Exception:
            calls.append("caught")
        finally:
            calls.append("finally")

    assert ended(start(server, handler)).output == repr({"a": 2**53, "z": [1]})
    assert calls == ["top", "finally"] * 3


def test_a_run_fails_past_the_step_limit(server, monkeypatch):
    async def handler(ctx):
        for index in range(21):
            await ctx.step.run(str(index), lambda: None)

    monkeypatch.setattr("tests.hosts.inngest.double.MAX_STEPS", 20)
    run = ended(start(server, handler))
    assert (run.error["name"], len(run.steps)) == ("ServerLimit", 20)


def test_a_large_output_or_event_fails(server):
    async def handler(ctx):
        await ctx.step.run("large", lambda: "x" * 5_000_000)

    assert ended(start(server, handler)).error["name"] == "ServerLimit"
    with pytest.raises(Exception, match="too large"):
        server.client.send_sync(inngest.Event(name="n", data={"n": "x" * (3 << 20)}))


def test_an_event_cancels_a_sleeping_run_but_is_lost_if_the_run_has_not_begun(server):
    async def handler(ctx):
        await ctx.step.sleep("long", 3_600_000)

    stop = inngest.Cancel(event="stop", if_exp="async.data.n == event.data.n")
    go = inngest.TriggerEvent(event="go")
    server.serve(server.client.create_function(fn_id="f", trigger=go, cancel=[stop])(handler))
    server.receive({"name": "stop", "data": {"n": 1}})
    for n in (1, 2):
        server.receive({"name": "go", "data": {"n": n}})
    until(lambda: all(run.sleep for run in server.runs))
    server.receive({"name": "stop", "data": {"n": 2}})
    server.advance(3600)
    assert [ended(run).status for run in server.runs] == ["completed", "cancelled"]


def test_text_in_an_expression_is_not_unescaped(server):
    async def handler(ctx):
        return bool(await ctx.step.wait_for_event("a", event="n", if_exp=r'async.data.n == "a\"b"', timeout=60_000))

    run = start(server, handler)
    until(lambda: run.wait), send(server, 'a"b')
    server.advance(60)
    assert ended(run).output is False


def test_a_wait_of_over_366_days_fails_the_run(server):
    async def handler(ctx):
        await number(ctx, "a", timeout=367 * 86_400_000)

    assert ended(start(server, handler)).error["name"] == "ServerLimit"


def test_the_steps_of_a_large_run_are_fetched_and_its_size_is_capped(server, monkeypatch):
    async def handler(ctx):
        for index in range(9):
            assert await ctx.step.run(str(index), lambda: "x" * 1000) == "x" * 1000

    monkeypatch.setattr("tests.hosts.inngest.double.MAX_REQUEST", 1500)
    monkeypatch.setattr("tests.hosts.inngest.double.MAX_STATE", 3500)
    run = ended(start(server, handler))
    assert (run.error["name"], len(run.steps)) == ("ServerLimit", 4)
